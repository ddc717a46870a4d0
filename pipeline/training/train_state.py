"""The weights under training and their optimizer: stepped, saved and restored.

Full tensors are saved, never shards, so any number of processes can resume from them.
"""

import math
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from rollmill.pipeline.durable import read_json
from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.models.policy import (
    BASE_MODEL_KEY,
    OPTIMIZER_FILE,
    RECORD_FILE,
    TEMPLATE_FILE,
)
from rollmill.pipeline.training.checkpoints import WEIGHTS_FILE
from rollmill.pipeline.training.distributed import ProcessGroup, full_tensor, shard_like
from rollmill.pipeline.training.job import TrainingJob
from rollmill.pipeline.training.networks import load_policy

_RANDOM_FILE = "random.pt"


class TrainState:
    def __init__(self, job: TrainingJob, processes: ProcessGroup) -> None:
        self._job, self._processes = job, processes
        self.model, self._saved_model = load_policy(job, processes)
        self.wrapped = processes.wrap(self.model)
        self.parameters = {n: p for n, p in self._saved_model.named_parameters() if p.requires_grad}
        self._optimizer = torch.optim.AdamW(
            self.parameters.values(), betas=(0.9, 0.99), foreach=job.settings.weights == "lora"
        )

    def reuse_for(self, job: TrainingJob) -> None:
        """A job of the same settings, which starts from the policy that this state last wrote."""
        self._job = job

    def step(self, learning_rate: float, loss: float) -> float:
        """Returns the gradient's norm before clipping."""
        settings = self._job.settings
        norm = torch.nn.utils.clip_grad_norm_(self.parameters.values(), settings.max_grad_norm)
        if not math.isfinite((grad_norm := full_tensor(norm).item()) + loss):
            raise _not_a_number("loss or gradient")
        self._optimizer.param_groups[0].update(lr=learning_rate, weight_decay=settings.weight_decay)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return grad_norm

    def write_checkpoint(self, folder: Path) -> None:
        weights = self._finite_weights()
        self._write_optimizer(folder)
        if self._processes.rank == 0:
            save_file(weights, folder / WEIGHTS_FILE)
            torch.save(_random_state(self._processes.device), folder / _RANDOM_FILE)

    @torch.no_grad()
    def restore(self, checkpoint: Path) -> None:
        for name, saved in load_file(checkpoint / WEIGHTS_FILE).items():
            self.parameters[name].copy_(shard_like(saved, self.parameters[name]))
        self._read_optimizer(checkpoint)
        states = torch.load(checkpoint / _RANDOM_FILE, weights_only=True)
        torch.set_rng_state(states["cpu"])
        if self._processes.device.type == "cuda" and "cuda" in states:
            torch.cuda.set_rng_state(states["cuda"], self._processes.device)

    def inherit_optimizer(self) -> None:
        """Moments that another objective gathered would misjudge this one's gradients."""
        start, settings = self._job.start, self._job.settings
        if start.folder is None or not (start.folder / OPTIMIZER_FILE).exists():
            return
        same_weights = bool(start.whole) == (settings.weights == "all")
        if same_weights and read_json(start.folder / RECORD_FILE)["algo"] == settings.algo:
            self._read_optimizer(start.folder)

    def write_policy(self, folder: Path) -> None:
        weights, base, model = self._finite_weights(), self._job.base, self._saved_model
        self._write_optimizer(folder)
        if self._job.settings.weights == "all":
            # Persistent buffers, and weights that an architecture keeps frozen.
            aliases = dict(model.named_parameters(remove_duplicate=False))
            saved = {*self.parameters, *(aliases.keys() - dict(model.named_parameters()))}
            rest = (item for item in model.state_dict().items() if item[0] not in saved)
            weights |= {name: self._gather_to_rank_0(tensor) for name, tensor in rest}
        if self._processes.rank > 0:
            return
        if self._job.settings.weights == "all":
            setattr(
                model.config, BASE_MODEL_KEY, {"name": base.name, "revision": base.hub_revision}
            )
            model.save_pretrained(folder, state_dict=weights)
            self._job.chat.save_tokenizer(folder)
        else:
            config = model.peft_config["default"]
            config.base_model_name_or_path, config.revision = base.name, base.hub_revision
            # We keep no model card, and PEFT would compile its long template if it found none.
            (card := folder / "README.md").write_text("---\nlibrary_name: peft\n---\n")
            model.save_pretrained(folder, state_dict=weights, save_embedding_layers=False)
            card.unlink()
            if template := self._job.chat.own_template:
                (folder / TEMPLATE_FILE).write_text(template, encoding="utf-8")

    def _finite_weights(self) -> dict[str, torch.Tensor]:
        weights = {name: self._gather_to_rank_0(value) for name, value in self.parameters.items()}
        if not all(
            self._processes.all_gather(all(value.isfinite().all() for value in weights.values()))
        ):
            raise _not_a_number("weight")
        return weights

    def _gather_to_rank_0(self, tensor: torch.Tensor) -> torch.Tensor:
        """All processes take part in gathering it, and only the one that writes needs it."""
        gathered = full_tensor(tensor)
        return gathered.cpu().contiguous() if self._processes.rank == 0 else torch.empty(0)

    def _write_optimizer(self, folder: Path) -> None:
        saved = self._optimizer.state_dict()
        saved["state"] = {
            index: {name: self._gather_to_rank_0(value) for name, value in moments.items()}
            for index, moments in sorted(saved["state"].items())
        }
        if self._processes.rank == 0:
            torch.save(saved, folder / OPTIMIZER_FILE)

    def _read_optimizer(self, folder: Path) -> None:
        saved = torch.load(folder / OPTIMIZER_FILE, "cpu", weights_only=True, mmap=True)
        parameters = list(self.parameters.values())
        state = {
            index: {
                name: value.clone() if name == "step" else shard_like(value, parameters[index])
                for name, value in moments.items()
            }
            for index, moments in saved["state"].items()
        }
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state})


def _random_state(device: torch.device) -> dict[str, Any]:
    cuda = {"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {}
    return {"cpu": torch.get_rng_state(), **cuda}


def _not_a_number(what: str) -> RollmillError:
    return RollmillError(
        f"Training gave a {what} that is not a number, so that step was not saved. "
        "Try a lower train.learning_rate, or another train.dtype."
    )
