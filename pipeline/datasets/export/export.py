"""Writes an export as Parquet or JSON Lines. Its files appear whole, or not at all."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from rollmill.pipeline.datasets.export import shapes
from rollmill.pipeline.datasets.export.choosing import RowCounts
from rollmill.pipeline.datasets.export.draft import Draft
from rollmill.pipeline.datasets.export.options import ExportOptions
from rollmill.pipeline.datasets.export.parts import parts_of
from rollmill.pipeline.datasets.export.reasons import counted, why_empty
from rollmill.pipeline.datasets.export.split import is_held_out
from rollmill.pipeline.durable import publish
from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.progress import Progress
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.sources import RunSource, warn_of_parents
from rollmill.schemas.tables import SCHEMAS

_SUFFIXES = (".parquet", ".jsonl")


@dataclass(frozen=True)
class ExportResult:
    files: dict[str, Path]
    """By split: `train`, and perhaps `validation`."""
    rows: dict[str, int]
    counts: RowCounts

    @property
    def left_out(self) -> list[tuple[str, int]]:
        """Each reason in words, with its rollouts. The commonest is first."""
        return counted(self.counts)


def export(
    sources: Sequence[RunSource], out: Path, options: ExportOptions, *, overwrite: bool = False
) -> ExportResult:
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

    warn_of_parents(sources)
    total = sum(part.size() for part in parts_of(sources, "rollouts"))
    try:
        with ExitStack() as cleanup:
            drafts = {name: Draft(file, options.format, cleanup) for name, file in files.items()}
            with Progress("Exporting", total, "rollouts") as progress:
                tally = RowCounts(on_read=progress.update)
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
    return ExportResult(files, counts, tally)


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


def _refuse_empty(counts: dict[str, int], tally: RowCounts, options: ExportOptions) -> None:
    if not (total := sum(counts.values())):
        raise InputError(why_empty(tally, options))
    for name, change in (("train", "Lower"), ("validation", "Raise")):
        if counts.get(name) == 0:
            raise InputError(
                f"Nothing was written, as the {name} file would be empty: with --validation "
                f"{options.validation}, the prompts of all {total:,} rows fall on the other side. "
                f"{change} it, leave it out, or sample more tasks."
            )
