"""What curation knows and has decided, in a DuckDB that spills to disk.

A row is known by its `place` among all the parents' rows, and a group by its `seq`.

    rollouts, tasks, ...   views of the parents' files; rows have their place as `_place`
    facts                  the few small columns that decisions need
    removals               place, reason
    standing               the facts of the rows that are not removed
"""

import glob
import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import polars as pl
import pyarrow as pa

from rollmill.pipeline.datasets.curate.parents import Parent
from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.progress import Progress
from rollmill.pipeline.store.views import interruptible, quoted
from rollmill.schemas.tables import SCHEMAS

MEMORY_LIMIT = "600MB"
_MOST_THREADS = 4  # each needs its own share of the memory
_TEXT_BYTES_AT_ONCE = 2 << 20
_ROWS_AT_ONCE = 1 << 16

_INDEX = """
CREATE TABLE groups AS
SELECT *, row_number() OVER (ORDER BY first) - 1 AS seq
FROM (
    SELECT _parent, group_id, min(_place) AS first, max(_place) AS last, count(*) AS size
    FROM rollouts GROUP BY ALL
);
CREATE TABLE facts AS
SELECT _place AS place, seq, _parent AS parent, status = 'ok' AS ok, score, score_kind, kept,
       drop_reason, env, level, md5_number(prompt_hash) AS prompt
FROM rollouts JOIN groups USING (_parent, group_id);
CREATE TABLE removals AS
SELECT _place AS place, NULL::VARCHAR AS reason FROM rollouts WHERE removed;
CREATE VIEW standing AS FROM facts ANTI JOIN removals USING (place);
"""
_SCATTERED = """
SELECT _parent, group_id FROM groups WHERE last - first >= size OR group_id IS NULL
ORDER BY first LIMIT 1
"""


class Ledger:
    def __init__(
        self, database: duckdb.DuckDBPyConnection, parents: Sequence[Parent], scratch: Path
    ) -> None:
        self.database, self.parents, self.scratch = database, parents, scratch
        self.rows = sum(parent.rows() for parent in parents)
        for table in SCHEMAS:
            self._add_view(table)

    def index(self) -> None:
        self.database.execute(_INDEX)
        for number, group in self.database.execute(_SCATTERED).fetchall():
            raise InputError(
                f"In {self.parents[number].source.path}, the rows of the group {group} do not lie "
                "together. Sort the rows by group_id first."
            )
        self.database.execute("DROP TABLE groups")

    def remove(self, reason: str, places: str, parameters: dict[str, Any] | None = None) -> None:
        """`places` is a query with one column. A row keeps the first reason that it gets."""
        self.database.execute(
            f"""
            INSERT INTO removals SELECT DISTINCT place, $reason
            FROM ({places}) AS found(place) ANTI JOIN removals USING (place)
            """,
            {"reason": reason, **(parameters or {})},
        )

    def remove_found(self, reason: str, places: Iterator[pl.Series]) -> None:
        self.database.execute("CREATE TABLE found (place BIGINT)")
        for some in places:
            self.append("found", some.to_frame())
        self.remove(reason, "FROM found")
        self.database.execute("DROP TABLE found")

    def append(self, table: str, rows: pl.DataFrame) -> None:
        if len(rows):
            self.database.from_arrow(rows.to_arrow()).insert_into(table)

    def count(self, query: str) -> int:
        [(count,)] = self.database.execute(query).fetchall()
        return int(count)

    def stream(self, query: str) -> Iterator[pl.DataFrame]:
        """On a connection of its own, so that the caller may write meanwhile."""
        with self.database.cursor() as cursor:
            for batch in cursor.sql(query).to_arrow_reader(_ROWS_AT_ONCE):
                yield pl.DataFrame(batch)

    def texts(self, title: str, *columns: str) -> Iterator[pl.DataFrame]:
        """Every row's `place`, `completion` and these columns, a few megabytes at a time."""
        place, wanted = 0, ["completion", *columns]
        with Progress(title, self.rows, "rollouts") as progress:
            for batch in (b for own in self.parents for b in own.batches("rollouts", wanted)):
                step = max(1, len(batch) * _TEXT_BYTES_AT_ONCE // max(1, batch.nbytes))
                for rows in pl.DataFrame(batch).iter_slices(step):
                    yield rows.with_columns(place=pl.int_range(place, place + len(rows)))
                    place += len(rows)
                progress.update(place)

    def _add_view(self, table: str) -> None:
        files = [(n, part) for n, own in enumerate(self.parents) for part in own.parts[table]]
        if files:
            starts = list(itertools.accumulate((part.rows for _, part in files), initial=0))
            listed = ", ".join(quoted(glob.escape(str(part.path))) for _, part in files)
            file = "file_index::BIGINT + 1"
            select = f"""
                SELECT *, {starts}[{file}] + file_row_number AS _place,
                       {[number for number, _ in files]}[{file}] AS _parent
                FROM read_parquet([{listed}], hive_partitioning = false)
            """
        else:
            self.database.from_arrow(SCHEMAS[table].empty_table()).to_table(f"no_{table}")
            select = f"SELECT *, 0 AS _place, 0 AS _parent FROM no_{table}"
        self.database.execute(f"CREATE VIEW {table} AS {select}")


class InStep:
    """Hands out an ordered query's rows in pieces as long as the batches that they belong to."""

    def __init__(self, frames: Iterator[pl.DataFrame]) -> None:
        self._frames, self._waiting = frames, pl.DataFrame()

    def take(self, batch: pa.RecordBatch) -> pl.DataFrame:
        while len(self._waiting) < len(batch):
            more = next(self._frames)
            self._waiting = pl.concat([self._waiting, more]) if len(self._waiting) else more
        taken, self._waiting = self._waiting[: len(batch)], self._waiting[len(batch) :]
        return taken.rechunk()


@contextmanager
def open_ledger(parents: Sequence[Parent], scratch: Path) -> Iterator[Ledger]:
    config: dict[str, Any] = {
        "memory_limit": MEMORY_LIMIT,
        "temp_directory": str(scratch / "spill"),
        "threads": min(os.cpu_count() or 1, _MOST_THREADS),
        "preserve_insertion_order": False,
        # A condition may come from someone else's recipe, and must not reach the network.
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
    }
    with duckdb.connect(config=config) as database:
        try:
            with interruptible(database):
                database.execute("SET enable_progress_bar = false")
                database.execute("SET enable_external_file_cache = false")
                yield Ledger(database, parents, scratch)
        except duckdb.Error as error:
            raise RollmillError(f"Curation failed: {error}") from error
