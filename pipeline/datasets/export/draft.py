"""An export's file in the making, under a hidden name that `cleanup` removes."""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from rollmill.pipeline.datasets.export import shapes
from rollmill.pipeline.errors import InputError

_ROW_GROUP_BYTES = 16 << 20


class Draft:
    def __init__(self, final: Path, format: str, cleanup: ExitStack) -> None:
        self.path = final.with_name(f".{final.name}.{os.getpid()}.draft")
        self.rows, self._format = 0, format
        try:
            final.parent.mkdir(parents=True, exist_ok=True)
            self._stream = cleanup.enter_context(self.path.open("wb"))
        except OSError as error:
            raise InputError(f"Cannot write to --out {final}: {error.strerror}.") from error
        cleanup.callback(self.path.unlink, missing_ok=True)
        self._waiting: list[pa.Table] = []
        self._parquet = None
        if final.suffix.lower() == ".parquet":
            # Dictionaries make tokens no smaller, and much slower to write.
            encoding = {"compression": "zstd", "use_dictionary": format != "atropos"}
            writer = pq.ParquetWriter(self._stream, shapes.SCHEMAS[format], **encoding)
            self._parquet = cleanup.enter_context(writer)
        # Encoding is half of the work, and goes on while the next rows are read.
        self._encoder = cleanup.enter_context(ThreadPoolExecutor(1, "export"))
        self._last_write: Future[None] | None = None

    def add(self, rows: pl.DataFrame) -> None:
        self.rows += len(rows)
        if self._parquet is None:
            rows.select(shapes.SCHEMAS[self._format].names).write_ndjson(self._stream)
        elif len(rows):
            self._waiting.append(shapes.as_arrow(rows, self._format))
            if sum(table.nbytes for table in self._waiting) >= _ROW_GROUP_BYTES:
                self._write_row_group()

    def finish(self) -> None:
        self._write_row_group()
        self._wait()
        if self._parquet is not None:
            self._parquet.close()
        self._stream.close()

    def _write_row_group(self) -> None:
        if self._parquet is not None and self._waiting:
            self._wait()
            table, self._waiting = pa.concat_tables(self._waiting), []
            self._last_write = self._encoder.submit(self._parquet.write_table, table)

    def _wait(self) -> None:
        if self._last_write is not None:
            self._last_write.result()
