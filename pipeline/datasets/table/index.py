"""Joins rollouts to their tasks, and puts both in the file's order.

DuckDB gets only keys and numbers. The cells wait in temporary files and are fetched by position,
so that memory does not depend on the rows' size, and little on their number.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import duckdb
import polars as pl

from rollmill.pipeline.datasets.parts import ROW, TablePart, with_pass_score
from rollmill.pipeline.datasets.table.cells import (
    TASK_COLUMNS,
    FieldColumns,
    TaskCells,
    UserColumns,
)
from rollmill.pipeline.envs.disk_list import DiskList
from rollmill.pipeline.store.sampled import HAS_PASS_RATE, POLICY, SAMPLES, TURN
from rollmill.pipeline.training import selection

_PASSED = pl.all_horizontal(
    selection.CONDITIONS["sft"][reason] for reason in ("error", "cut_off", "not_passed")
).fill_null(False)
_ROLLOUT_KEYS = {
    *("task_hash", "task_index", "sample_index", "row_number", "round", "version_start"),
    *("status", "finish_reason", "removed", "source", "variant", "score", "score_kind"),
    *("policy_id", "model", "pass_rate", "completion_tokens", "group_id"),
    *_PASSED.meta.root_names(),
}
_ROWS_AT_ONCE = 2048
_LEAST_MIB, _ROLLOUTS_A_MIB = 64, 1 << 15  # DuckDB spills the rest

_TABLES = """
SET threads = 1; SET preserve_insertion_order = false;
CREATE TABLE task_keys (cells INT, run INT, task UHUGEINT, row_number BIGINT, is_gone BOOL);
CREATE TABLE rollout_keys (
    cells INT, run INT, task UHUGEINT, row_number BIGINT, task_index BIGINT, sample_index INT,
    policy UBIGINT, version INT, ok BOOL, is_whole BOOL, removed BOOL, is_scored BOOL, passed BOOL,
    score DOUBLE, samples DOUBLE, turn UBIGINT
)
"""
_ADD_TASKS = """
INSERT INTO task_keys SELECT cells, $run, md5_number(task_hash), row_number, is_gone FROM batch
"""
_ADD_ROLLOUTS = f"""
INSERT INTO rollout_keys
SELECT cells, $run, md5_number(task_hash), row_number, task_index, sample_index,
       hash({POLICY}), coalesce(version_start, 0), status = 'ok',
       finish_reason IS DISTINCT FROM 'length', removed, score IS NOT NULL, passed, score,
       if({HAS_PASS_RATE} AND score IS NOT NULL AND variant <> 'primed', {SAMPLES}, NULL),
       {TURN}
FROM batch
"""
_LOST = """
SELECT min(cells) - (SELECT min(cells) FROM rollout_keys WHERE run = $run)
FROM rollout_keys ANTI JOIN task_keys USING (run, task) WHERE run = $run GROUP BY task
"""
_ROWS_PRESENT = """
SELECT coalesce(max(row_number), 0), count(DISTINCT row_number) FROM rollout_keys WHERE run = $run
"""
# One statement a step, as each may need all the memory.
_STEPS = (
    """
    CREATE TABLE latest_tasks AS
    FROM task_keys SEMI JOIN (SELECT max(cells) AS cells FROM task_keys GROUP BY run, task)
    USING (cells)
    """,
    # A failed try gives way to a later one, and to any whole answer in its place. One that was cut
    # off and scored is a sample, unless that very turn of its task was tried again.
    """
    CREATE TABLE made_again AS
    WITH failed AS (FROM rollout_keys WHERE NOT (ok AND is_whole))
    SELECT DISTINCT failed.cells
    FROM rollout_keys AS other JOIN failed USING (run, task, sample_index)
    WHERE if(
        failed.ok AND failed.is_scored,
        other.turn = failed.turn AND other.cells > failed.cells,
        (other.ok AND other.is_whole) OR other.cells > failed.cells
    )
    """,
    """
    CREATE TABLE rates AS
    SELECT task, policy, max((run::HUGEINT << 64) + (version::HUGEINT << 32) + cells) AS recency,
           max(cells) AS cells, round(sum(samples))::BIGINT AS samples,
           round(sum(score) / sum(samples), 12) AS pass_rate,
           sum(passed::INT) / sum(samples) AS share_passed
    FROM rollout_keys ANTI JOIN made_again USING (cells) WHERE samples IS NOT NULL
    GROUP BY task, policy
    """,
    """
    CREATE TABLE latest_rates AS
    FROM rates SEMI JOIN (SELECT max(recency) AS recency FROM rates GROUP BY task) USING (recency)
    """,
    """
    CREATE TABLE placed AS
    SELECT own.cells, tasks.cells AS task_cells, run, task, sample_index, passed, removed,
           coalesce(own.row_number, tasks.row_number, task_index) AS place,
           coalesce(is_gone, false) AS is_gone
    FROM rollout_keys AS own LEFT JOIN latest_tasks AS tasks USING (run, task)
    """,
    """
    CREATE TABLE entries AS
    SELECT placed.*, latest_rates.cells AS rated_cells, samples, pass_rate, share_passed,
           placed.cells IN (FROM made_again) AS is_made_again
    FROM placed LEFT JOIN latest_rates USING (task)
    """,
)
_FIRST_OF_TASKS = """
CREATE TABLE IF NOT EXISTS firsts AS
SELECT task, min((run::HUGEINT << 64) + place) AS first FROM entries GROUP BY task
"""
_FACTS = """
SELECT coalesce(bool_or(is_scored), false),
       coalesce(bool_or(NOT (ok AND is_whole)) FILTER (NOT removed), false),
       (SELECT count(DISTINCT policy) FROM rates)
FROM rollout_keys ANTI JOIN made_again USING (cells)
"""


class Entry(NamedTuple):
    """A rollout, and what its task's rollouts have in common."""

    cells: int
    """Its position in `RowIndex.rollouts`, which is that among all the runs' stored rollouts."""
    task_cells: int | None
    task: int
    place: int
    """Its row's number, or the index of a generated task."""
    passed: bool
    removed: bool
    is_gone: bool
    """Its row has left the file."""
    is_made_again: bool
    rated_cells: int | None
    """A rollout of the policy whose pass rate this is."""
    samples: int | None
    pass_rate: float | None
    share_passed: float | None


class RolloutCells(NamedTuple):
    values: dict[str, Any]
    fields: list[dict[str, Any]]
    size: int


class RowIndex:
    def __init__(
        self, database: duckdb.DuckDBPyConnection, columns: UserColumns, fields: FieldColumns
    ) -> None:
        self._database, self._columns, self._fields = database, columns, fields
        self.tasks, self.rollouts = DiskList[TaskCells](), DiskList[RolloutCells]()
        self.is_scored = self.has_failures = False
        self.policies = 0
        database.execute(_TABLES)

    def limit_memory(self, rollouts: int) -> None:
        limit = max(_LEAST_MIB, rollouts // _ROLLOUTS_A_MIB)
        self._database.execute(f"SET memory_limit = '{limit}MiB'")

    def add_tasks(self, run: int, parts: Sequence[TablePart], *, held_out: bool) -> None:
        """Held-out tasks and the others may be of files with different columns."""
        is_gone = pl.col("row_number").is_null() & pl.col("columns").is_not_null()
        for part in parts:
            for rows in part.frames((*TASK_COLUMNS, "row_number", "split")):
                wanted = rows.filter(pl.col("split").eq_missing("eval") == held_out)
                self._add_tasks(run, wanted.with_columns(is_gone=is_gone))

    def add_rollouts(
        self,
        run: int,
        parts: Sequence[TablePart],
        columns: Sequence[str],
        pass_score: float | None,
        on_read: Callable[[int], None] = lambda read: None,
    ) -> None:
        for part in parts:
            for stored in part.frames({*_ROLLOUT_KEYS, *columns}):
                rows = with_pass_score(stored, pass_score)
                start = len(self.rollouts)
                chosen = rows.select(columns)
                mean_size = int(chosen.estimated_size()) // max(1, len(chosen))
                for values in chosen.iter_rows(named=True):
                    size = max(mean_size, len(values.get("completion") or ""))
                    fields = self._fields.read(values.get("fields"))
                    self.rollouts.append(RolloutCells(values, fields, size))
                self._insert(_ADD_ROLLOUTS, run, rows.select(*_ROLLOUT_KEYS, passed=_PASSED), start)
                on_read(len(self.rollouts))

    def lost_tasks(self, run: int) -> pl.DataFrame:
        """The position in the run of one rollout of each task that has not been added."""
        lost: pl.DataFrame = self._database.sql(_LOST, params={"run": run}).pl()
        return lost

    def rows_missing(self, run: int, in_file: int) -> int:
        [(last, present)] = self._database.execute(_ROWS_PRESENT, {"run": run}).fetchall()
        return int(max(in_file, last) - present) if present else 0

    def add_lost_tasks(self, run: int, parts: Sequence[TablePart]) -> int:
        """Those that no `tasks` table has, from what their rollouts repeat of them."""
        lost = self.lost_tasks(run)
        absent = {"columns": None, "payload": None, "original_prompt": None, "is_gone": False}
        names, start = [*(name for name in TASK_COLUMNS if name not in absent), "row_number"], 0
        for part in parts if len(lost) else ():
            wanted = (lost.to_series() - start).cast(pl.UInt32, strict=False).drop_nulls()
            for rows in part.take(names, wanted.to_frame(ROW)):
                self._add_tasks(run, rows.with_columns(**absent))
            start += part.num_rows()
        return len(lost)

    def join(self) -> None:
        for step in _STEPS:
            self._database.execute(step)
        [facts] = self._database.execute(_FACTS).fetchall()
        self.is_scored, self.has_failures, self.policies = facts

    def entries(self, *, by_task: bool) -> Iterator[Entry]:
        """In the order of the runs and their files. `by_task` joins a task's from all runs."""
        rows, order = "entries", "run, place, task, cells"
        if by_task:
            self._database.execute(_FIRST_OF_TASKS)
            rows, order = "entries JOIN firsts USING (task)", "first, task, cells"
        # Python gets 128 bits slowly, and 64 tell a task from the next.
        names = ", ".join("hash(task)" if own == "task" else own for own in Entry._fields)
        self._database.execute(f"SELECT {names} FROM {rows} ORDER BY {order}")
        while batch := self._database.fetchmany(_ROWS_AT_ONCE):
            yield from map(Entry._make, batch)

    def _add_tasks(self, run: int, rows: pl.DataFrame) -> None:
        start = len(self.tasks)
        for task in rows.iter_rows(named=True):
            place = (run, task["row_number"] or len(self.tasks))
            cells = TaskCells({}, {}) if task["is_gone"] else self._columns.read(task, place)
            self.tasks.append(cells)
        self._insert(_ADD_TASKS, run, rows.select("task_hash", "row_number", "is_gone"), start)

    def _insert(self, statement: str, run: int, keys: pl.DataFrame, start: int) -> None:
        self._database.register("batch", keys.with_row_index("cells", start).to_arrow())
        self._database.execute(statement, {"run": run})
