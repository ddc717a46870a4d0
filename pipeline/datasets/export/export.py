"""`rollmill export`: writes runs as one file or two, which appear whole, or not at all."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa

from rollmill.pipeline.datasets.export import formats
from rollmill.pipeline.datasets.export.episodes import ExportedRuns
from rollmill.pipeline.datasets.export.files import OutputFile
from rollmill.pipeline.datasets.export.options import ExportOptions
from rollmill.pipeline.datasets.export.rows import (
    RowCounts,
    describe_left_out,
    explain_empty,
    is_validation,
)
from rollmill.pipeline.datasets.table.table import TableOptions, TableRow, in_batches, open_table
from rollmill.pipeline.durable import publish
from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.progress import Progress
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.sources import RunSource, warn_of_parents
from rollmill.schemas.tables import SCHEMAS

log = logging.getLogger(__name__)

_SUFFIXES = (".parquet", ".jsonl")
_SPREADSHEETS = (".csv", ".xlsx")
_Rows = pl.DataFrame | list[TableRow]


@dataclass(frozen=True)
class _Content:
    schema: pa.Schema
    batches: Iterator[_Rows]
    counts: RowCounts
    """Complete once the batches have been read."""
    caveats: Iterable[str | None]
    has_turns: bool = False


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
    files = _destinations(out, options, overwrite)
    warn_of_parents(sources)
    try:
        with ExitStack() as cleanup:
            content = (_table if options.is_table else _for_trainer)(sources, out, options, cleanup)
            outputs = {
                name: OutputFile(file, content.schema, cleanup, verbatim=options.verbatim)
                for name, file in files.items()
            }
            for rows in content.batches:
                for name, own in _by_split(rows, options.validation):
                    outputs[name].add(own)
            written = {name: output.rows for name, output in outputs.items()}
            _check_not_empty(written, content.counts, options)
            for output in outputs.values():
                output.finish()
            for name in reversed(files):
                publish(outputs[name].path, files[name])
    except OSError as error:
        raise RollmillError(f"Cannot write {out}: {error.strerror or error}.") from error
    for caveat in filter(None, [*content.caveats, _of_escaped_cells(outputs.values(), options)]):
        log.warning("%s", caveat)
    return ExportResult(files, written, content.counts, content.schema, content.has_turns)


def check_export(
    sources: Sequence[RunSource], out: Path, options: ExportOptions, *, overwrite: bool
) -> None:
    """Refuses what `export` would, whatever the rows. Without `sources`, only the files' names."""
    _destinations(out, options, overwrite)
    if sources:
        with ExitStack() as cleanup:
            (_table if options.is_table else _for_trainer)(sources, out, options, cleanup)


def _destinations(out: Path, options: ExportOptions, overwrite: bool) -> dict[str, Path]:
    files = {"train": out}
    validation_file = out.with_name(f"{out.stem}.validation{out.suffix}") if out.name else out
    if options.validation:
        files["validation"] = validation_file
    for file in files.values():
        _check_destination(file, options, overwrite)
    if not options.validation and validation_file.exists():
        raise InputError(
            f"{validation_file} is of an earlier export, and would share prompts with this one. "
            "Remove it, give --validation, or choose another --out."
        )
    return files


def _for_trainer(
    sources: Sequence[RunSource], out: Path, options: ExportOptions, cleanup: ExitStack
) -> _Content:
    runs, counts = ExportedRuns.of(sources), RowCounts(pass_score=options.pass_score)
    if reason := formats.refusal(runs, options.format):
        raise InputError(
            f"Nothing was written: {reason}. `rollmill train --algo dpo` masks them, and so does "
            "--format atropos. --format sft takes whole conversations."
        )
    sizes = [part.num_rows() for part in runs.parts]
    if options.condition is not None:
        wanted = TableOptions(where=options.condition, pass_score=options.pass_score)
        with open_table(sources, wanted, runs.by_source) as table:
            holds = table.meets_condition()
        by_part = zip(runs.parts, np.split(holds, np.cumsum(sizes)), strict=False)
        counts.chosen = {part.location: pl.Series(own) for part, own in by_part}

    def frames() -> Iterator[pl.DataFrame]:
        with Progress("Exporting", sum(sizes), "rollouts") as progress:
            counts.on_read = progress.update
            yield from formats.frames(runs, options, counts)

    schema, caveat = formats.schema_of(runs, options.format), formats.caveat(runs, options.format)
    return _Content(schema, frames(), counts, [caveat], runs.has_turns)


def _table(
    sources: Sequence[RunSource], out: Path, options: ExportOptions, cleanup: ExitStack
) -> _Content:
    suffix, by_task = out.suffix.lower(), options.format == "tasks"
    chosen = TableOptions(
        by_task=by_task,
        where=options.condition,
        pass_score=options.pass_score,
        explode=options.explode,
        more_columns=[own.strip() for names in options.columns or () for own in names.split(",")],
        keeps_thinking=options.thinking == "keep",
        with_removed=options.with_removed,
        # Only a sheet keeps a number's format, and an answer of 1/3 must not become 0.333.
        as_shown=suffix == ".csv" or (by_task and suffix != ".xlsx"),
    )
    table = cleanup.enter_context(open_table(sources, chosen))

    def batches() -> Iterator[list[TableRow]]:
        done = 0
        with Progress("Exporting", None, "rows") as progress:
            for rows in in_batches(table.rows()):
                yield rows
                progress.update(done := done + len(rows))

    counts = RowCounts(table.rollouts, table.left_out, unsampled=table.unsampled)
    return _Content(table.schema, batches(), counts, table.caveats())


def _by_split(rows: _Rows, validation: float) -> Iterator[tuple[str, _Rows]]:
    if not validation:
        yield "train", rows
        return
    hashes = [row.prompt_hash for row in rows] if isinstance(rows, list) else rows["prompt_hash"]
    side = is_validation(pl.Series(hashes), validation)
    for name, own in (("train", ~side), ("validation", side)):
        yield name, list(compress(rows, own)) if isinstance(rows, list) else rows.filter(own)


def _of_escaped_cells(outputs: Iterable[OutputFile], options: ExportOptions) -> str | None:
    if not (count := sum(output.escaped for output in outputs)):
        return None
    remedy = "--tasks takes it off again" if options.format == "tasks" else "--verbatim omits it"
    return (
        f"{count:,} cells begin like a formula, and got a ' in front so that no spreadsheet runs "
        f"them. {remedy}, and .xlsx, .parquet and .jsonl need none."
    )


def _check_destination(file: Path, options: ExportOptions, overwrite: bool) -> None:
    suffixes = _SUFFIXES + _SPREADSHEETS * options.is_table
    if (suffix := file.suffix.lower()) not in suffixes:
        hint = " CSV and xlsx are for --format table and tasks." * (suffix in _SPREADSHEETS)
        raise InputError(f"--out {file} must end in {' or '.join(suffixes)}.{hint}")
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
