"""`rollmill export`: writes Parquet or JSON Lines. The files appear whole, or not at all."""

import logging
import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from rollmill.pipeline.datasets.export import formats
from rollmill.pipeline.datasets.export.episodes import ExportedRuns
from rollmill.pipeline.datasets.export.options import ExportOptions
from rollmill.pipeline.datasets.export.rows import (
    RowCounts,
    describe_left_out,
    explain_empty,
    is_validation,
)
from rollmill.pipeline.durable import publish
from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.progress import Progress
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.sources import RunSource, warn_of_parents
from rollmill.schemas.tables import SCHEMAS

log = logging.getLogger(__name__)

_ROW_GROUP_BYTES = 16 << 20

_SUFFIXES = (".parquet", ".jsonl")


@dataclass(frozen=True)
class ExportResult:
    files: dict[str, Path]
    """By split: `train`, and perhaps `validation`."""
    rows: dict[str, int]
    counts: RowCounts
    schema: pa.Schema
    has_turns: bool

    @property
    def left_out(self) -> list[tuple[str, int]]:
        """Each reason in words, with its rollouts. The commonest is first."""
        return describe_left_out(self.counts)


def export(
    sources: Sequence[RunSource], out: Path, options: ExportOptions, *, overwrite: bool = False
) -> ExportResult:
    files = {"train": out}
    validation_file = out.with_name(f"{out.stem}.validation{out.suffix}") if out.name else out
    if options.validation:
        files["validation"] = validation_file
    for file in files.values():
        _check_destination(file, overwrite)
    if not options.validation and validation_file.exists():
        raise InputError(
            f"{validation_file} is of an earlier export, and would share prompts with this one. "
            "Remove it, give --validation, or choose another --out."
        )

    warn_of_parents(sources)
    runs = ExportedRuns.of(sources)
    if reason := formats.refusal(runs, options.format):
        raise InputError(
            f"Nothing was written: {reason}. `rollmill train --algo dpo` masks them, and so does "
            "--format atropos. --format sft takes whole conversations."
        )
    schema, total = formats.schema_of(runs, options.format), sum(p.num_rows() for p in runs.parts)
    try:
        with ExitStack() as cleanup:
            outputs = {name: _OutputFile(file, schema, cleanup) for name, file in files.items()}
            with Progress("Exporting", total, "rollouts") as progress:
                counts = RowCounts(on_read=progress.update)
                for rows in formats.frames(runs, options, counts):
                    in_validation = is_validation(rows["prompt_hash"], options.validation)
                    outputs["train"].add(rows.filter(~in_validation))
                    if options.validation:
                        outputs["validation"].add(rows.filter(in_validation))
            written = {name: output.rows for name, output in outputs.items()}
            _check_not_empty(written, counts, options)
            for output in outputs.values():
                output.finish()
            for name in reversed(files):
                publish(outputs[name].path, files[name])
    except OSError as error:
        raise RollmillError(f"Cannot write {out}: {error.strerror or error}.") from error
    if caveat := formats.caveat(runs, options.format):
        log.warning("%s", caveat)
    return ExportResult(files, written, counts, schema, runs.has_turns)


def _check_destination(file: Path, overwrite: bool) -> None:
    if file.suffix.lower() not in _SUFFIXES:
        raise InputError(f"--out {file} must end in {' or '.join(_SUFFIXES)}.")
    if file.is_dir():
        raise InputError(f"--out {file} is a folder, and an export is a file.")
    for folder in file.resolve().parents:
        if folder.name in SCHEMAS and RunFolder(folder.parent).is_run():
            raise InputError(f"--out {file} is inside a run's own table. Choose another place.")
    if file.exists() and not overwrite:
        raise InputError(f"{file} exists. Choose another --out, or give --overwrite.")


def _check_not_empty(written: dict[str, int], counts: RowCounts, options: ExportOptions) -> None:
    if not (total := sum(written.values())):
        raise InputError(explain_empty(counts, options))
    for name, change in (("train", "Lower"), ("validation", "Raise")):
        if written.get(name) == 0:
            raise InputError(
                f"Nothing was written, as the {name} file would be empty: with --validation "
                f"{options.validation}, the prompts of all {total:,} rows fall on the other side. "
                f"{change} it, leave it out, or sample more tasks."
            )


class _OutputFile:
    """A file in the making, under a hidden name that `cleanup` removes."""

    def __init__(self, final: Path, schema: pa.Schema, cleanup: ExitStack) -> None:
        self.path = final.with_name(f".{final.name}.{os.getpid()}.draft")
        self.rows, self._schema = 0, schema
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
            encoding = {"compression": "zstd", "use_dictionary": "tokens" not in schema.names}
            writer = pq.ParquetWriter(self._stream, schema, **encoding)
            self._parquet = cleanup.enter_context(writer)
        # Encoding is half of the work, and goes on while the next rows are read.
        self._encoder = cleanup.enter_context(ThreadPoolExecutor(1, "export"))
        self._last_write: Future[None] | None = None

    def add(self, rows: pl.DataFrame) -> None:
        self.rows += len(rows)
        if self._parquet is None:
            formats.write_lines(rows, self._schema, self._stream)
        elif len(rows):
            self._waiting.append(formats.as_arrow(rows, self._schema))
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
