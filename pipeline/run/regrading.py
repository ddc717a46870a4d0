"""Scores and filters answers that exist already: the stage that `score` and `rescore` share."""

import asyncio
import json
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace

from rollmill.pipeline.curriculum.filter import mark_without_removed
from rollmill.pipeline.envs.task import Task, TaskKey
from rollmill.pipeline.progress import Progress
from rollmill.pipeline.rollouts.group import Group, score_rows
from rollmill.pipeline.rollouts.rows import task_columns, task_record
from rollmill.pipeline.rollouts.scheduler import make_groups
from rollmill.pipeline.run.context import RunContext
from rollmill.pipeline.run.round_summary import Generated, summarise_round
from rollmill.pipeline.store.frames import scan
from rollmill.pipeline.store.sampled import FIRST_VERDICT
from rollmill.schemas.records import Rollout

_GROUPS_IN_FLIGHT = 64


@dataclass(frozen=True)
class Given:
    """A group whose rows have all but their verdicts. `group_seq` is its place in the input."""

    task: Task
    rows: list[Rollout]
    keeps_verdicts: bool = False


def regrade(
    context: RunContext, groups: Iterator[Given], total: int, screened_out: Container[int] = ()
) -> Generated:
    """`screened_out` has the `group_seq` of such groups, whose rows may all be removed."""
    stored = scan("rollouts", context.folder.parts("rollouts")).select("group_seq").unique()
    done = set(stored.collect().to_series())
    waiting = (given for given in groups if given.rows[0].group_seq not in done)
    if len(done) < total:
        context.ready_helpers()

    async def grade(given: Given, on_sampled: Callable[[], None]) -> Group:
        context.meter.check_time()
        if not given.keeps_verdicts:
            key = TaskKey(context.recipe.seed, "train", given.rows[0].task_index)
            parts = _by_own_task(given, context.env.score_kind)
            await asyncio.gather(*(score_rows(context, key, *part) for part in parts))
        on_sampled()
        shared = task_columns(context.run_id, context.env, given.task)
        record = task_record(shared, given.task, "train")
        record.task_hash = given.rows[0].task_hash
        return Group(record, given.rows)

    count = len(done)
    with Progress("Scoring", total, "groups", done=count) as progress:

        def store(group: Group) -> None:
            nonlocal count
            if group.rows[0].source != "demonstration":
                outcome = mark_without_removed(group.rows, context.recipe.filter)
                if any(row.removed for row in group.rows):
                    first = group.rows[0]
                    outcome = "screened_out" if first.group_seq in screened_out else outcome
                    note = context.metrics(FIRST_VERDICT, first.round, {outcome: first.group_id})
                    context.writer.commit(note)
            context.store_group(group.task, group.rows, [])
            context.meter.count_time()
            count += 1
            progress.update(count)
            context.env.check_rows(group.rows)

        def next_group(_: int) -> Given | None:
            return next(waiting, None)

        context.loop.run(make_groups(grade, next_group, store, lambda: _GROUPS_IN_FLIGHT))
    context.writer.seal()
    return summarise_round(context, None)


def _by_own_task(given: Given, score_kind: str) -> list[tuple[Task, list[Rollout]]]:
    """Rows of one group may each bring their own metadata, and a scorer may read it."""
    if score_kind == "relative":
        return [(given.task, given.rows)]
    alike = defaultdict(list)
    for row in given.rows:
        alike[row.metadata].append(row)
    return [(replace(given.task, metadata=json.loads(own)), rows) for own, rows in alike.items()]
