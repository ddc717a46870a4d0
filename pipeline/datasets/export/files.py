"""An export's file in the making, in the format that its name says."""

import csv
import io
import os
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from rollmill.pipeline.datasets.export import formats
from rollmill.pipeline.datasets.table.column_types import as_json, as_text
from rollmill.pipeline.datasets.table.table import TableRow, as_batch
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.csv_formulas import escaped
from rollmill.schemas.tables import ROW_GROUP_BYTES


class OutputFile:
    """It has a hidden name, which `cleanup` removes."""

    def __init__(
        self, final: Path, schema: pa.Schema, cleanup: ExitStack, *, verbatim: bool = False
    ) -> None:
        self.path = final.with_name(f".{final.name}.{os.getpid()}.draft")
        self.rows, self._schema, self._suffix = 0, schema, final.suffix.lower()
        self.escaped, self._verbatim = 0, verbatim
        try:
            final.parent.mkdir(parents=True, exist_ok=True)
            self._stream = cleanup.enter_context(self.path.open("wb"))
        except OSError as error:
            raise InputError(f"Cannot write to --out {final}: {error.strerror}.") from error
        cleanup.callback(self.path.unlink, missing_ok=True)
        self._waiting: list[pa.Table] = []
        self._parquet = self._workbook = None
        if self._suffix == ".parquet":
            # Dictionaries make tokens no smaller, and much slower to write.
            encoding = {"compression": "zstd", "use_dictionary": "tokens" not in schema.names}
            writer = pq.ParquetWriter(self._stream, schema, **encoding)
            self._parquet = cleanup.enter_context(writer)
        elif self._suffix == ".xlsx":
            from rollmill.pipeline.datasets.export.workbook import Workbook

            self._workbook = Workbook(self._stream, schema.names, cleanup)
        elif self._suffix == ".csv":
            self._write_csv([schema.names])
        # Encoding is half of the work, and goes on while the next rows are read.
        self._encoder = cleanup.enter_context(ThreadPoolExecutor(1, "export"))
        self._last_write: Future[None] | None = None

    def add(self, rows: pl.DataFrame | list[TableRow]) -> None:
        self.rows += len(rows)
        if not isinstance(rows, list):
            if self._parquet is None:
                formats.write_lines(rows, self._schema, self._stream)
            elif len(rows):
                self._add_to_row_group(formats.as_arrow(rows, self._schema))
        elif self._parquet is not None:
            self._add_to_row_group(pa.table(as_batch(rows, self._schema)))
        elif self._workbook is not None:
            self._workbook.add(rows)
        elif self._suffix == ".csv":
            names = self._schema.names
            self._write_csv([[row.values.get(name) for name in names] for row in rows])
        else:
            self._stream.writelines(f"{as_json(row.values)}\n".encode() for row in rows)

    def finish(self) -> None:
        self._write_row_group()
        self._wait()
        if self._parquet is not None:
            self._parquet.close()
        if self._workbook is not None:
            self._workbook.finish()
        self._stream.close()

    def _write_csv(self, rows: list[list[Any]]) -> None:
        text = io.StringIO()
        csv.writer(text).writerows(map(self._csv_cell, row) for row in rows)
        self._stream.write(text.getvalue().encode())

    def _csv_cell(self, value: Any) -> str | None:
        if not isinstance(value, str):
            return None if value is None else as_text(value)
        text = value if self._verbatim else escaped(value)
        self.escaped += text is not value
        return text

    def _add_to_row_group(self, rows: pa.Table) -> None:
        self._waiting.append(rows)
        if sum(table.nbytes for table in self._waiting) >= ROW_GROUP_BYTES:
            self._write_row_group()

    def _write_row_group(self) -> None:
        if self._parquet is not None and self._waiting:
            self._wait()
            table, self._waiting = pa.concat_tables(self._waiting), []
            self._last_write = self._encoder.submit(self._parquet.write_table, table)

    def _wait(self) -> None:
        if self._last_write is not None:
            self._last_write.result()
