"""Makes one policy from another and a set of Parquet files."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.models.chat_format import ChatFormat
from rollmill.pipeline.models.identity import BaseModel
from rollmill.pipeline.models.loading import context_length
from rollmill.pipeline.progress import Progress
from rollmill.pipeline.recipe.training import Optimisation, TrainSettings
from rollmill.pipeline.store.policies import Policy
from rollmill.pipeline.training.adapter import Adapter
from rollmill.pipeline.training.examples import Example, Examples
from rollmill.pipeline.training.logprobs import MicroBatch, Scorer
from rollmill.pipeline.training.objectives import grpo_terms


@dataclass(frozen=True)
class TrainingJob:
    files: Sequence[Path]
    base: BaseModel
    chat: ChatFormat
    start: Policy
    settings: TrainSettings
    seed: int


class Trainer:
    def __init__(self, job: TrainingJob) -> None:
        self._settings = job.settings
        self._examples = Examples(job.files, job.settings, job.chat, job.seed)
        self.adapter = Adapter(job.base, job.start, job.settings, job.seed)
        self._scorer = Scorer(self.adapter.network, job.settings.micro_batch_tokens)
        self._proximal: deque[torch.Tensor] = deque()

    def train(self, title: str) -> list[dict[str, float]]:
        """Returns each update's measurements: none if the files hold nothing to learn from."""
        try:
            return self._train(title)
        except torch.OutOfMemoryError as error:
            raise RollmillError(
                "The trainer ran out of memory; the rollouts are safe. Lower "
                "train.micro_batch_tokens, set train.gradient_checkpointing, or choose a free "
                "train.device, and repeat the command."
            ) from error

    def _train(self, title: str) -> list[dict[str, float]]:
        sizes = [len(update) for update in self._updates()]
        if not sizes:
            return []
        if self._settings.algo == "grpo" and len(sizes) > 1:
            self._record_proximal(title, len(sizes))
        steps = []
        with Progress(title, len(sizes), "updates") as progress:
            for step, update in enumerate(self._updates()):
                steps.append(self._update(update, learning_rate(self._settings, step, len(sizes))))
                rate = sum(sizes[: step + 1]) / progress.elapsed_s
                progress.update(step + 1, f"{rate:.1f} rollouts/s, loss {steps[-1]['loss']:.3f}")
        return steps

    def _updates(self) -> Iterator[list[Example]]:
        for epoch in range(self._settings.epochs):
            yield from self._examples.updates(epoch, context_length(self.adapter.network))

    @torch.no_grad()
    def _record_proximal(self, title: str, total: int) -> None:
        """Before any weight moves. The first update's own forward pass gives its values."""
        updates = self._updates()
        self._proximal.extend(torch.empty(0) for _ in self._scorer.micro_batches(next(updates)))
        with Progress(f"{title}, first pass", total, "updates", done=1) as progress:
            for done, update in enumerate(updates, 2):
                for batch in self._scorer.micro_batches(update):
                    self._proximal.append(self._scorer.logprobs(batch)[0].cpu())
                progress.update(done)

    def _update(self, update: list[Example], rate: float) -> dict[str, float]:
        tokens = max(1, sum(sum(example.mask) for example in update))
        sums: Counter[str] = Counter()
        for batch in self._scorer.micro_batches(update):
            terms = self._terms(batch)
            mask = [flag for example in batch.examples for flag in example.mask]
            mask_T = torch.tensor(mask, device=self.adapter.network.device)
            (terms["loss"][mask_T].sum() / tokens).backward()
            sums.update({name: term.detach()[mask_T].sum().item() for name, term in terms.items()})

        norm = torch.nn.utils.clip_grad_norm_(self.adapter.parameters, self._settings.max_grad_norm)
        if not norm.isfinite():
            raise RollmillError(
                "Training gave a gradient that is not a number, so no policy was saved. "
                "Try a lower train.learning_rate, or another train.dtype."
            )
        optimizer = self.adapter.optimizer
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        return {name: total / tokens for name, total in sums.items()} | {
            "grad_norm": norm.item(),
            "learning_rate": rate,
            "rollouts": len(update),
            "tokens": tokens,
        }

    def _terms(self, batch: MicroBatch) -> dict[str, torch.Tensor]:
        """The loss and the other measurements, at each completion token."""
        logprobs_T, entropy_T = self._scorer.logprobs(batch)
        if self._settings.algo == "sft":
            return {"loss": -logprobs_T, "entropy": entropy_T}

        recorded_T = self._proximal.popleft() if self._proximal else torch.empty(0)
        proximal_T = recorded_T.to(logprobs_T.device) if len(recorded_T) else logprobs_T.detach()
        behaviour = [value for example in batch.examples for value in example.behaviour or ()]
        behaviour_T = logprobs_T.new_tensor(behaviour) if behaviour else proximal_T
        terms = grpo_terms(
            logprobs_T,
            proximal_T,
            behaviour_T,
            logprobs_T.new_tensor([e.advantage for e in batch.examples for _ in e.completion]),
            clip_low=self._settings.clip_low,
            clip_high=self._settings.clip_high,
            weight_cap=self._settings.weight_cap,
        )
        return {
            "loss": terms.loss_T,
            "entropy": entropy_T,
            "clipped_share": terms.clipped_T,
            "capped_share": terms.capped_T,
            "logprob_gap": (proximal_T - behaviour_T).abs(),
        }


def learning_rate(settings: Optimisation, step: int, total: int) -> float:
    rising = (step + 1) / (settings.warmup_steps + 1)
    falling = (total - step) / max(1, total - settings.warmup_steps)
    return settings.learning_rate * min(1, rising, falling if settings.schedule == "linear" else 1)
