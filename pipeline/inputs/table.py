"""Turns rows of cells, from a CSV file or a sheet, into records."""

import re
from collections.abc import Iterator
from itertools import chain, islice, pairwise, zip_longest

from rollmill.pipeline.inputs.column_names import KnownColumns
from rollmill.pipeline.inputs.header import (
    ROWS_SEARCHED,
    Cells,
    Doubtful,
    find_header,
    name_columns,
    refuse_rival_header,
)
from rollmill.pipeline.inputs.records import Record, Unreadable
from rollmill.pipeline.inputs.values import is_blank

_FORMULA_ERROR = re.compile(r"#(N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!)")
_TOTAL_LABEL = re.compile(r"(grand )?totals?:?", re.IGNORECASE)
_NUMBER = re.compile(r"[-+\d.,\s]+")


def read_table(
    rows: Iterator[Cells | Unreadable], known: KnownColumns, delimiter: str
) -> Iterator[Record | Unreadable]:
    first_rows = list(islice(rows, ROWS_SEARCHED))
    while first_rows and not any(map(_holds_something, first_rows)):
        first_rows = list(islice(rows, ROWS_SEARCHED))
    top = [row if isinstance(row, Cells) else Cells([], row.where) for row in first_rows]
    start = find_header(top, known)
    if start is None or not known.count_in(top[start].values):
        # With no known name to vouch for the header, a broken row above it may be the real one.
        yield from (row for row in first_rows[:start] if isinstance(row, Unreadable))
    if start is None:
        return
    refuse_rival_header(top, start, known)
    header = top[start]
    names, width = name_columns(header, known), header.extent

    body = filter(_holds_something, chain(first_rows[start + 1 :], rows))
    for row, following in pairwise(chain(body, [None])):
        if isinstance(row, Unreadable):
            yield row
        elif row is None or row.values == header.values:  # Joined files repeat their header.
            continue
        elif following is None and _is_total(row):
            yield Unreadable("it looks like a row of totals", row.where)
        else:
            yield _name_cells(row, names, width, known, delimiter)


def _holds_something(row: Cells | Unreadable) -> bool:
    return isinstance(row, Unreadable) or not all(map(is_blank, row.values))


def _is_total(row: Cells) -> bool:
    label, *sums = (str(value).strip() for value in row.filled)
    return bool(_TOTAL_LABEL.fullmatch(label) and sums and all(map(_NUMBER.fullmatch, sums)))


def _name_cells(
    row: Cells, names: list[str], width: int, known: KnownColumns, delimiter: str
) -> Record | Unreadable:
    count = len(row.values)
    if count < width or (count != len(names) and row.extent > width):
        return Unreadable(
            f"the header has {width} cells and this row has {count} "
            "(a cell that holds the delimiter or a line break needs quotes)",
            row.where,
        )
    fields, faults = {}, {}
    for position, (name, value) in enumerate(zip_longest(names, row.values), 1):
        column = name or f"column {position}"
        if isinstance(value, Doubtful):
            faults[column] = f"{column!r}, in cell {value.address}, {value.cause}"
            value = value.stored
        elif isinstance(value, str) and _FORMULA_ERROR.fullmatch(value):
            faults[column] = f"{column!r} holds the spreadsheet error {value}"
        if column in faults and name in known:
            return Unreadable(faults[column], row.where)
        if name or not is_blank(value):
            fields[column] = value
    return Record(fields, row.where, delimiter, faults)
