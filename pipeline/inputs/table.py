"""Turns rows of cells, from a CSV file or a sheet, into named rows, under any title rows."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, pairwise, zip_longest
from statistics import mode
from typing import Any

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.column_names import KnownColumns
from rollmill.pipeline.inputs.records import RawRow, UnreadableRow, is_blank

ROWS_SEARCHED = 50
_FORMULA_ERROR = re.compile(r"#(N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!)")
_TOTAL_LABEL = re.compile(r"(grand )?totals?:?", re.IGNORECASE)
_NUMBER = re.compile(r"[-+\d.,\s]+")


@dataclass(frozen=True)
class AmbiguousCell:
    """A sheet's cell that shows one thing and stores another. It is refused if it is read."""

    stored: Any
    address: str
    cause: str
    quotable: Any = None
    """What a template may say for it. An answer must be exactly what was typed; a prompt need
    only be true to the cell."""

    def __str__(self) -> str:
        return str(self.stored)


@dataclass(frozen=True)
class Cells:
    """A row of a CSV file or a sheet, before its cells have names."""

    values: Sequence[Any]
    where: str
    notes: Sequence[dict[str, Any]] = ()
    """A sheet's, one for each value."""

    @property
    def filled(self) -> list[Any]:
        return [value for value in self.values if not is_blank(value)]

    @property
    def extent(self) -> int:
        """The number of cells up to the last that holds something."""
        return max((n for n, value in enumerate(self.values, 1) if not is_blank(value)), default=0)


def read_table(
    rows: Iterator[Cells | UnreadableRow], known: KnownColumns, delimiter: str
) -> Iterator[RawRow | UnreadableRow]:
    first_rows = list(islice(rows, ROWS_SEARCHED))
    while first_rows and not any(map(_holds_something, first_rows)):
        first_rows = list(islice(rows, ROWS_SEARCHED))
    top = [row if isinstance(row, Cells) else Cells([], row.where) for row in first_rows]
    start = find_header(top, known)
    if start is None or not known.count_in(top[start].values):
        # With no known name to vouch for the header, a broken row above it may be the real one.
        yield from (row for row in first_rows[:start] if isinstance(row, UnreadableRow))
    if start is None:
        return
    _refuse_rival_header(top, start, known)
    header = top[start]
    names, width = _name_columns(header, known), header.extent

    body = filter(_holds_something, chain(first_rows[start + 1 :], rows))
    for row, following in pairwise(chain(body, [None])):
        if isinstance(row, UnreadableRow):
            yield row
        elif row is None or row.values == header.values:  # Joined files repeat their header.
            continue
        elif following is None and _is_total(row):
            yield UnreadableRow("it looks like a row of totals", row.where)
        else:
            yield _name_cells(row, names, width, known, delimiter)


def find_header(top: Sequence[Cells], known: KnownColumns) -> int | None:
    """The index of the row with most known names; failing that, of the first that is no title."""
    used = [index for index, row in enumerate(top) if row.filled]
    if not used:
        return None
    best = max(used, key=lambda i: (known.count_in(top[i].values), len(top[i].filled) > 1))
    if known.count_in(top[best].values):
        return best
    one_column = mode(len(top[index].filled) for index in reversed(used)) == 1
    return used[0] if one_column else best


def _refuse_rival_header(top: Sequence[Cells], header: int, known: KnownColumns) -> None:
    """Stops if the supposed header could as well be data, under a header further up."""
    for row in reversed(top[:header]):
        if not row.filled:
            return
        if known.count_in(row.values) and len(row.filled) >= len(top[header].filled):
            raise InputError(
                f"Both {row.where} and {top[header].where} could be the header. "
                "Remove what is above the header, or put an empty row between them."
            )


def _name_columns(header: Cells, known: KnownColumns) -> list[str]:
    """One distinct name a cell; empty where the header gives none."""
    names: list[str] = []
    taken: set[str] = set()
    for position, cell in enumerate(header.values, 1):
        name = "" if is_blank(cell) else str(cell).strip()
        if name and name in taken:
            if name in known:
                raise InputError(f"{header.where}: two columns are named {name!r}. Rename one.")
            name = f"{name} (column {position})"
        names.append(name)
        taken.add(name)
    return names


def _holds_something(row: Cells | UnreadableRow) -> bool:
    return isinstance(row, UnreadableRow) or not all(map(is_blank, row.values))


def _is_total(row: Cells) -> bool:
    label, *sums = (str(value).strip() for value in row.filled)
    return bool(_TOTAL_LABEL.fullmatch(label) and sums and all(map(_NUMBER.fullmatch, sums)))


def _name_cells(
    row: Cells, names: list[str], width: int, known: KnownColumns, delimiter: str
) -> RawRow | UnreadableRow:
    count = len(row.values)
    if count < width or (count != len(names) and row.extent > width):
        return UnreadableRow(
            f"the header has {width} cells and this row has {count} "
            "(a cell that holds the delimiter or a line break needs quotes)",
            row.where,
        )
    fields, faults, notes, quotable = {}, {}, {}, {}
    for position, (name, value) in enumerate(zip_longest(names, row.values), 1):
        column = name or f"column {position}"
        if isinstance(value, AmbiguousCell):
            faults[column] = f"{column!r}, in cell {value.address}, {value.cause}"
            if value.quotable is not None:
                quotable[column] = value.quotable
            value = value.stored
        elif isinstance(value, str) and _FORMULA_ERROR.fullmatch(value):
            faults[column] = f"{column!r} holds the spreadsheet error {value}"
        if column in faults and known.must_be_sound(name):
            return UnreadableRow(faults[column], row.where)
        if name or not is_blank(value):
            fields[column] = value
            if position <= len(row.notes) and (note := row.notes[position - 1]):
                notes[column] = note
    return RawRow(fields, row.where, delimiter, faults, notes, quotable)
