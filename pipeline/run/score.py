"""`score` and `rescore`: verdicts and the filter for rollouts that were sampled elsewhere."""

import itertools
import json
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

import polars as pl
import pyarrow.parquet as pq

from rollmill.pipeline import limits
from rollmill.pipeline.curriculum.filter import NOT_IN_FILE, mark_without_removed
from rollmill.pipeline.envs.disk_list import DiskList
from rollmill.pipeline.envs.rewards.term import refuse_unknown_columns
from rollmill.pipeline.envs.row_environment import RowEnvironment
from rollmill.pipeline.envs.task import Task
from rollmill.pipeline.envs.user_code import short_name
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.hashing import stable_hash
from rollmill.pipeline.inputs.cell_types import OTHER_ROWS, with_notes, without_notes
from rollmill.pipeline.inputs.column_names import column_key
from rollmill.pipeline.inputs.rows import BadRowError, Row
from rollmill.pipeline.progress import Progress
from rollmill.pipeline.recipe.engine import AUXILIARY_REPLY_FIELDS
from rollmill.pipeline.rollouts.group import Group, GroupRequest, group_id, rollout_id, task_columns
from rollmill.pipeline.rollouts.judge_client import copied_turn
from rollmill.pipeline.rollouts.replay import reply_columns
from rollmill.pipeline.run.context import RunContext
from rollmill.pipeline.run.round_summary import Generated, summarise_round
from rollmill.pipeline.scoring.verdict import Reply
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.formats import read_batches
from rollmill.pipeline.store.journal import has_unsealed_rows
from rollmill.pipeline.store.run_settings import differences, different_run_error
from rollmill.pipeline.store.sampled import (
    FIRST_VERDICT,
    REMOVED,
    UNPUBLISHED_TASK,
    connect_sampled,
    removed_files,
    whole_groups,
)
from rollmill.pipeline.store.sources import scan_table
from rollmill.pipeline.store.upgrades import with_upgraded_judge
from rollmill.pipeline.text import json_column
from rollmill.schemas.records import Judgement, Rollout

_GROUPS_IN_FLIGHT = 64
_ROWS_AT_ONCE = 256
_SCREENED_OUT = "SELECT DISTINCT group_seq FROM sampled WHERE drop_reason = 'screened_out'"

_USER_TURNS = """
SELECT judgements.*, group_seq, sample_index
FROM judgements JOIN sampled ON rollout_ids[1] = rollout_id
WHERE role = 'simulated_user' AND reply IS NOT NULL
"""


class _Answered(NamedTuple):
    task: Task
    columns: dict[str, Any]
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

    def groups() -> Iterator[GroupRequest]:
        for index, positions in enumerate(members.values()):
            group = [spool[position] for position in positions]
            yield GroupRequest.to_score(
                context.recipe, _task_of_all(group), list(_supplied(context, index, group))
            )

    return _score_groups(context, groups(), len(members))


def _task_of_all(group: list[_Answered]) -> Task:
    """The first row's, with the columns of the rows that have others."""
    task = group[0].task
    first, *rows = (with_notes(own.task.columns or {}, own.task.column_notes) for own in group)
    pairs = zip(group[1:], rows, strict=True)
    if not (others := {str(own.task.row_number): row for own, row in pairs if row != first}):
        return task
    return replace(task, column_notes=(task.column_notes or {}) | {OTHER_ROWS: others})


def _answered(task: Task, row: Row) -> _Answered:
    completion = row.get("completion")
    if completion is None:
        name = column_key(row.columns.get("completion", "completion"))
        if all(column_key(own) != name for own in row.fields):
            raise BadRowError("it has no completion")
        completion = ""  # an empty reply is a reply
    if isinstance(completion, list):  # of messages, as TRL writes them
        if not completion or not all(isinstance(message, dict) for message in completion):
            raise BadRowError("its completion is not text")
        if completion[0].get("role") != "assistant":  # it repeats the prompt
            replies = [i for i, own in enumerate(completion) if own.get("role") == "assistant"]
            new = replies[sum(own["role"] == "assistant" for own in task.prompt) :]
            completion = completion[new[0] :] if new else completion[-1].get("content")
    try:
        columns = reply_columns(task.prompt, completion)
    except ValueError as error:
        raise BadRowError(f"its completion {error}") from None
    if fault := limits.reply_fault(columns["completion"]):
        raise BadRowError(fault)
    return _Answered(task, columns, str(row.get("finish_reason") or "stop"))


def _supplied(context: RunContext, index: int, group: list[_Answered]) -> Iterator[Rollout]:
    name = group_id(context.run_id, index)
    shared = task_columns(context.run_id, context.env, group[0].task)
    for place, answered in enumerate(group):
        own = task_columns(context.run_id, context.env, answered.task)
        yield Rollout(
            **(own | {"task_hash": shared["task_hash"]}),
            rollout_id=rollout_id(name, place),
            group_id=name,
            task_index=index,
            sample_index=place,
            group_size=len(group),
            group_seq=index,
            round=0,
            source="supplied",
            **answered.columns,
            finish_reason=answered.finish_reason,
        )


def rescore(context: RunContext) -> Generated:
    [parent] = context.invocation.parents
    assert isinstance(parent, RunFolder)
    if has_unsealed_rows(parent.journal):
        raise InputError(f"{parent.path} is running or was killed: let it finish first.")
    stored = scan_table(
        "rollouts", [*parent.parts("rollouts"), *parent.parts(f"{REMOVED}/rollouts")]
    )
    if not (total := stored.select(pl.col("group_seq").n_unique()).collect().item()):
        raise InputError(f"{parent.path} has no rollouts.")
    envs = stored.select(pl.col("env").unique().sort()).collect().to_series()
    if len(envs) > 1 and not (context.invocation.recipe or _resumes(context)):
        raise InputError(
            f"{parent.path} joins the environments {', '.join(envs)}, and its recipe scores only "
            "one. Rescore its parents and curate them again, or give a --recipe that scores all."
        )
    _refuse_changed_groups(context, stored)
    with connect_sampled(parent) as database:
        screened_out = {seq for (seq,) in database.execute(_SCREENED_OUT).fetchall()}
    if "simulated_user" in context.env.roles():
        _copy_user_turns(context, parent)
    return _score_groups(context, _stored_groups(context, parent), total, screened_out)


def _refuse_changed_groups(context: RunContext, parents: pl.LazyFrame) -> None:
    """A resume passes over the groups that it has, and those would stay as they were."""
    own = scan_table("rollouts", context.folder.parts("rollouts"))
    now, before = (
        rows.group_by("group_seq").agg(
            pl.len(), pl.col("removed").sum(), pl.col("row_number").min()
        )
        for rows in (parents, own)
    )
    shared = before.join(now, on="group_seq", how="semi")
    changed = shared.join(now, on=now.collect_schema().names(), how="anti", nulls_equal=True)
    if count := changed.select(pl.len()).collect().item():
        raise different_run_error(f"{count:,} of the groups that it scored have since changed")


def _copy_user_turns(context: RunContext, parent: RunFolder) -> None:
    """The replay reads them in place of asking, and so can a later one of this run."""
    own = scan_table("judgements", context.folder.parts("judgements")).select("judgement_id")
    stored, replies = set(own.collect().to_series()), context.rollout_context.judge_replies
    with connect_sampled(parent) as database:
        for batch in database.sql(_USER_TURNS).to_arrow_reader(_ROWS_AT_ONCE):
            for row in batch.to_pylist():
                place = row.pop("group_seq"), row.pop("sample_index")
                turn = copied_turn(Judgement(**row), context.run_id, *place)
                reply = Reply(turn.reply or "", turn.cut_off)
                replies.setdefault(turn.group_id, {})[turn.judgement_id] = reply
                if turn.judgement_id not in stored:
                    context.writer.commit([turn])


def _resumes(context: RunContext) -> bool:
    return bool(context.folder.parts("rollouts"))


def _stored_groups(context: RunContext, parent: RunFolder) -> Iterator[GroupRequest]:
    tasks = DiskList[Task]()
    position_of = {name: tasks.append(task) for name, task in _stored_tasks(context, parent)}
    position_of[UNPUBLISHED_TASK] = tasks.append(Task([]))  # rows without text keep their verdicts
    same_judge = _has_same_judge(context, parent)
    for _, stored in itertools.groupby(_stored_rollouts(parent), itemgetter("group_id")):
        rows = [Rollout(**row) for row in stored]
        name = group_id(context.run_id, rows[0].group_seq)
        for row in rows:
            row.parent_rollout_id, row.rollout_id = (
                row.rollout_id,
                rollout_id(name, row.sample_index),
            )
            row.run_id, row.group_id = context.run_id, name
            row.env = short_name(context.recipe.env.name)
        judged = all(row.status == "ok" or row.completion is None or row.removed for row in rows)
        task_hash = min((row.task_hash for row in rows), key=lambda own: own == UNPUBLISHED_TASK)
        task = tasks[position_of[task_hash]]
        for row in rows:
            # A supplied row has columns of its own, and only its group's first is stored whole.
            if row.source == "sampled" and task.columns is not None:
                row.metadata = json_column(task.metadata | json.loads(row.metadata))
        yield GroupRequest.to_score(
            context.recipe, task, rows, keeps_verdicts=same_judge and judged
        )


def _stored_tasks(context: RunContext, parent: RunFolder) -> Iterator[tuple[str, Task]]:
    """Each with its `task_hash`."""
    env, filled, are_whole = context.env, set[str](), True
    for row in _read(parent, "tasks"):
        task = _task(row)
        if isinstance(env, RowEnvironment):
            task = env.with_wanted_columns(task)
        filled.update(name for name, value in task.metadata.items() if value is not None)
        are_whole &= task.columns is not None
        yield row["task_hash"], task
    if are_whole and isinstance(env, RowEnvironment):
        refuse_unknown_columns(env.reward_terms(), filled)


def _has_same_judge(context: RunContext, parent: RunFolder) -> bool:
    """Then a new filter costs no judgement. Verifiers are cheap, and always run again."""
    old = with_upgraded_judge(parent.description()["recipe"])
    new = context.recipe.model_dump(mode="json")
    if "judge" not in context.env.all_roles() or not old.get("judge"):
        return False
    if any(name != "score_timeout_s" for name, *_ in differences(old["env"], new["env"])):
        return False
    same_code = parent.description()["code_hashes"] == context.description["code_hashes"]
    return same_code and all(old["judge"][k] == new["judge"][k] for k in AUXILIARY_REPLY_FIELDS)


def _stored_rollouts(folder: RunFolder) -> Iterator[dict[str, Any]]:
    if removed_files(folder, "rollouts"):
        return (row for batch in whole_groups(folder) for row in batch.to_pylist())
    return _read(folder, "rollouts")


def _read(folder: RunFolder, table: str) -> Iterator[dict[str, Any]]:
    for file in folder.parts(table):
        for batch in read_batches(pq.ParquetFile(file), table, _ROWS_AT_ONCE):
            yield from batch.to_pylist()


def _task(row: dict[str, Any]) -> Task:
    columns, notes = without_notes(json.loads(row["columns"])) if row["columns"] else (None, None)
    return Task(
        row["task_prompt"],
        row["answer"],
        row["level"],
        row["task_id"],
        json.loads(row["metadata"]),
        row["payload"] and json.loads(row["payload"]),
        row["original_prompt"],
        columns=columns,
        column_notes=notes,
        row_number=row["row_number"],
        parent_rollout_id=row["parent_rollout_id"],
    )


def _score_groups(
    context: RunContext,
    requests: Iterator[GroupRequest],
    total: int,
    screened_out: Container[int] = (),
) -> Generated:
    """A rollout's `group_seq` is its group's place in the input.

    `screened_out` has those of such groups, whose rollouts may all be removed.
    """
    stored = scan_table("rollouts", context.folder.parts("rollouts")).select("group_seq").unique()
    done = set(stored.collect().to_series())
    if len(done) < total:
        context.start_engines()

    def waiting() -> Iterator[GroupRequest]:
        for request in requests:
            if request.supplied[0].group_seq not in done:
                context.budget.check_time()
                yield request

    def store(group: Group) -> None:
        first = group.rollouts[0]
        if first.source != "demonstration":
            outcome = mark_without_removed(group.rollouts, context.recipe.filter)
            if first.drop_reason != NOT_IN_FILE and any(own.removed for own in group.rollouts):
                outcome = "screened_out" if first.group_seq in screened_out else outcome
                note = context.metrics(FIRST_VERDICT, first.round, {outcome: first.group_id})
                context.writer.commit(note)
        context.store_group(group)
        context.budget.count_time()
        done.add(first.group_seq)
        progress.update(len(done))
        context.env.check_rows(group.rollouts)

    with Progress("Scoring", total, "groups", done=len(done)) as progress:
        context.run_groups(waiting(), store, in_flight=_GROUPS_IN_FLIGHT)
    return summarise_round(context, None)
