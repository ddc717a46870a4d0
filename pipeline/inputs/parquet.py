"""Parquet, a batch at a time."""

import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rollmill.pipeline import limits
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.cell_types import MIXED, type_text
from rollmill.pipeline.inputs.records import DataFile, RawRow, UnreadableRow, as_raw_row

_BATCH_ROWS = 256
_BATCH_BYTES = 1 << 26  # Rows with tests run to megabytes.


def read_parquet(file: DataFile) -> Iterator[RawRow | UnreadableRow]:
    try:
        with pq.ParquetFile(file.path, buffer_size=1 << 20, pre_buffer=False) as parquet:
            schema = parquet.schema_arrow
            mixed = [own.name for own in schema if own.metadata == MIXED]
            types = {own.name: type_text(own.type) for own in schema if own.name not in mixed}
            for number, row in enumerate(_rows(parquet, file), 1):
                where = f"{file.name}, row {number}"
                if row is None:
                    yield UnreadableRow(_too_large(), where)
                    continue
                row |= {name: json.loads(row[name] or "null") for name in mixed}
                yield as_raw_row(row, where, types)
    except (pa.ArrowException, ValueError, KeyError, OverflowError) as error:
        raise InputError(f"{file.name} cannot be read as Parquet: {error}") from error


def _rows(parquet: pq.ParquetFile, file: DataFile) -> Iterator[dict[str, Any] | None]:
    """None stands for a row beyond the limit."""
    done = 0
    for index in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(index)
        mean_bytes = group.total_byte_size // group.num_rows if group.num_rows else 0
        if mean_bytes <= limits.ROW_CHARS:
            size = min(_BATCH_ROWS, _BATCH_BYTES // (mean_bytes + 1) + 1)
            for batch in parquet.iter_batches(size, row_groups=[index], use_threads=False):
                yield from _rows_of(batch)
        elif group.num_rows == 1:
            yield None
        else:
            raise InputError(
                f"{file.name}, one or more of rows {done + 1} to {done + group.num_rows}: "
                f"{_too_large()}."
            )
        done += group.num_rows


def _rows_of(batch: pa.RecordBatch) -> Iterator[dict[str, Any] | None]:
    if batch.nbytes <= limits.ROW_CHARS:
        yield from batch.to_pylist(maps_as_pydicts="strict")
    elif len(batch) == 1:
        yield None
    else:
        for place in range(len(batch)):
            yield from _rows_of(batch.slice(place, 1))


def _too_large() -> str:
    return f"it is larger than the limit for a row, {limits.ROW_CHARS:,} bytes"
