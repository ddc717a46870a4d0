"""Continuous batching: decodes many groups a token at a time.

Completions that are the same so far share a row of the batch, which forks where they differ and
leaves when they end. Each has its own random stream, so the rest of the batch does not change it.
"""

import random
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

import torch

from rollmill.pipeline.engines.embedded.kv_cache import (
    CacheSize,
    KVCache,
    SinglePromptCache,
    SlotCache,
    with_fewest_moves,
)
from rollmill.pipeline.engines.embedded.sampling import SampledTokens, sample_tokens
from rollmill.pipeline.models.loading import Network
from rollmill.pipeline.models.prefix_tree import PrefixTree, supports_trees
from rollmill.pipeline.recipe.engine import SamplingSettings

_MAX_PREFILL_TOKENS_PER_STEP = 2048  # or long prompts would hold up decoding and Ctrl-C


@dataclass
class Completion:
    rng: random.Random
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish_reason: str = ""
    top_logprobs: list[tuple[int, float]] = field(default_factory=list)
    """The likeliest first tokens, before any temperature."""


@dataclass
class Job:
    """One request: a prompt and its completions."""

    prompt: list[int]
    sampling: SamplingSettings
    max_tokens: int
    completions: list[Completion]
    before_start: Callable[[], None] = lambda: None
    """It may raise, which ends the job."""
    done: Future[None] = field(default_factory=Future)
    top_tokens: int = 0
    computed_before: int = 0
    """So many of the prompt's first tokens were, by an earlier job."""
    computed_again: int = 0
    """Those of them that it shared with no job that joined with it."""

    @property
    def max_length(self) -> int:
        """Of one completion, with its prompt."""
        return len(self.prompt) + self.max_tokens

    @property
    def has_ended(self) -> bool:
        return all(completion.finish_reason for completion in self.completions)


@dataclass
class _Sequence:
    """A row of the batch, and the completions that share it."""

    job: Job
    """Any of theirs, as they all have one prompt and the same settings."""
    completions: list[Completion]
    parent: int = 0


class Decoder:
    def __init__(self, network: Network, stop_ids: frozenset[int], batch_tokens: int) -> None:
        self._cache: KVCache = (SlotCache if supports_trees(network) else SinglePromptCache)(
            network
        )
        self._stop_ids, self._batch_tokens = stop_ids, batch_tokens
        self._jobs: list[Job] = []
        self._rows: list[_Sequence] = []
        self._logits_BV = torch.empty(0)
        self.waiting: deque[Job] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._rows or self.waiting)

    @torch.inference_mode()
    def step(self) -> None:
        self._admit()
        if not self._rows:
            return
        sampled = sample_tokens(
            self._logits_BV,
            [row.job.sampling for row in self._rows],
            [[completion.rng.random() for completion in row.completions] for row in self._rows],
        )
        continuing = [
            fork for index, tokens in enumerate(sampled) for fork in self._extend(index, tokens)
        ]
        for job in self._jobs:
            if job.has_ended:
                _finish(job)
        self._jobs = [job for job in self._jobs if not job.has_ended]
        self._rows = with_fewest_moves(continuing, lambda row: row.parent)
        if not self._rows:
            self._cache.clear()
            return
        self._logits_BV = self._cache.advance(
            [row.parent for row in self._rows],
            [row.completions[0].token_ids[-1] for row in self._rows],
        )

    def fail_all(self, error: BaseException) -> None:
        for job in [*self._jobs, *self.waiting]:
            _finish(job, error)
        self._jobs, self._rows = [], []
        self.waiting.clear()
        self._cache.clear()

    def _admit(self) -> None:
        """Jobs that ask for the same share a row, as do a group's episodes until they differ."""
        running, prompts, repeated = len(self._rows), PrefixTree(), PrefixTree()
        joining: dict[object, _Sequence] = {}
        while self.waiting:
            job = self.waiting[0]
            asked = tuple(job.prompt), job.sampling, job.max_tokens, job.top_tokens
            if len(prompts) >= _MAX_PREFILL_TOKENS_PER_STEP and asked not in joining:
                break
            try:
                job.before_start()
            except Exception as refusal:
                _finish(self.waiting.popleft(), refusal)
                continue
            if self._rows and not ((self._cache.joinable or asked in joining) and self._fits(job)):
                break
            if asked not in joining:
                prompts.add(job.prompt)
                if known := job.prompt[: job.computed_before]:
                    job.computed_again = repeated.growth(known)
                    repeated.add(known)
                self._rows.append(joining.setdefault(asked, _Sequence(job, [])))
            joining[asked].completions += job.completions
            self._jobs.append(self.waiting.popleft())
        if joining:
            max_size = _max_cache_size(self._rows)
            logits_BV = self._cache.add([row.job.prompt for row in joining.values()], max_size)
            self._logits_BV = torch.cat([self._logits_BV, logits_BV]) if running else logits_BV
            for row, logits_V in zip(joining.values(), logits_BV, strict=True):
                if row.job.top_tokens:
                    _note_top_tokens(row, logits_V)

    def _fits(self, job: Job) -> bool:
        max_size = _max_cache_size([*self._rows, _Sequence(job, job.completions)])
        return max_size.slots * max_size.width <= self._batch_tokens

    def _extend(self, index: int, sampled: SampledTokens) -> list[_Sequence]:
        """Adds a token to each of the row's completions, and returns the rows that go on."""
        row = self._rows[index]
        forks: dict[int, _Sequence] = {}
        for completion, (token, logprob) in zip(row.completions, sampled, strict=True):
            completion.token_ids.append(token)
            completion.logprobs.append(logprob)
            if token in self._stop_ids:
                completion.finish_reason = "stop"
            elif len(completion.token_ids) >= row.job.max_tokens:
                completion.finish_reason = "length"
            else:
                forks.setdefault(token, _Sequence(row.job, [], index)).completions.append(
                    completion
                )
        return list(forks.values())


def _note_top_tokens(row: _Sequence, logits_V: torch.Tensor) -> None:
    top = logits_V.float().log_softmax(-1).topk(min(row.job.top_tokens, len(logits_V)))
    listed = list(zip(top.indices.tolist(), top.values.tolist(), strict=True))
    for completion in row.completions:
        completion.top_logprobs = listed


def _max_cache_size(rows: list[_Sequence]) -> CacheSize:
    """Each completion may come to need a slot, and every slot is as wide as the widest."""
    return CacheSize(
        sum(len(row.completions) for row in rows), max(row.job.max_length for row in rows)
    )


def _finish(job: Job, error: BaseException | None = None) -> None:
    if job.done.done() or not job.done.set_running_or_notify_cancel():
        return
    if error is None:
        job.done.set_result(None)
    else:
        job.done.set_exception(error)
