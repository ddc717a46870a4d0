"""Brings the stored groups up to a larger `sampling.group_size`, with only the missing samples.

A grown group keeps its ids, is filtered again as a whole, and replaces the stored one.
"""

from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rollmill.pipeline.curriculum.filter import mark_group
from rollmill.pipeline.envs.task import TaskKey
from rollmill.pipeline.progress import Progress
from rollmill.pipeline.rollouts.group import UNANSWERED, Group, GroupRequest
from rollmill.pipeline.run.context import RunContext
from rollmill.pipeline.run.retries import retry_condition
from rollmill.pipeline.run.row_queue import file_of
from rollmill.pipeline.scoring.verdict import Reply
from rollmill.pipeline.store.sources import scan_table
from rollmill.pipeline.store.views import by_file
from rollmill.schemas.records import Rollout

_ROWS_AT_ONCE = 256
# A group that failed is sampled afresh, and one that screening stopped is not worth more.
_SHORT = f"""
SELECT group_id FROM rollouts WHERE source = 'sampled' AND NOT removed GROUP BY group_id
HAVING count(*) < {{size}} AND bool_or(status NOT IN {UNANSWERED}) AND NOT bool_and({{retried}})
   AND bool_and(drop_reason IS DISTINCT FROM 'screened_out') AND {{has_task}}
"""


def grow_groups(context: RunContext, *, only_bought: bool = False) -> int:
    """Returns how many have grown. `only_bought`: just those whose samples are in a batch."""
    short = _short_groups(context)
    if only_bought:
        bought = pa.array(context.waves.bought if context.waves else (), pa.string())
        short = {path: ids.filter(pc.is_in(ids, bought)) for path, ids in short.items()}
    if not (total := sum(map(len, short.values()))):
        return 0
    if file := file_of(context.env):
        file.read_all()
    context.start_engines()
    grown = 0

    def store(group: Group) -> None:
        nonlocal grown
        context.rollout_context.judge_replies.pop(group.request.group_id, None)
        if all(row.status == "request_failed" for row in group.new_rollouts):
            return  # the next start tries again
        mark_group(group.rollouts, context.recipe.filter)
        context.store_group(group)
        progress.update(grown := grown + 1)
        context.env.check_rows(group.rollouts)

    with Progress("Growing", total, "groups") as progress:
        context.run_groups(_requests(context, short), store)
    return grown


def count_short_groups(context: RunContext) -> int:
    return sum(map(len, _short_groups(context).values()))


def _short_groups(context: RunContext) -> dict[Path, pa.ChunkedArray]:
    if all(own["field"] != "sampling.group_size" for own in context.description["changes"]):
        return {}
    has_task = "count(row_number) > 0" if file_of(context.env) else "true"
    size, retried = context.recipe.sampling.group_size, retry_condition(context)
    query = _SHORT.format(size=size, retried=retried, has_task=has_task)
    return {path: ids["group_id"] for path, ids in by_file(context.folder, query) if len(ids)}


def _requests(context: RunContext, short: dict[Path, pa.ChunkedArray]) -> Iterator[GroupRequest]:
    recipe, file = context.recipe, file_of(context.env)
    for path, group_ids in short.items():
        _recall_judgements(context, group_ids)
        for _, rows in groupby(_rows(path, group_ids), itemgetter("group_id")):
            stored = [Rollout(**row) for row in rows]
            first = stored[0]
            key = TaskKey(
                recipe.seed, "train", first.task_index, context.env.levels and first.level
            )
            task = file.task_at(first.row_number or 0) if file else context.env.task(key)
            if task is not None:
                yield GroupRequest(
                    group_id=first.group_id,
                    round=first.round,
                    key=key,
                    task=task,
                    sampling=recipe.sampling,
                    stored=stored,
                )


def _rows(path: Path, group_ids: pa.ChunkedArray) -> Iterator[dict[str, Any]]:
    """The file stays open, as it is replaced while its last groups are still to come."""
    is_short = pc.field("group_id").isin(group_ids.combine_chunks())
    with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        for group in range(file.num_row_groups):
            rows = file.read_row_group(group, use_threads=False).filter(is_short)
            for batch in rows.to_batches(_ROWS_AT_ONCE):
                yield from batch.to_pylist()


def _recall_judgements(context: RunContext, group_ids: pa.ChunkedArray) -> None:
    """So that a rewritten prompt stays the same, and no comparison is paid for twice."""
    if not context.engines.by_role.keys() - {"policy"}:
        return
    replies = context.rollout_context.judge_replies
    stored = scan_table("judgements", context.folder.parts("judgements"))
    own = stored.filter(
        pl.col("group_id").is_in(group_ids.to_pylist()), pl.col("reply").is_not_null()
    )
    columns = own.select("group_id", "judgement_id", "reply", "cut_off")
    for owner, key, text, cut_off in columns.collect(engine="streaming").iter_rows():
        replies.setdefault(owner, {})[key] = Reply(text, cut_off)
