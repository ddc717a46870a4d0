"""Matches the stored tasks of a `generate` run to the rows of its file as it is now.

A row is known by its columns, or else by the task that it makes. Each stored task gets its row's
number and columns. One that no row matches is marked, and comes back if its row does.
All of it can be done again after a kill, and run.json has the file's hash only at the end.
"""

import json
import logging
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from itertools import chain, groupby, islice
from operator import itemgetter
from types import SimpleNamespace
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from rollmill.pipeline.curriculum.filter import NOT_IN_FILE, FilterColumns, mark_group
from rollmill.pipeline.durable import write_json
from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.envs.row_environment import RowEnvironment
from rollmill.pipeline.envs.task import Task, without_repeat
from rollmill.pipeline.envs.task_file import TaskFile
from rollmill.pipeline.progress import with_progress
from rollmill.pipeline.rollouts.group import UNANSWERED, columns_text
from rollmill.pipeline.run.context import RunContext
from rollmill.pipeline.run.row_queue import NOTE, warn_of_other_reading
from rollmill.pipeline.store.lineage import sampled_source
from rollmill.pipeline.store.replacing import Change
from rollmill.pipeline.store.run_settings import different_run_error
from rollmill.pipeline.store.sources import scan_table
from rollmill.pipeline.store.views import by_file
from rollmill.pipeline.text import json_column

log = logging.getLogger(__name__)

_MATCHING = "matching"
"""What run.json has for `tasks_hash` meanwhile."""
_ROWS_AT_ONCE = 1024
_PLACE = ["group_seq", "sample_index"]
_MARKS = ["kept", "drop_reason", "removed"]
_OF_THE_ROW = ["row_number", "columns", "parent_rollout_id"]
_ROW_KEYS = {"row": pl.Int64, "same_row": pl.Int64, "same_task": pl.Int64}
_TASK_KEYS = {"task_hash": pl.String, "was": pl.Int64, "same_row": pl.Int64, "same_task": pl.Int64}
_STORED_COLUMNS = [
    *("task_id", "task_hash", "original_prompt", "answer", "level"),
    *("metadata", "payload", "columns", "row_number"),
]
_GROUPS = f"""
SELECT group_seq, any_value(task_index) AS task_index, any_value(task_hash) AS task_hash,
       bool_or(status NOT IN {UNANSWERED}) AND NOT bool_or(removed) AS counts
FROM rollouts GROUP BY group_seq
"""


def follow_file(context: RunContext, file: TaskFile) -> None:
    """Raises InputError, before anything is changed, if it is another file altogether."""
    description, now = context.description, context.tasks_hash
    before = description.get("tasks_hash", now)
    is_changed = before != now
    if is_changed or _has_unnumbered_tasks(context):
        file.read_all()
        _Matching(context, file, is_changed=is_changed).apply()
    if is_changed or file.is_large:
        _drop_replies_without_row(context)
    if is_changed:
        context.writer.seal()
        at = datetime.now(UTC).isoformat(timespec="seconds")
        description["changes"].append({"at": at, "field": "tasks_hash", "from": before, "to": now})
        _save_hash(context, now)
    description["tasks_hash"] = now


class _Matching:
    def __init__(self, context: RunContext, file: TaskFile, *, is_changed: bool) -> None:
        self._context, self._file, self._is_changed = context, file, is_changed
        env = context.env
        assert isinstance(env, RowEnvironment)
        self._terms = env.reward_terms() if is_changed else []
        self._rewrites = type(env).prepare is not Environment.prepare
        resumed = context.writer.resumed() if is_changed else {}
        self._notes = {key: note for key, note in resumed.items() if key.startswith(NOTE)}
        self._rows = _frame(self._row_keys(), _ROW_KEYS)
        self._tasks = self._match_tasks(_frame(self._task_keys(), _TASK_KEYS))
        self._groups = self._match_groups()
        self._in_flight = self._match_notes()
        self._returning = self._filter_returning_groups()

    def apply(self) -> None:
        counted = self._groups.filter("counts").select("task_hash", "row")
        counted = pl.concat([counted, self._in_flight]).unique("task_hash", keep="first")
        lost, kept = counted["row"].null_count(), counted["row"].count()
        if not self._is_changed:
            if lost:
                warn_of_other_reading(kept, len(self._rows))
        elif lost > kept and not self._has_same_source_run():
            raise different_run_error(
                f"it was made with another task file, since this one lacks {lost:,} of the "
                f"{lost + kept:,} rows that were sampled"
            )
        else:
            log.info("The task file has changed. It still has %d rows that were sampled.", kept)
            if lost:
                log.warning(
                    "%d sampled rows were edited or removed. Their rollouts stay in the run, "
                    "marked `removed`, and an edited row is sampled as a new one.",
                    lost,
                )
            _save_hash(self._context, _MATCHING)
            self._renumber_notes()
        # The tasks last, since their numbers say that a run of format 1 has been matched.
        self._rewrite("rollouts", self._renumbered_rollouts, [*_PLACE, "row_number", *_MARKS])
        self._rewrite("tasks", self._renumbered_tasks, ["task_hash", *_OF_THE_ROW])

    def _has_same_source_run(self) -> bool:
        """Then only a curation can have taken rows away, however many."""
        before = sampled_source(self._context.folder.description())
        now = sampled_source(self._context.description)
        return bool(before and now and before["run_id"] == now["run_id"])

    def _row_keys(self) -> Iterator[tuple[int | None, ...]]:
        tasks = self._file.tasks["train"]
        for task in with_progress(tasks, "Comparing", len(tasks), "rows"):
            columns = columns_text(task)
            same_task = self._task_key(task.content_hash, json_column(task.metadata), columns)
            yield task.row_number, hash(columns), same_task

    def _task_keys(self) -> Iterator[tuple[object, ...]]:
        files = self._context.folder.parts("tasks")
        rows = (
            row
            for file in files
            for batch in pq.ParquetFile(file).iter_batches(_ROWS_AT_ONCE, columns=_STORED_COLUMNS)
            for row in batch.to_pylist()
        )
        total = sum(pq.read_metadata(file).num_rows for file in files)
        for row in with_progress(rows, "Comparing", total, "stored tasks"):
            same_row = None if row["columns"] is None else hash(row["columns"])
            same_task = self._task_key(_hash_as_read(row), row["metadata"], row["columns"])
            yield row["task_hash"], row["row_number"], same_row, same_task

    def _task_key(self, task_hash: str, metadata: str, columns: str | None) -> int:
        """A verdict rests on the cells that a reward reads, though the task's hash lacks them."""
        row = [json.loads(own or "{}") for own in (metadata, columns) if self._terms]
        cells = json.dumps([term.cells_read(*row) for term in self._terms], sort_keys=True)
        return hash((without_repeat(task_hash), cells))

    def _match_tasks(self, stored: pl.DataFrame) -> pl.DataFrame:
        stored = stored.sort("was", "task_hash", nulls_last=True)
        found = _paired(stored, self._rows, "same_row")
        rest = found.filter(pl.col("row").is_null()).drop("row")
        rest = _paired(rest, self._rows.join(found, on="row", how="anti"), "same_task")
        if self._rewrites:
            # Each pass over the file may have rewritten the row to another task.
            first = self._rows.unique("same_row", keep="first").select("same_row", again="row")
            rest = rest.join(first, on="same_row", how="left")
            rest = rest.with_columns(row=pl.coalesce("row", "again")).drop("again")
        return pl.concat([found.drop_nulls("row"), rest])

    def _match_groups(self) -> pl.DataFrame:
        schema = {"group_seq": pl.Int64, "task_index": pl.Int64, "task_hash": pl.String}
        empty = pl.DataFrame(schema=schema | {"counts": pl.Boolean})
        parts = (pl.DataFrame(own) for _, own in by_file(self._context.folder, _GROUPS))
        groups = pl.concat([empty, *parts]).join(self._tasks, on="task_hash", how="left")
        # In format 1, rows that make the same task share it, and each has a group.
        shared = groups.filter(pl.col("same_row").is_null(), pl.col("row").is_not_null())
        shared = shared.unique("task_index").sort("task_index")
        spare = shared.filter(~pl.col("task_hash").is_first_distinct()).drop("row")
        others = self._rows.join(self._tasks, on="row", how="anti")
        moved = _paired(spare, others, "same_task").drop_nulls("row")
        self._tasks = self._tasks.select(
            "task_hash", "row", is_shared=pl.col("task_hash").is_in(moved["task_hash"].implode())
        )
        groups = groups.update(moved.select("task_index", "row"), on="task_index")
        return groups.select("group_seq", "task_hash", "counts", "row")

    def _match_notes(self) -> pl.DataFrame:
        """The `row` of each `task_hash` that was in flight, whose replies may be paid for."""
        hashes = list(dict.fromkeys(task_hash for _, task_hash in sorted(self._notes.values())))
        stored = self._tasks.filter(pl.col("task_hash").is_in(hashes))
        rows = dict(stored.select("task_hash", "row").iter_rows())
        waiting = defaultdict[str, deque[str]](deque)
        for task_hash in (own for own in hashes if own not in rows):
            waiting[without_repeat(task_hash)].append(task_hash)
        if waiting:
            free, used = (
                self._rows.join(self._groups, on="row", how=how)["row"].sort()
                for how in ("anti", "semi")
            )
            # A row that was rewritten is stored under another hash than its note has.
            for row in chain(free, used if self._rewrites else ()):
                task = self._file.task_at(row)
                if task and (alike := waiting.get(without_repeat(task.content_hash))):
                    rows[alike.popleft()] = row
        pairs = ((task_hash, rows.get(task_hash)) for task_hash in hashes)
        return _frame(pairs, {"task_hash": pl.String, "row": pl.Int64})

    def _filter_returning_groups(self) -> pl.DataFrame:
        """The `drop_reason` of the rollouts whose row is back in the file."""
        stored = scan_table("rollouts", self._context.folder.parts("rollouts"))
        gone = stored.filter(drop_reason=NOT_IN_FILE).select(*_PLACE, *FilterColumns._fields)
        back = gone.join(self._groups.drop_nulls("row").lazy(), on="group_seq", how="semi")
        reasons = []
        rows = back.collect(engine="streaming").sort(_PLACE).iter_rows(named=True)
        for _, group in groupby(rows, itemgetter("group_seq")):
            marked: list[Any] = [SimpleNamespace(**row, drop_reason=None) for row in group]
            mark_group(marked, self._context.recipe.filter)
            reasons += [(own.group_seq, own.sample_index, own.drop_reason) for own in marked]
        schema = stored.select(*_PLACE, "drop_reason").collect_schema()
        return pl.DataFrame(reasons, schema, orient="row")

    def _renumber_notes(self) -> None:
        """Of the groups that were in flight, so that their replies go to the right rows."""
        rows = dict(self._in_flight.iter_rows())
        for key, (_, task_hash) in self._notes.items():
            row = rows[task_hash]
            self._context.writer.change_resumed(key, [row, task_hash] if row else None)

    def _rewrite(self, table: str, change: Change, columns: list[str]) -> None:
        """Only the files in which something changes."""
        files = self._context.folder.parts(table)
        for file in with_progress(files, f"Renumbering {table}", len(files), "files"):
            batches = pq.ParquetFile(file).iter_batches(_ROWS_AT_ONCE * 16, columns=columns)
            parts = (pa.Table.from_batches([batch]) for batch in batches)
            if not all(change(part).equals(part) for part in parts):
                self._context.writer.replace(file, change)

    def _renumbered_rollouts(self, rows: pa.Table) -> pa.Table:
        own = pl.DataFrame(rows.select([*_PLACE, *_MARKS]))
        numbers = self._groups.select("group_seq", row_number="row")
        own = own.join(numbers, on="group_seq", how="left", maintain_order="left")
        if self._is_changed:
            own = own.update(self._returning, on=_PLACE, include_nulls=True)
            is_gone, reason = pl.col("row_number").is_null(), pl.col("drop_reason")
            # The filter could not tell again that screening stopped a group.
            is_marked = is_gone & reason.ne_missing("screened_out")
            reason = pl.when(is_marked).then(pl.lit(NOT_IN_FILE)).otherwise(reason)
            own = own.with_columns(removed=is_gone, drop_reason=reason, kept=reason.is_null())
        return _with_columns(rows, own.drop(_PLACE).to_dict())

    def _renumbered_tasks(self, rows: pa.Table) -> pa.Table:
        own = pl.DataFrame(rows.select(["task_hash"]))
        own = own.join(self._tasks, on="task_hash", how="left", maintain_order="left")
        new = rows.select(_OF_THE_ROW).to_pydict() | {"row_number": own["row"].to_list()}
        for place, (_, row, is_shared) in enumerate(own.iter_rows()):
            if row and not is_shared and (task := self._file.task_at(row)):
                new["columns"][place] = columns_text(task)
                new["parent_rollout_id"][place] = task.parent_rollout_id
        return _with_columns(rows, new)


def _paired(stored: pl.DataFrame, rows: pl.DataFrame, key: str) -> pl.DataFrame:
    """Adds `row`. Among those with one key, the first goes with the first, and so on."""
    rank = pl.int_range(pl.len()).over(key)
    pairs = stored.with_columns(rank=rank).join(
        rows.sort("row").select(key, "row", rank=rank),
        on=[key, "rank"],
        how="left",
        maintain_order="left",
    )
    return pairs.drop("rank")


def _frame(rows: Iterator[tuple[object, ...]], schema: Mapping[str, Any]) -> pl.DataFrame:
    batches = iter(lambda: list(islice(rows, _ROWS_AT_ONCE)), [])
    parts = (pl.DataFrame(batch, schema, orient="row") for batch in batches)
    return pl.concat([pl.DataFrame(schema=schema), *parts], rechunk=True)


def _with_columns(rows: pa.Table, new: Mapping[str, Iterable[object]]) -> pa.Table:
    for name, values in new.items():
        field = rows.schema.field(name)
        column = pa.array(list(values), field.type)
        rows = rows.set_column(rows.schema.get_field_index(name), field, column)
    return rows


def _hash_as_read(stored: dict[str, Any]) -> str:
    """Before any rewrite."""
    if stored["original_prompt"] is None:
        return str(stored["task_hash"])
    name = None if stored["task_id"] == stored["task_hash"] else stored["task_id"]
    payload = stored["payload"] and json.loads(stored["payload"])
    prompt, answer, level = (stored[key] for key in ("original_prompt", "answer", "level"))
    return Task(prompt, answer, level, name, payload=payload).content_hash


def _has_unnumbered_tasks(context: RunContext) -> bool:
    """Format 1 stored no row numbers."""
    files = context.folder.parts("tasks")
    files = [own for own in files if pq.ParquetFile(own).read(["row_number"])[0].null_count]
    if not files:
        return False
    unnumbered = scan_table("tasks", files).filter(
        pl.col("row_number").is_null(), pl.col("columns").is_null()
    )
    return bool(len(unnumbered.select("task_hash").head(1).collect(engine="streaming")))


def _drop_replies_without_row(context: RunContext) -> None:
    """Their task index may go to another row."""
    writer, of_reply = context.writer, re.compile(rf"{context.run_id}-(\d+)")
    notes = writer.resumed()
    index_of = {key: int(found[1]) for key in notes if (found := of_reply.match(key))}
    if unknown := {own for own in index_of.values() if f"{NOTE}{own}" not in notes}:
        stored = scan_table("rollouts", context.folder.parts("rollouts")).select("task_index")
        unknown -= set(stored.filter(pl.col("task_index").is_in(unknown)).collect().to_series())
    for key, index in index_of.items():
        if index in unknown:
            writer.change_resumed(key, None)


def _save_hash(context: RunContext, tasks_hash: str | None) -> None:
    """Alone, since the rest of the description waits for the engines to answer."""
    stored = context.folder.description()
    write_json(context.folder.description_file, stored | {"tasks_hash": tasks_hash})
