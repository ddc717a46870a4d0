"""A table of several runs as a fixed list of parts, each read in batches and as often as needed."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.journal import read_frames, segment_numbers, segment_path
from rollmill.pipeline.store.sources import RunSource, open_location, table_files

ROW = "row"
"""A column added to every batch: the row's number in its part."""
_BATCH_BYTES = 8 << 20
_FEWEST_ROWS, _MOST_ROWS = 16, 16384


@dataclass(frozen=True)
class Part:
    """A sealed file, or the journalled rows that will become it. A group never spans parts."""

    location: str
    journalled: Sequence[pa.RecordBatch] = ()

    def size(self) -> int:
        if self.journalled:
            return sum(map(len, self.journalled))
        with open_location(self.location) as stream:
            return int(pq.ParquetFile(stream).metadata.num_rows)

    def frames(self, columns: Iterable[str]) -> Iterator[pl.DataFrame]:
        start = 0
        for batch in self._batches(sorted(set(columns))):
            yield pl.DataFrame(batch).with_row_index(ROW, start)
            start += len(batch)

    def picked(self, columns: Iterable[str], wanted: pl.DataFrame) -> Iterator[pl.DataFrame]:
        """The rows whose numbers are in `wanted`, each with the other columns that it has there."""
        if wanted.is_empty():
            return
        for rows in self.frames(columns):
            yield rows.join(wanted, on=ROW, maintain_order="left")

    def _batches(self, columns: list[str]) -> Iterator[pa.RecordBatch]:
        if self.journalled:
            table = pa.Table.from_batches(self.journalled).select(columns).combine_chunks()
            yield from table.to_batches(_rows_at_once(table.num_rows, table.nbytes))
            return
        with open_location(self.location) as stream:
            file = pq.ParquetFile(stream)
            if missing := [name for name in columns if name not in file.schema_arrow.names]:
                raise InputError(
                    f"{self.location} does not hold rollmill's rollouts: it has no column "
                    f"{missing[0]}. `rollmill score` makes them from prompts and completions."
                )
            # A row group at a time, as a reader of the whole file keeps all that it has read.
            for number in range(file.num_row_groups):
                group = file.metadata.row_group(number)
                size = _rows_at_once(group.num_rows, group.total_byte_size)
                yield from file.iter_batches(size, row_groups=[number], columns=columns)


def parts_of(sources: Sequence[RunSource], table: str) -> list[Part]:
    parts = []
    for source in sources:
        # The journal is read first: a segment that vanishes meanwhile is in the files listed after.
        unsealed = _journalled(source, table) if isinstance(source, RunFolder) else {}
        sealed = table_files(source, table)
        for location in sorted({*sealed, *unsealed}):
            parts.append(Part(location, () if location in sealed else unsealed[location]))
    return parts


def _journalled(folder: RunFolder, table: str) -> dict[str, list[pa.RecordBatch]]:
    found: dict[str, list[pa.RecordBatch]] = {}
    for number in segment_numbers(folder.journal):
        with contextlib.suppress(FileNotFoundError):
            for frame in read_frames(segment_path(folder.journal, number)):
                for destination, batch in frame.batches.items():
                    if destination.table == table:
                        found.setdefault(str(folder.part(*destination, number)), []).append(batch)
    return found


def _rows_at_once(rows: int, size: int) -> int:
    return max(_FEWEST_ROWS, min(_MOST_ROWS, rows * _BATCH_BYTES // max(size, 1)))
