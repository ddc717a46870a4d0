"""Decodes many groups a token at a time.

Answers that are the same so far share a row of the batch, which forks where they part and leaves
when they end. Each answer has its own random stream, so its batch-mates don't change it.
"""

import random
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

import torch

from rollmill.pipeline.engines.embedded.batches import (
    Batch,
    Room,
    SinglePromptBatch,
    SlotBatch,
    with_fewest_moves,
)
from rollmill.pipeline.engines.embedded.drawing import Drawn, draw_tokens
from rollmill.pipeline.models.loading import Network
from rollmill.pipeline.models.prefix_tree import PrefixTree, supports_trees
from rollmill.pipeline.recipe.engine import SamplingSettings

_PROMPT_TOKENS_A_STEP = 2048  # so that many long prompts keep neither answers nor Ctrl-C waiting


@dataclass
class Answer:
    rng: random.Random
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish_reason: str = ""


@dataclass
class Job:
    prompt: list[int]
    sampling: SamplingSettings
    max_tokens: int
    answers: list[Answer]
    before_joining: Callable[[], None] = lambda: None
    """It may raise, which ends the job."""
    done: Future[None] = field(default_factory=Future)

    @property
    def most_tokens(self) -> int:
        """Of one answer, with its prompt."""
        return len(self.prompt) + self.max_tokens


@dataclass
class _Row:
    job: Job
    answers: list[Answer]
    parent: int = 0


class Decoder:
    def __init__(self, network: Network, stop_ids: frozenset[int], batch_tokens: int) -> None:
        self._batch: Batch = (SlotBatch if supports_trees(network) else SinglePromptBatch)(network)
        self._stop_ids, self._batch_tokens = stop_ids, batch_tokens
        self._rows: list[_Row] = []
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
        drawn = draw_tokens(
            self._logits_BV,
            [row.job.sampling for row in self._rows],
            [[answer.rng.random() for answer in row.answers] for row in self._rows],
        )
        continuing = [fork for index, own in enumerate(drawn) for fork in self._extend(index, own)]
        for row in self._rows:
            if all(answer.finish_reason for answer in row.job.answers):
                _settle(row.job)
        self._rows = with_fewest_moves(continuing, lambda row: row.parent)
        if not self._rows:
            self._batch.clear()
            return
        self._logits_BV = self._batch.advance(
            [row.parent for row in self._rows],
            [row.answers[0].token_ids[-1] for row in self._rows],
        )

    def fail_all(self, error: BaseException) -> None:
        for job in [*(row.job for row in self._rows), *self.waiting]:
            _settle(job, error)
        self._rows = []
        self.waiting.clear()
        self._batch.clear()

    def _admit(self) -> None:
        running, joining = len(self._rows), PrefixTree()
        while self.waiting and len(joining) < _PROMPT_TOKENS_A_STEP:
            job = self.waiting[0]
            try:
                job.before_joining()
            except Exception as refusal:
                _settle(self.waiting.popleft(), refusal)
                continue
            if self._rows and not self._fits(job):
                break
            joining.add(job.prompt)
            self._rows.append(_Row(self.waiting.popleft(), job.answers))
        if joined := self._rows[running:]:
            room = _room_for(self._rows)
            logits_BV = self._batch.add([row.job.prompt for row in joined], room)
            self._logits_BV = torch.cat([self._logits_BV, logits_BV]) if running else logits_BV

    def _fits(self, job: Job) -> bool:
        room = _room_for([*self._rows, _Row(job, job.answers)])
        return self._batch.joinable and room.slots * room.width <= self._batch_tokens

    def _extend(self, index: int, drawn: Drawn) -> list[_Row]:
        """Adds a token to each of the row's answers, and returns the rows that go on."""
        row = self._rows[index]
        forks: dict[int, _Row] = {}
        for answer, (token, logprob) in zip(row.answers, drawn, strict=True):
            answer.token_ids.append(token)
            answer.logprobs.append(logprob)
            if token in self._stop_ids:
                answer.finish_reason = "stop"
            elif len(answer.token_ids) >= row.job.max_tokens:
                answer.finish_reason = "length"
            else:
                forks.setdefault(token, _Row(row.job, [], index)).answers.append(answer)
        return list(forks.values())


def _room_for(rows: list[_Row]) -> Room:
    """Each answer may come to need a slot, and every slot is as wide as the widest."""
    return Room(sum(len(row.answers) for row in rows), max(row.job.most_tokens for row in rows))


def _settle(job: Job, error: BaseException | None = None) -> None:
    if job.done.done() or not job.done.set_running_or_notify_cancel():
        return
    if error is None:
        job.done.set_result(None)
    else:
        job.done.set_exception(error)
