"""The score stage: grades completions that were made elsewhere."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from rollmill.pipeline import limits
from rollmill.pipeline.envs.disk_list import DiskList
from rollmill.pipeline.envs.row_environment import RowEnvironment
from rollmill.pipeline.envs.task import Task
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.hashing import stable_hash
from rollmill.pipeline.inputs.column_names import column_key
from rollmill.pipeline.inputs.rows import BadRowError, Row
from rollmill.pipeline.rollouts.position import group_id
from rollmill.pipeline.rollouts.rows import task_columns
from rollmill.pipeline.run.context import RunContext
from rollmill.pipeline.run.regrading import Given, regrade
from rollmill.pipeline.run.round_summary import Generated
from rollmill.pipeline.text import storable
from rollmill.schemas.records import Rollout


class _Answered(NamedTuple):
    task: Task
    completion: str
    finish_reason: str


def score(context: RunContext) -> Generated:
    env = context.env
    if not isinstance(env, RowEnvironment) or env.settings.tasks is None:
        raise InputError(
            "`rollmill score` needs --tasks FILE, and an environment that reads tasks from rows."
        )
    spool, members = DiskList[_Answered](), defaultdict(list)
    for answered in env.rows(env.source(), _answered, ("completion", "finish_reason")):
        # Not by id, which may be the row's own.
        same_task = stable_hash(answered.task.prompt, answered.task.answer, answered.task.payload)
        members[same_task].append(spool.append(answered))

    def groups() -> Iterator[Given]:
        for index, positions in enumerate(members.values()):
            group = [spool[position] for position in positions]
            yield Given(group[0].task, list(_rows(context, index, group)))

    return regrade(context, groups(), len(members))


def _answered(task: Task, row: Row) -> _Answered:
    completion = row.get("completion")
    if completion is None:
        name = column_key(row.columns.get("completion", "completion"))
        if all(column_key(own) != name for own in row.fields):
            raise BadRowError("it has no completion")
        completion = ""  # an empty reply is a reply
    if isinstance(completion, list) and completion and isinstance(completion[-1], dict):
        completion = completion[-1].get("content")  # as TRL writes them
    if not isinstance(completion, str | int | float):
        raise BadRowError("its completion is not text")
    if fault := limits.reply_fault(str(completion)):
        raise BadRowError(fault)
    return _Answered(task, storable(str(completion)), str(row.get("finish_reason") or "stop"))


def _rows(context: RunContext, index: int, group: list[_Answered]) -> Iterator[Rollout]:
    name = group_id(context.run_id, index, 0)
    shared = task_columns(context.run_id, context.env, group[0].task)
    for place, answered in enumerate(group):
        own = task_columns(context.run_id, context.env, answered.task)
        yield Rollout(
            **(own | {"task_hash": shared["task_hash"]}),
            rollout_id=f"{name}-{place}",
            group_id=name,
            task_index=index,
            sample_index=place,
            group_size=len(group),
            group_seq=index,
            round=0,
            source="supplied",
            prompt=answered.task.prompt,
            completion=answered.completion,
            finish_reason=answered.finish_reason,
        )
