"""Makes one group: its task, all its answers, and their verdicts."""

import asyncio
import dataclasses
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from rollmill.pipeline.envs.task import Reply, Task, TaskKey, Verdict
from rollmill.pipeline.hashing import stable_seed
from rollmill.pipeline.recipe.engine import SamplingSettings
from rollmill.pipeline.sampling.engine import Request, RequestError, Sample
from rollmill.pipeline.stages.rows import task_columns, task_record, verdict_columns
from rollmill.pipeline.stages.workspace import Workspace
from rollmill.schemas.records import Rollout, TaskRecord

UNANSWERED = ("request_failed", "request_refused", "prompt_too_long")
_SAMPLE_FIELDS = [field.name for field in dataclasses.fields(Sample)]


@dataclass(frozen=True)
class Order:
    group_id: str
    key: TaskKey


@dataclass(frozen=True)
class Group:
    task: TaskRecord
    rows: list[Rollout]
    held: list[str]
    """The journal's notes on its answers, to be released when the rows are committed."""

    @property
    def answered(self) -> bool:
        return any(row.status not in UNANSWERED for row in self.rows)


class GroupMaker:
    def __init__(
        self,
        workspace: Workspace,
        sampling: SamplingSettings,
        task_for: Callable[[TaskKey], Task],
        new_row: Callable[..., Rollout],
    ) -> None:
        self._workspace, self._sampling = workspace, sampling
        self._task_for, self._new_row = task_for, new_row
        self._engine = workspace.ready_engine()

    async def make(self, order: Order, on_sampled: Callable[[], None]) -> Group:
        key, samples = self._resume(order)
        task = self._task_for(key)
        held = [_note_key(order, index) for index in samples]
        while len(samples) < self._sampling.group_size:
            async with asyncio.TaskGroup() as requests:
                for span in self._missing_spans(samples):
                    requests.create_task(self._fetch(order, key, task, span, samples, held))
        on_sampled()
        in_order = [samples[index] for index in range(len(samples))]
        verdicts = [self._verdict(task, sample) for sample in in_order]

        shared = task_columns(self._workspace.run_id, self._workspace.env, task)
        constant = shared | self._group_columns(order, task)
        rows = [
            self._new_row(
                rollout_id=f"{order.group_id}-{index}",
                sample_index=index,
                **constant,
                **(_columns(sample) | verdict_columns(verdict)),
            )
            for index, (sample, verdict) in enumerate(zip(in_order, verdicts, strict=True))
        ]
        return Group(task_record(shared, task, key), rows, held)

    def _resume(self, order: Order) -> tuple[TaskKey, dict[int, Sample]]:
        """Answers that a killed process paid for, and the level that it asked them at."""
        key, samples = order.key, {}
        for index in range(self._sampling.group_size):
            if note := self._workspace.writer.take_resumed(_note_key(order, index)):
                key = dataclasses.replace(key, level=note["level"])
                samples[index] = Sample(**note["sample"])
        return key, samples

    def _missing_spans(self, samples: dict[int, Sample]) -> Iterator[range]:
        most, size = self._engine.most_per_request(self._sampling), self._sampling.group_size
        start = 0
        while start < size:
            end = start
            while end < min(size, start + most) and end not in samples:
                end += 1
            if end > start:
                yield range(start, end)
            start = max(end, start + 1)

    async def _fetch(
        self,
        order: Order,
        key: TaskKey,
        task: Task,
        span: range,
        samples: dict[int, Sample],
        held: list[str],
    ) -> None:
        seed = stable_seed(key.seed, key.split, key.index, "sampling") + span.start
        first, started = self._engine.policy, time.monotonic()
        try:
            got = await self._engine.sample(Request(task.prompt, self._sampling, len(span), seed))
        except RequestError as error:
            got = [Sample(status=error.status, error=str(error)) for _ in span]
        for index, sample in zip(span, got, strict=False):
            sample.latency_s = time.monotonic() - started
            sample.policy_id, sample.version_start = first.policy_id, first.version
            sample.version_end = self._engine.policy.version
            samples[index] = sample
            if len(got) < self._sampling.group_size and sample.status not in UNANSWERED:
                held.append(_note_key(order, index))
                note = {"level": key.level, "sample": _columns(sample)}
                self._workspace.writer.hold(held[-1], note)

    def _verdict(self, task: Task, sample: Sample) -> Verdict:
        if sample.status != "ok" or sample.completion is None:
            return Verdict.failed(sample.status, sample.error or "")
        reply = Reply(
            sample.completion,
            cut_off=sample.finish_reason == "length",
            share_of_limit=(sample.completion_tokens or 0) / self._sampling.max_tokens,
        )
        try:
            return self._workspace.env.score(task, reply)
        except Exception as error:
            return Verdict.failed("scorer_error", f"{type(error).__name__}: {error}")

    def _group_columns(self, order: Order, task: Task) -> dict[str, Any]:
        return {
            "group_id": order.group_id,
            "task_index": order.key.index,
            "group_size": self._sampling.group_size,
            "prompt": task.prompt,
            "score_kind": self._workspace.env.score_kind,
            "engine": self._engine.settings.engine,
            "model": self._engine.settings.model,
            "tokenizer_hash": self._engine.tokenizer_hash,
            "temperature": self._sampling.temperature,
            "top_p": self._sampling.top_p,
            "top_k": self._sampling.top_k,
        }


def _note_key(order: Order, index: int) -> str:
    return f"{order.group_id}-{index}"


def _columns(sample: Sample) -> dict[str, Any]:
    return {name: getattr(sample, name) for name in _SAMPLE_FIELDS}
