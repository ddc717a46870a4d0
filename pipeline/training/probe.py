"""Scores the probe text with the base model and with each policy. All processes take part."""

import torch

from rollmill.pipeline.models.loading import choose_dtype, release_memory
from rollmill.pipeline.models.probe import Probe, probe_tokens, read_probe, windows
from rollmill.pipeline.training.examples import Example
from rollmill.pipeline.training.job import TrainingJob
from rollmill.pipeline.training.micro_batches import MicroBatch
from rollmill.pipeline.training.networks import reference_scorer
from rollmill.pipeline.training.team import Spread, Team


class Prober:
    """Made before the learner, since it may have to load the base model."""

    def __init__(self, job: TrainingJob, team: Team, context_length: int | None) -> None:
        self._tokens = probe_tokens(job.chat, context_length)
        self._arithmetic = team.device.type, choose_dtype(job.settings.dtype, team.device)
        self._base: list[float] = []
        # The base's figures show how far a server rounds otherwise than this trainer does.
        parent = read_probe(job.start, self._tokens)
        if parent and (parent.device, parent.dtype) == self._arithmetic:
            self._base = parent.base_logprobs
        elif job.start.folder is not None:
            self._base = self.score(team.spread(reference_scorer(job, team)))
            release_memory()

    def before_training(self, spread: Spread) -> None:
        """A new adapter changes nothing, so a training that starts from the base has it at hand."""
        self._base = self._base or self.score(spread)

    @torch.no_grad()
    def score(self, spread: Spread) -> list[float]:
        parts = windows(self._tokens)
        examples = [Example([first], rest, [True] * len(rest)) for first, *rest in parts]
        batch = MicroBatch(examples, tree_budget=None)
        return spread(batch)[0].tolist()

    def probe(self, policy_id: str, logprobs: list[float]) -> Probe:
        return Probe(policy_id, *self._arithmetic, self._tokens, self._base, logprobs)
