"""A run's tables at one moment, as lists of parts that can be read in batches, more than once."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.formats import read_batches
from rollmill.pipeline.store.journal import unsealed_rows
from rollmill.pipeline.store.sources import RunSource, open_location, require_columns, table_files
from rollmill.schemas.tables import SCHEMAS

ROW = "row"
"""A column that `TablePart.frames` adds: the row's number in its part."""
_BATCH_BYTES, _MAX_BATCH_ROWS = 8 << 20, 16384


@dataclass(frozen=True)
class TablePart:
    """A Parquet file, or the journalled rows that will become it. A group never spans parts."""

    table: str
    location: str
    journalled: Sequence[pa.RecordBatch] = ()

    def num_rows(self) -> int:
        if self.journalled:
            return sum(map(len, self.journalled))
        with open_location(self.location) as stream:
            return int(pq.ParquetFile(stream).metadata.num_rows)

    def batches(
        self, columns: list[str], max_bytes: int, max_rows: int
    ) -> Iterator[pa.RecordBatch]:
        def batch_size(rows: int, size: int) -> int:
            return max(1, min(max_rows, rows * max_bytes // max(size, 1)))

        if self.journalled:
            table = pa.Table.from_batches(self.journalled).select(columns).combine_chunks()
            yield from table.to_batches(batch_size(table.num_rows, table.nbytes))
            return
        with open_location(self.location) as stream:
            file = pq.ParquetFile(stream)
            require_columns(file, self.table, columns, self.location)
            # A row group at a time, as a reader of the whole file keeps all that it has read.
            for number in range(file.num_row_groups):
                group = file.metadata.row_group(number)
                size = batch_size(group.num_rows, group.total_byte_size)
                yield from read_batches(file, self.table, size, columns, row_groups=[number])

    def frames(self, columns: Iterable[str]) -> Iterator[pl.DataFrame]:
        """These columns, and `ROW`."""
        start = 0
        for batch in self.batches(sorted(set(columns)), _BATCH_BYTES, _MAX_BATCH_ROWS):
            yield pl.DataFrame(batch).with_row_index(ROW, start)
            start += len(batch)

    def take(self, columns: Iterable[str], wanted: pl.DataFrame) -> Iterator[pl.DataFrame]:
        """The rows whose `ROW` is in `wanted`, each with the other columns that it has there."""
        if wanted.is_empty():
            return
        for rows in self.frames(columns):
            yield rows.join(wanted, on=ROW, maintain_order="left")


def snapshot(source: RunSource, tables: Sequence[str] = (*SCHEMAS,)) -> dict[str, list[TablePart]]:
    """Each table's parts, in order. The run may be growing meanwhile."""
    # The journal is read first: a segment that vanishes meanwhile is in the files listed after.
    journalled = unsealed_rows(source, tables) if isinstance(source, RunFolder) else {}
    parts = {}
    for table in reversed(tables):  # tasks are sealed first, so no rollout lacks its task
        found = {name: rows.to_batches() for name, rows in journalled.get(table, {}).items()}
        found |= {name: [] for name in table_files(source, table)}
        parts[table] = [TablePart(table, name, found[name]) for name in sorted(found)]
    return parts


def parts_of(sources: Sequence[RunSource], table: str) -> list[TablePart]:
    return [part for source in sources for part in snapshot(source, [table])[table]]


def with_pass_score(rows: pl.DataFrame, least: float | None) -> pl.DataFrame:
    """With `correct` as another threshold would have set it."""
    if least is None or not {"correct", "score"} <= set(rows.columns):
        return rows
    return rows.with_columns(correct=pl.col("score").round(9) >= least)
