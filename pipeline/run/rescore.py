"""The rescore stage: another run's samples under a new scorer or filter."""

import itertools
import json
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

import polars as pl
import pyarrow.parquet as pq

from rollmill.pipeline.envs.disk_list import DiskList
from rollmill.pipeline.envs.task import Task
from rollmill.pipeline.envs.user_code import short_name
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe.engine import DECIDES_HELPER_REPLIES
from rollmill.pipeline.rollouts.position import group_id
from rollmill.pipeline.run.context import RunContext
from rollmill.pipeline.run.regrading import Given, regrade
from rollmill.pipeline.run.round_summary import Generated
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.frames import scan
from rollmill.pipeline.store.journal import has_unsealed_rows
from rollmill.pipeline.store.run_settings import differences
from rollmill.pipeline.store.sampled import (
    REMOVED,
    UNPUBLISHED_TASK,
    connect_sampled,
    removed_files,
    whole_groups,
)
from rollmill.schemas.records import Rollout

_ROWS_AT_ONCE = 256
_SCREENED_OUT = "SELECT DISTINCT group_seq FROM sampled WHERE drop_reason = 'screened_out'"


def rescore(context: RunContext) -> Generated:
    [parent] = context.invocation.parents
    assert isinstance(parent, RunFolder)
    if has_unsealed_rows(parent.journal):
        raise InputError(f"{parent.path} is running or was killed: let it finish first.")
    stored = scan("rollouts", [*parent.parts("rollouts"), *parent.parts(f"{REMOVED}/rollouts")])
    if not (total := stored.select(pl.col("group_seq").n_unique()).collect().item()):
        raise InputError(f"{parent.path} has no rollouts.")
    envs = stored.select(pl.col("env").unique().sort()).collect().to_series()
    if len(envs) > 1 and not (context.invocation.recipe or _resumes(context)):
        raise InputError(
            f"{parent.path} joins the environments {', '.join(envs)}, and its recipe scores only "
            "one. Rescore its parents and curate them again, or give a --recipe that scores all."
        )
    with connect_sampled(parent) as database:
        screened_out = {seq for (seq,) in database.execute(_SCREENED_OUT).fetchall()}
    return regrade(context, _groups(context, parent), total, screened_out)


def _resumes(context: RunContext) -> bool:
    return bool(context.folder.parts("rollouts"))


def _groups(context: RunContext, parent: RunFolder) -> Iterator[Given]:
    tasks = DiskList[Task]()
    position_of = {row["task_hash"]: tasks.append(_task(row)) for row in _read(parent, "tasks")}
    position_of[UNPUBLISHED_TASK] = tasks.append(Task([]))  # rows without text keep their verdicts
    same_judge = _has_same_judge(context, parent)
    for _, stored in itertools.groupby(_rollouts(parent), itemgetter("group_id")):
        rows = [Rollout(**row) for row in stored]
        name = group_id(context.run_id, rows[0].group_seq, 0)
        for row in rows:
            row.parent_rollout_id, row.rollout_id = row.rollout_id, f"{name}-{row.sample_index}"
            row.run_id, row.group_id = context.run_id, name
            row.env = short_name(context.recipe.env.name)
        judged = all(row.status == "ok" or row.completion is None or row.removed for row in rows)
        task = min((row.task_hash for row in rows), key=lambda own: own == UNPUBLISHED_TASK)
        yield Given(tasks[position_of[task]], rows, same_judge and judged)


def _has_same_judge(context: RunContext, parent: RunFolder) -> bool:
    """Then a new filter costs no judgement. Verifiers are cheap, and always run again."""
    old, new = parent.description()["recipe"], context.recipe.model_dump(mode="json")
    if "judge" not in context.env.roles() or not old.get("judge"):
        return False
    if any(name != "score_timeout_s" for name, *_ in differences(old["env"], new["env"])):
        return False
    same_code = parent.description()["code_hashes"] == context.code_hashes()
    return same_code and all(old["judge"][k] == new["judge"][k] for k in DECIDES_HELPER_REPLIES)


def _rollouts(folder: RunFolder) -> Iterator[dict[str, Any]]:
    if removed_files(folder, "rollouts"):
        return (row for batch in whole_groups(folder) for row in batch.to_pylist())
    return _read(folder, "rollouts")


def _read(folder: RunFolder, table: str) -> Iterator[dict[str, Any]]:
    for file in folder.parts(table):
        for batch in pq.ParquetFile(file).iter_batches(_ROWS_AT_ONCE):
            yield from batch.to_pylist()


def _task(row: dict[str, Any]) -> Task:
    return Task(
        row["task_prompt"],
        row["answer"],
        row["level"],
        row["task_id"],
        json.loads(row["metadata"]),
        row["payload"] and json.loads(row["payload"]),
        row["original_prompt"],
    )
