"""The log-probabilities of given tokens, computed as the trainer computes them."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import torch

from rollmill.pipeline.models.loading import Network
from rollmill.pipeline.models.logprobs import LogprobModel
from rollmill.pipeline.models.micro_batches import micro_batches
from rollmill.pipeline.models.token_sequence import TokenSequence

_TOKENS_PER_PASS = 1024


@dataclass
class ScoringJob:
    sequences: Sequence[TokenSequence]
    before_start: Callable[[], None]
    """It may raise, which ends the job."""
    done: Future[list[list[float]]] = field(default_factory=Future)


class TokenScorer:
    """Jobs that wait together share passes, and so the instructions that their prompts share."""

    def __init__(self, network: Network, batch_tokens: int) -> None:
        self._network, self._batch_tokens = network, batch_tokens
        self._model: LogprobModel | None = None
        self._jobs: list[ScoringJob] = []
        self._passes: Iterator[None] = iter(())
        self.waiting: deque[ScoringJob] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._jobs or self.waiting)

    @torch.no_grad()
    def step(self) -> None:
        """One forward pass."""
        if not self._jobs:
            self._admit()
            self._passes = self._score_admitted()
        next(self._passes, None)

    def fail_all(self, error: BaseException) -> None:
        self._admit(everything=True)
        while self._jobs:
            self._jobs.pop().done.set_exception(error)

    def _admit(self, *, everything: bool = False) -> None:
        tokens = 0
        while self.waiting and (everything or tokens < self._batch_tokens):
            job = self.waiting.popleft()
            if not job.done.set_running_or_notify_cancel():
                continue
            try:
                job.before_start()
            except Exception as refusal:
                job.done.set_exception(refusal)
                continue
            self._jobs.append(job)
            tokens += sum(map(len, job.sequences))

    def _score_admitted(self) -> Iterator[None]:
        self._model = model = self._model or LogprobModel(self._network)
        units = [(sequence,) for job in self._jobs for sequence in job.sequences]
        # A prompt that filled a pass alone would be computed again for each reply.
        longest = max((len(sequence.prompt) for (sequence,) in units), default=0)
        budget = min(max(_TOKENS_PER_PASS, 2 * longest), self._batch_tokens)
        scored: dict[int, list[float]] = {}
        for batch in micro_batches(units, budget, trees=model.supports_trees):
            logprobs_T, _ = model(batch)
            parts = logprobs_T.cpu().split([own.trained_tokens for own in batch.examples])
            scored.update(
                zip(map(id, batch.examples), map(torch.Tensor.tolist, parts), strict=True)
            )
            yield
        while self._jobs:
            job = self._jobs.pop()
            job.done.set_result([scored[id(sequence)] for sequence in job.sequences])
