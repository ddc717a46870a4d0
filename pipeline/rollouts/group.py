"""Makes one group: its task, all its answers, and their verdicts.

A group is begun where the run folder is, and may be finished on another machine. So an order, a
draft and a maker's fields after `task_for` must survive pickling, and `finish` makes no task.
"""

import asyncio
import dataclasses
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from rollmill.pipeline.curriculum.screening import Plan
from rollmill.pipeline.engines.base import Engine, RequestError, Sample, SampleRequest
from rollmill.pipeline.envs.task import Task, TaskKey
from rollmill.pipeline.hashing import stable_seed
from rollmill.pipeline.lockstep import let_others_catch_up
from rollmill.pipeline.recipe.engine import SamplingSettings
from rollmill.pipeline.rollouts.context import RolloutContext
from rollmill.pipeline.rollouts.judge_client import GroupJudgeClient
from rollmill.pipeline.rollouts.rows import reply_of, set_verdict, task_columns, task_record
from rollmill.pipeline.scoring.judges.client import NoAnswerError
from rollmill.pipeline.scoring.verdict import Reply, Verdict
from rollmill.schemas.records import Rollout, TaskRecord

UNANSWERED = ("request_failed", "request_refused", "prompt_too_long")

Scoring = Callable[
    [RolloutContext, TaskKey, Task, list[Reply], GroupJudgeClient], Awaitable[list[Verdict]]
]


@dataclass
class Order:
    group_id: str
    key: TaskKey
    screening: Plan | None = None


@dataclass
class Group:
    task: TaskRecord
    rows: list[Rollout]
    held: list[str] = field(default_factory=list)
    """The journal's notes on its answers, to be released when the rows are committed."""

    @property
    def answered(self) -> bool:
        return any(row.status not in UNANSWERED for row in self.rows)


@dataclass
class Draft:
    group_id: str
    key: TaskKey
    task: Task
    samples: dict[int, Sample]
    held: list[str]
    screening: Plan | None = None

    @property
    def preparer(self) -> str:
        """Every policy is evaluated on the same rewrite, so that belongs to the task."""
        return f"task-{self.task.content_hash}" if self.key.split == "eval" else self.group_id


@dataclass(frozen=True)
class GroupRunner:
    context: RolloutContext
    engine: Engine
    sampling: SamplingSettings
    round: int
    task_for: Callable[[TaskKey], Task]
    recast: Callable[[Rollout], Rollout] | None = None
    """Makes each new row one of another table."""
    scoring: Scoring | None = None
    """In place of the environment's own."""
    stream: str = "sampling"
    """Two makers with different streams give different answers from one policy."""

    def begin(self, order: Order, note_of: Callable[[str], Any]) -> Draft:
        """With the answers that a killed process paid for, at the level that it asked them."""
        key, samples, held = order.key, {}, []
        for index in range(self.sampling.group_size):
            if note := note_of(_rollout_id(order.group_id, index)):
                key = dataclasses.replace(key, level=note["level"])
                samples[index] = Sample(**note["sample"])
                held.append(_rollout_id(order.group_id, index))
        return Draft(order.group_id, key, self.task_for(key), samples, held, order.screening)

    async def finish(self, draft: Draft, on_sampled: Callable[[], None]) -> Group:
        await self._prepare(draft)
        shared = task_columns(self.context.run_id, self.context.env, draft.task)
        await let_others_catch_up()
        rows, plan = list[Rollout](), draft.screening
        is_audited = plan is not None and plan.always_finishes(draft.key.seed, draft.key.index)
        is_quick = plan is None and self.scoring is None and self.context.env.scores_at_once
        for count in (*(plan.looks if plan and not is_audited else ()), self.sampling.group_size):
            await self._sample_up_to(draft, count)
            await let_others_catch_up()
            new = self._rows(draft, shared, range(len(rows), count))
            await let_others_catch_up()
            if not (
                rows or is_quick
            ):  # what follows is little, and the server must not wait for it
                on_sampled()
            await score_rows(self.context, draft.key, draft.task, new, self.scoring)
            rows += new
            if plan and _ends_here(plan, rows, len(draft.samples), is_audited=is_audited):
                break
        if is_quick:  # only now, so that it reaches the ladder before the next group is begun
            await let_others_catch_up()
            on_sampled()
        return Group(task_record(shared, draft.task, draft.key.split), rows, draft.held)

    async def _sample_up_to(self, draft: Draft, count: int) -> None:
        while spans := list(self._missing_spans(draft, count)):
            if len(spans) == 1:
                await self._fetch(draft, spans[0])
                continue
            async with asyncio.TaskGroup() as requests:
                for span in spans:
                    requests.create_task(self._fetch(draft, span))

    def _rows(self, draft: Draft, shared: dict[str, Any], indices: range) -> list[Rollout]:
        common = Rollout(**shared, **self._group_columns(draft), rollout_id="", sample_index=0)
        rows = []
        for index in indices:
            rows.append(row := common.with_columns(draft.samples[index].columns()))
            row.rollout_id, row.sample_index = _rollout_id(draft.group_id, index), index
        if draft.task.primed_prompt and self._primed_index(draft) in indices:
            rows[-1].prompt, rows[-1].variant = draft.task.primed_prompt, "primed"
        return list(map(self.recast, rows)) if self.recast else rows

    async def _prepare(self, draft: Draft) -> None:
        held_out = draft.key.split == "eval"
        judge_client = GroupJudgeClient(
            self.context.helpers, draft.preparer, self.round, recurs=held_out
        )
        try:
            draft.task = await self.context.env.prepare(draft.task, draft.key, judge_client)
        except NoAnswerError as error:
            skipped = Sample(status=error.status, error=str(error))
            draft.samples = dict.fromkeys(range(self.sampling.group_size), skipped)

    def _primed_index(self, draft: Draft) -> int | None:
        size = self.sampling.group_size
        return size - 1 if draft.task.primed_prompt and size > 1 else None

    def _missing_spans(self, draft: Draft, size: int) -> Iterator[range]:
        if len(draft.samples) == self.sampling.group_size:
            return
        most = self.engine.most_per_request(self.sampling)
        primed, start = self._primed_index(draft), 0
        while start < size:
            end = start
            limit = min(
                start + most, size, primed if primed is not None and start < primed else size
            )
            while end < limit and end not in draft.samples:
                end += 1
            if end > start:
                yield range(start, end)
            start = max(end, start + 1)

    async def _fetch(self, draft: Draft, span: range) -> None:
        key, task = draft.key, draft.task
        seed = stable_seed(self.sampling.seed, key.split, key.index, self.stream) + span.start
        prompt = task.primed_prompt if span.start == self._primed_index(draft) else None
        started = time.monotonic()
        try:
            request = SampleRequest(prompt or task.prompt, self.sampling, len(span), seed)
            got = await self.context.meter.sample(self.engine, request)
        except RequestError as error:
            got = [Sample(status=error.status, error=str(error)) for _ in span]
            for failed in got:
                failed.stamp(self.engine.policy)
        stored_at_once = len(got) == self.sampling.group_size and self.context.env.scores_at_once
        latency_s = time.monotonic() - started
        for index, sample in zip(span, got, strict=False):
            sample.latency_s = latency_s
            draft.samples[index] = sample
            if not stored_at_once and sample.status not in UNANSWERED:
                draft.held.append(_rollout_id(draft.group_id, index))
                note = {"level": key.level, "sample": vars(sample)}
                self.context.writer.hold(draft.held[-1], note)

    def _group_columns(self, draft: Draft) -> dict[str, Any]:
        return {
            "group_id": draft.group_id,
            "prompt": draft.task.prompt,
            "task_index": draft.key.index,
            "group_size": self.sampling.group_size,
            "round": self.round,
            "engine": self.engine.settings.engine,
            "model": self.engine.settings.model,
            "tokenizer_hash": self.engine.tokenizer_hash,
            "temperature": self.sampling.exact_temperature,
            "top_p": self.sampling.exact_top_p,
            "top_k": self.sampling.top_k,
        }


async def score_rows(
    context: RolloutContext,
    key: TaskKey,
    task: Task,
    rows: list[Rollout],
    scoring: Scoring | None = None,
) -> None:
    """Fills in the verdicts of those rows of one group that have a reply."""
    answered = [row for row in rows if row.completion is not None]
    max_tokens, score_kind = context.recipe.sampling.max_tokens, context.env.score_kind
    replies = [reply_of(row, max_tokens) for row in answered]
    ids = [row.rollout_id for row in answered]
    judge_client = GroupJudgeClient(context.helpers, rows[0].group_id, rows[0].round, ids)
    if scoring is not None and replies:
        verdicts = await scoring(context, key, task, replies, judge_client)
    else:
        verdicts = await context.scorer.score(task, replies, judge_client)
    for row in rows:
        row.score_kind = score_kind
    for row, verdict in zip(answered, verdicts, strict=True):
        set_verdict(row, verdict)


def _ends_here(plan: Plan, rows: list[Rollout], paid_for: int, *, is_audited: bool) -> bool:
    """Marks the rows of a group that screening stops, or would have stopped."""
    scores = [row.score for row in rows]
    stops = not is_audited and paid_for == len(rows) and plan.stops_at(scores)
    unanswered = paid_for == len(rows) and all(row.status in UNANSWERED for row in rows)
    if stops or is_audited or unanswered:
        for row in rows:
            row.group_size, row.inclusion_probability = (
                len(rows),
                plan.inclusion_probability(scores),
            )
            row.drop_reason = "screened_out" if stops else None
    return stops or unanswered


def _rollout_id(group_id: str, index: int) -> str:
    return f"{group_id}-{index}"
