"""The LoRA adapter under training, with its optimizer: made, resumed and saved."""

import shutil
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.hashing import stable_seed
from rollmill.pipeline.models.identity import BaseModel
from rollmill.pipeline.models.loading import attach_adapter, load_network
from rollmill.pipeline.recipe.training import TrainSettings
from rollmill.pipeline.store.durable import publish, read_json, write_json
from rollmill.pipeline.store.policies import RECORD_FILE, Policy

_OPTIMIZER_FILE = "optimizer.pt"


class Adapter:
    def __init__(self, base: BaseModel, start: Policy, settings: TrainSettings, seed: int) -> None:
        self._base = base
        self.network = load_network(base, settings.device, settings.dtype)
        self._model: Any
        if start.adapter is None:
            self._model = self._new(settings, seed)
        else:
            self._model = attach_adapter(self.network, start.adapter, trainable=True)
        # No dropout, or the ratio to the sampler's probabilities would be noise.
        self._model.eval()
        if settings.gradient_checkpointing:
            # transformers is renaming it.
            enable = getattr(self.network, "activation_checkpointing_enable", None)
            (enable or self.network.gradient_checkpointing_enable)({"use_reentrant": False})
            for module in self.network.modules():
                # Only the checkpointed layers themselves need to be told of training.
                module.training = isinstance(module, GradientCheckpointingLayer)

        self.parameters = [p for p in self._model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.AdamW(self.parameters, betas=(0.9, 0.99), foreach=True)
        if start.adapter is not None:
            self._resume_optimizer(start.adapter, settings.algo)
        self.optimizer.param_groups[0]["weight_decay"] = settings.weight_decay

    def save(self, folder: Path, version: int, record: dict[str, Any]) -> Policy:
        """The folder appears whole or not at all."""
        draft = folder.with_name(f".{folder.name}.draft")
        shutil.rmtree(draft, ignore_errors=True)
        config = self._model.peft_config["default"]
        config.base_model_name_or_path, config.revision = self._base.name, self._base.hub_revision
        self._model.save_pretrained(draft, save_embedding_layers=False)
        (draft / "README.md").unlink(missing_ok=True)  # PEFT's unfilled template
        torch.save(self.optimizer.state_dict(), draft / _OPTIMIZER_FILE)
        policy_id = Policy.of(version, self._base.revision, draft).policy_id
        write_json(draft / RECORD_FILE, {"version": version, "policy_id": policy_id, **record})
        publish(draft, folder)
        return Policy(version, policy_id, folder)

    def _new(self, settings: TrainSettings, seed: int) -> Any:
        config = LoraConfig(
            r=settings.lora_rank,
            lora_alpha=settings.lora_alpha,
            target_modules=settings.lora_layers or "all-linear",
            task_type="CAUSAL_LM",
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in self.network.modules()),
        )
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(stable_seed(seed, "adapter"))
            try:
                return get_peft_model(self.network, config)
            except ValueError as error:
                raise InputError(f"Check train.lora_layers: {error}") from error

    def _resume_optimizer(self, folder: Path, algo: str) -> None:
        """Moments that another objective gathered would misjudge this one's gradients."""
        state, record = folder / _OPTIMIZER_FILE, folder / RECORD_FILE
        if state.exists() and record.exists() and read_json(record)["algo"] == algo:
            self.optimizer.load_state_dict(torch.load(state, map_location="cpu", weights_only=True))
