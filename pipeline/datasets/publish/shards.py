"""Writes a stream of rows as Parquet files of about one size."""

from pathlib import Path
from typing import Self

import pyarrow as pa
import pyarrow.parquet as pq

_ROW_GROUP_BYTES = 16 << 20


class Shards:
    """The same rows give the same bytes, so a repeated upload finds them on the Hub."""

    def __init__(self, folder: Path, schema: pa.Schema, shard_bytes: int) -> None:
        self._folder, self._schema, self._shard_bytes = folder, schema, shard_bytes
        self._writer: pq.ParquetWriter | None = None
        self._waiting: list[pa.RecordBatch] = []
        self._waiting_bytes = self._finished = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self._finish_file()

    def add(self, batch: pa.RecordBatch) -> None:
        if batch.num_rows:
            self._waiting.append(batch)
            self._waiting_bytes += batch.nbytes
        if self._waiting_bytes >= min(_ROW_GROUP_BYTES, self._shard_bytes):
            self._write_row_group()

    def end_file_if_full(self) -> None:
        if self._writer is not None and self._path.stat().st_size >= self._shard_bytes:
            self._finish_file()

    @property
    def _path(self) -> Path:
        return self._folder / f"part-{self._finished + 1:06d}.parquet"

    def _write_row_group(self) -> None:
        if not self._waiting:
            return
        if self._writer is None:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._writer = pq.ParquetWriter(self._path, self._schema, compression="zstd")
        self._writer.write_table(pa.Table.from_batches(self._waiting).combine_chunks())
        self._waiting, self._waiting_bytes = [], 0

    def _finish_file(self) -> None:
        self._write_row_group()
        if self._writer is not None:
            self._writer.close()
            self._writer, self._finished = None, self._finished + 1
