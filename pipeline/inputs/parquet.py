"""Parquet, a batch at a time."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.records import DataFile, Record
from rollmill.pipeline.inputs.values import json_fields

_BATCH_ROWS = 256  # Rows with tests run to megabytes.


def read_parquet(file: DataFile) -> Iterator[Record]:
    try:
        with pq.ParquetFile(file.path, buffer_size=1 << 20, pre_buffer=False) as parquet:
            batches = parquet.iter_batches(_BATCH_ROWS, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
            for number, row in enumerate(rows, 1):
                yield Record(json_fields(row), f"{file.name}, row {number}")
    except (pa.ArrowException, ValueError, KeyError, OverflowError) as error:
        raise InputError(f"{file.name} cannot be read as Parquet: {error}") from error
