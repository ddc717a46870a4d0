"""Writes an export as Parquet or JSON Lines. Its files appear whole, or not at all."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.export import shapes
from rollmill.pipeline.export.choosing import Tally
from rollmill.pipeline.export.options import Options
from rollmill.pipeline.export.parts import parts_of
from rollmill.pipeline.export.reasons import why_empty
from rollmill.pipeline.export.split import is_held_out
from rollmill.pipeline.progress import Progress
from rollmill.pipeline.store.durable import publish
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.sources import RunSource
from rollmill.schemas.tables import SCHEMAS

_SUFFIXES = (".parquet", ".jsonl")
_ROW_GROUP_BYTES = 16 << 20


@dataclass(frozen=True)
class Exported:
    files: dict[str, Path]
    """By split: `train`, and perhaps `validation`."""
    rows: dict[str, int]
    tally: Tally


class _Draft:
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
        self._waiting_bytes = 0
        self._parquet = None
        if final.suffix.lower() == ".parquet":
            writer = pq.ParquetWriter(self._stream, shapes.SCHEMAS[format], compression="zstd")
            self._parquet = cleanup.enter_context(writer)

    def add(self, rows: pl.DataFrame) -> None:
        self.rows += len(rows)
        if self._parquet is None:
            rows.select(shapes.SCHEMAS[self._format].names).write_ndjson(self._stream)
        elif len(rows):
            self._waiting.append(table := shapes.as_arrow(rows, self._format))
            self._waiting_bytes += table.nbytes
            if self._waiting_bytes >= _ROW_GROUP_BYTES:
                self._write_row_group()

    def finish(self) -> None:
        if self._parquet is not None:
            self._write_row_group()
            self._parquet.close()
        self._stream.close()

    def _write_row_group(self) -> None:
        if self._parquet is not None and self._waiting:
            self._parquet.write_table(pa.concat_tables(self._waiting))
        self._waiting, self._waiting_bytes = [], 0


def write(
    sources: Sequence[RunSource], out: Path, options: Options, *, overwrite: bool = False
) -> Exported:
    files = {"train": out}
    beside = out.with_name(f"{out.stem}.validation{out.suffix}") if out.name else out
    if options.validation:
        files["validation"] = beside
    for file in files.values():
        _refuse_unfit(file, overwrite)
    if not options.validation and beside.exists():
        raise InputError(
            f"{beside} is of an earlier export, and would share prompts with this one. "
            "Remove it, give --validation, or choose another --out."
        )

    total = sum(part.size() for part in parts_of(sources, "rollouts"))
    try:
        with ExitStack() as cleanup:
            drafts = {name: _Draft(file, options.format, cleanup) for name, file in files.items()}
            with Progress("Exporting", total, "rollouts") as progress:
                tally = Tally(on_read=progress.update)
                for rows in shapes.frames(sources, options, tally):
                    held_out = is_held_out(rows["prompt_hash"], options.validation)
                    drafts["train"].add(rows.filter(~held_out))
                    if options.validation:
                        drafts["validation"].add(rows.filter(held_out))
            counts = {name: draft.rows for name, draft in drafts.items()}
            _refuse_empty(counts, tally, options)
            for draft in drafts.values():
                draft.finish()
            for name in reversed(files):
                publish(drafts[name].path, files[name])
    except OSError as error:
        raise RollmillError(f"Cannot write {out}: {error.strerror or error}.") from error
    return Exported(files, counts, tally)


def _refuse_unfit(file: Path, overwrite: bool) -> None:
    if file.suffix.lower() not in _SUFFIXES:
        raise InputError(f"--out {file} must end in {' or '.join(_SUFFIXES)}.")
    if file.is_dir():
        raise InputError(f"--out {file} is a folder, and an export is a file.")
    for folder in file.resolve().parents:
        if folder.name in SCHEMAS and RunFolder(folder.parent).is_run():
            raise InputError(f"--out {file} is inside a run's own table. Choose another place.")
    if file.exists() and not overwrite:
        raise InputError(f"{file} exists. Choose another --out, or give --overwrite.")


def _refuse_empty(counts: dict[str, int], tally: Tally, options: Options) -> None:
    if not (total := sum(counts.values())):
        raise InputError(why_empty(tally, options))
    for name, change in (("train", "Lower"), ("validation", "Raise")):
        if counts.get(name) == 0:
            raise InputError(
                f"Nothing was written, as the {name} file would be empty: with --validation "
                f"{options.validation}, the prompts of all {total:,} rows fall on the other side. "
                f"{change} it, leave it out, or sample more tasks."
            )
