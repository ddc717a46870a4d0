"""Reads any source as rows. Every file that a user supplies comes through here."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import Any, TypeVar

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.cell_types import Notes
from rollmill.pipeline.inputs.column_names import KnownColumns, column_key, list_names
from rollmill.pipeline.inputs.dataset_splits import Purpose
from rollmill.pipeline.inputs.decimal_marks import is_ambiguous, with_decimal_points
from rollmill.pipeline.inputs.formats import naming_read_failures
from rollmill.pipeline.inputs.hub import resolve_commit
from rollmill.pipeline.inputs.locations import DatasetFolder, HubDataset, locate
from rollmill.pipeline.inputs.reader import read_raw_rows
from rollmill.pipeline.inputs.records import DataFile, RawRow, UnreadableRow, is_blank
from rollmill.pipeline.inputs.source import ALL_SPLITS, PARENT_COLUMN, Source
from rollmill.pipeline.inputs.text_files import open_bytes

_QUICKLY_HASHED_BYTES = 256 << 20

T = TypeVar("T")
Traits = Callable[["Row"], Iterable[str]]


class BadRowError(InputError):
    """Raised by a `parse` function with only the reason; `read_rows` adds the place."""


@dataclass(frozen=True)
class Row:
    fields: dict[str, Any]
    """JSON-compatible values under the file's own column names."""
    where: str
    """Such as "tasks.csv, line 12"."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """The source's mapping from our names to the file's."""
    decimal: str | None = None
    """The source's decimal mark, if the user gave one."""
    delimiter: str | None = None
    file: "RowsFile | None" = field(default=None, compare=False)
    used: set[str] = field(default_factory=set, compare=False)
    """The columns whose values were asked for."""
    faults: Mapping[str, str] = field(default_factory=dict)
    number: int | None = None
    """Its place in the source, from 1. Bad rows count."""
    notes: Notes = field(default_factory=dict, compare=False)
    prompt: str | None = None
    """A template's text for this row, which stands in for the columns of a prompt."""
    parent_rollout_id: str | None = None
    quotable: Mapping[str, Any] = field(default_factory=dict)
    _filled_columns: dict[str, list[str]] = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        filled = tuple(name for name, value in self.fields.items() if not is_blank(value))
        ignored = tuple(self.file.source.ignore_columns) if self.file else ()
        object.__setattr__(self, "_filled_columns", _by_key(filled, ignored))

    @property
    def source(self) -> Source | None:
        return self.file.source if self.file else None

    def get(self, *names: str) -> Any | None:
        """The value of the first name that has one, whatever its case, spaces, `_` and `-`."""
        column = self.column(*names)
        return None if column is None else self.take(column)

    def take(self, column: str) -> Any:
        if column in self.faults:
            raise BadRowError(self.faults[column])
        self.used.add(column)
        return self.fields[column]

    def quote(self, column: str) -> Any:
        """As `take`, for a template, in which a sheet's dates and rounded numbers do no harm."""
        if column not in self.quotable:
            return self.take(column)
        self.used.add(column)
        return self.quotable[column]

    def is_mapped(self, *names: str) -> bool:
        return bool(self.columns) and any(name in KnownColumns(self.columns) for name in names)

    def unmapped_columns(self) -> list[str]:
        """Those with a value, to which `columns` gives no use."""
        mapped = {column_key(theirs) for theirs in self.columns.values()}
        filled = self._filled_columns.items()
        return [name for key, names in filled if key not in mapped for name in names]

    def tally(self, traits: Traits) -> Counter[str]:
        """How many rows of the whole source have each trait, for what one row leaves in doubt."""
        return self.file.tally(traits) if self.file else Counter(traits(self))

    def column(self, *names: str) -> str | None:
        """The key of `fields` that `get` reads. If any name is mapped, only mapped names count."""
        mapped = self.columns and [
            theirs
            for name in names
            for ours, theirs in self.columns.items()
            if column_key(ours) == column_key(name)
        ]
        for name in _with_keys(tuple(mapped or names), tuple(self._filled_columns)):
            filled = self._filled_columns[column_key(name)]
            if name in filled:
                return name
            if any(self.fields[other] != self.fields[filled[0]] for other in filled[1:]):
                raise BadRowError(
                    f"{name!r} could be {' or '.join(map(repr, filled))}; choose with `columns`"
                )
            return filled[0]
        return None

    def each_column(self, names: tuple[str, ...]) -> set[str | None]:
        """The `column` of each of the names."""
        names = names if self.columns else _with_keys(names, tuple(self._filled_columns))
        return set(map(self.column, names))

    def with_decimal_points(self, answer: str) -> str:
        """A numeric answer from this row, as the verifier reads numbers."""
        if any(isinstance(own, float) and str(own) == answer for own in self.fields.values()):
            return answer  # it is no text, and so has no mark to misread
        if self.decimal == ",":
            return with_decimal_points(answer)
        if self.decimal is None and is_ambiguous(answer, self.delimiter):
            # No bad row: skipping it would leave the file's other answers in the same doubt.
            raise InputError(
                f"{self.where}: the answer {answer!r:.60} could mean "
                f"{with_decimal_points(answer):.60}. If the file has decimal commas, set `decimal` "
                'to ",", and otherwise to ".". For --tasks, that is --set env.tasks.decimal=,'
            )
        return answer

    def with_prompt(self, prompt: str) -> "Row":
        """As `dataclasses.replace`, in a tenth of the time."""
        row = object.__new__(Row)
        vars(row).update(vars(self), prompt=prompt)
        return row


@lru_cache(maxsize=256)
def _by_key(columns: tuple[str, ...], ignored: tuple[str, ...]) -> dict[str, list[str]]:
    by_key: dict[str, list[str]] = {}
    for name in columns:
        by_key.setdefault(column_key(name), []).append(name)
    for name in ignored:
        by_key.pop(column_key(name), None)
    return by_key


@lru_cache(maxsize=1024)
def _with_keys(names: tuple[str, ...], keys: tuple[str, ...]) -> tuple[str, ...]:
    """Rows are alike, and most of the names that are asked for are in none of them."""
    return tuple(name for name in names if column_key(name) in keys)


@dataclass(frozen=True)
class RowsFile:
    """What the rows of one reading share."""

    source: Source
    records: Callable[[], Iterator[RawRow | UnreadableRow]]
    _tallies: dict[Traits, Counter[str]] = field(default_factory=dict)

    @cached_property
    def _is_of_a_run(self) -> bool:
        return self.source.table is not None

    def row(self, record: RawRow, number: int | None = None) -> Row:
        columns, decimal = self.source.columns, self.source.decimal
        parent = record.fields.pop(PARENT_COLUMN, None) if self._is_of_a_run else None
        return Row(
            record.fields,
            record.where,
            columns,
            decimal,
            record.delimiter,
            self,
            faults=record.faults,
            number=number,
            parent_rollout_id=parent,
            notes=record.notes,
            quotable=record.quotable,
        )

    def tally(self, traits: Traits) -> Counter[str]:
        if traits not in self._tallies:
            counts = self._tallies[traits] = Counter[str]()
            for record in self.records():
                with suppress(BadRowError):  # the reading proper reports it
                    counts.update(traits(self.row(record)) if isinstance(record, RawRow) else ())
        return self._tallies[traits]


def read_rows(
    source: Source,
    parse: Callable[[Row], T],
    *,
    expected: Collection[str] = (),
    optional: Collection[str] = (),
    purpose: Purpose = None,
    on_skip: Callable[[str], None] | None = None,
) -> Iterator[T]:
    """Streams `parse` of every row: at least one, or else an InputError that says why.

    `expected` lists the column names that the caller recognises; they locate the header, the
    delimiter and the sheet. So does `optional`, whose cells may be faulty until `parse` reads them.
    `purpose` picks the split, where the source names none. With `source.skip_bad_rows`, `on_skip`
    is told of each row left out.
    """
    known = KnownColumns([*expected, *source.columns.values()], optional)
    file = RowsFile(source, partial(read_raw_rows, source, known, purpose))
    any_usable, first_problem = False, None
    for number, record in enumerate(file.records(), 1):
        if isinstance(record, UnreadableRow):
            cause = record.cause
        else:
            row = file.row(record, number)
            try:
                parsed = parse(row)
            except BadRowError as refusal:
                cause = str(refusal).removesuffix(".")
                if expected and not known.count_in(record.fields):
                    cause += (
                        f" (its columns are {list_names(record.fields)}; map them with `columns`)"
                    )
            else:
                any_usable = True
                yield parsed
                continue
        problem = f"{record.where}: {cause}."
        if not source.skip_bad_rows:
            raise InputError(
                f"{problem} Fix the row, or set `skip_bad_rows` to leave such rows out. "
                "For --tasks, that is --set env.tasks.skip_bad_rows=true"
            )
        first_problem = first_problem or problem
        if on_skip:
            on_skip(problem)
    if first_problem and not any_usable:
        raise InputError(f"Every row of {source.path} was skipped. The first: {first_problem}")
    if not any_usable:
        raise InputError(f"{source.path} has no rows.")


def fingerprint(source: Source, *, quick: bool = False) -> str:
    """A hash of the content and of the part chosen from it, wherever the files lie.

    `quick`: of large files, sizes and times stand for the content, so a copy seems to differ.
    """
    location = locate(source)
    content: object
    if isinstance(location, HubDataset):
        content = resolve_commit(location, source)
    elif isinstance(location, DatasetFolder):
        # Here the files' names and the card decide which rows a split has.
        card = DataFile(location.path / "README.md", "README.md")
        files = [*location.files, card] if card.path.is_file() else location.files
        content = dict(zip((own.name for own in files), _digests(files, quick), strict=True))
    else:
        content = _digests(location, quick and source.table is None)  # that file is always new
    split = None if source.split == ALL_SPLITS else source.split
    identity = json.dumps([content, source.config, split, source.sheet])
    return hashlib.sha256(identity.encode()).hexdigest()


def _digests(files: list[DataFile], quick: bool) -> list[str]:
    if quick:
        with naming_read_failures(files[0]):
            found = [file.path.stat() for file in files]
        if sum(own.st_size for own in found) > _QUICKLY_HASHED_BYTES:
            return [f"{own.st_size} {own.st_mtime_ns}" for own in found]
    return list(map(_digest, files))


def _digest(file: DataFile) -> str:
    digest = hashlib.sha256()
    # Unpacked, since gzip stores the time of packing.
    with naming_read_failures(file), open_bytes(file) as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
