"""Finds the row that names a table's columns, under any title rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mode
from typing import Any

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.column_names import KnownColumns
from rollmill.pipeline.inputs.values import is_blank

ROWS_SEARCHED = 50


@dataclass(frozen=True)
class Doubtful:
    """A sheet's cell that shows one thing and stores another. It is refused if it is read."""

    stored: Any
    address: str
    cause: str

    def __str__(self) -> str:
        return str(self.stored)


@dataclass(frozen=True)
class Cells:
    """A row of a CSV file or a sheet, before its cells have names."""

    values: Sequence[Any]
    where: str

    @property
    def filled(self) -> list[Any]:
        return [value for value in self.values if not is_blank(value)]

    @property
    def extent(self) -> int:
        """The number of cells up to the last that holds something."""
        return max((n for n, value in enumerate(self.values, 1) if not is_blank(value)), default=0)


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


def refuse_rival_header(top: Sequence[Cells], header: int, known: KnownColumns) -> None:
    """Stops if the supposed header could as well be data, under a header further up."""
    for row in reversed(top[:header]):
        if not row.filled:
            return
        if known.count_in(row.values) and len(row.filled) >= len(top[header].filled):
            raise InputError(
                f"Both {row.where} and {top[header].where} could be the header. "
                "Remove what is above the header, or put an empty row between them."
            )


def name_columns(header: Cells, known: KnownColumns) -> list[str]:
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
