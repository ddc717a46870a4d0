"""CSV and TSV, with the delimiter found from the content."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.column_names import KnownColumns
from rollmill.pipeline.inputs.decoding import DAMAGE_CAUSE, DAMAGE_MARK, open_text
from rollmill.pipeline.inputs.header import Cells, find_header
from rollmill.pipeline.inputs.records import DataFile, Record, Unreadable
from rollmill.pipeline.inputs.table import read_table

_DELIMITERS = ",;\t|"
_LINES_SAMPLED = 200
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\s]*', re.IGNORECASE)

NumberedLine = tuple[int, str]


def read_delimited(file: DataFile, known: KnownColumns) -> Iterator[Record | Unreadable]:
    csv.field_size_limit(2**31 - 1)  # The default, 128 kB, is less than some tasks' tests.
    with open_text(file) as text:
        lines = enumerate(text, 1)
        sample = list(islice(lines, _LINES_SAMPLED))
        if sample and (declared := _SEP_LINE.fullmatch(sample[0][1])):
            delimiter, sample = declared[1], sample[1:]
        else:
            delimiter = _choose_delimiter(sample, file.name, known)
        # Spaces that open a cell are data (indented code), unless the header has them too.
        header, _ = _try_delimiter(sample, delimiter, known, padded=False)
        padded = len(header) > 1 and all(cell[:1] in ("", " ") for cell in header[1:])
        padded = padded and any(header[1:])
        yield from read_table(_split(chain(sample, lines), file.name, delimiter, padded), known)


def _choose_delimiter(sample: list[NumberedLine], name: str, known: KnownColumns) -> str:
    def merit(delimiter: str) -> tuple[int, float, float]:
        header, regularity = _try_delimiter(sample, delimiter, known, padded=True)
        return known.count_in(header), regularity * (len(header) > 1), regularity

    merits = {delimiter: merit(delimiter) for delimiter in _DELIMITERS}
    best, second, *_ = sorted(merits, key=merits.__getitem__, reverse=True)
    if merits[best] == merits[second] and merits[best][1] > 0:
        raise InputError(
            f"{name}: the delimiter could be {best!r} or {second!r}. "
            f"Say which in a first line, such as `sep={best}`."
        )
    return best


def _try_delimiter(
    sample: list[NumberedLine], delimiter: str, known: KnownColumns, *, padded: bool
) -> tuple[list[str], float]:
    """The header that a delimiter gives, and the share of rows that are as wide as it."""
    rows = list(_split(sample, "", delimiter, padded))
    top = [row for row in rows if isinstance(row, Cells) and row.filled]
    start = find_header(top, known)
    if start is None:
        return [], 0.0
    header = list(top[start].values)
    regular = sum(len(row.values) == len(header) for row in top[start:])
    broken = sum(isinstance(row, Unreadable) for row in rows)
    return header, regular / (len(top) - start + broken)


def _split(
    numbered: Iterable[NumberedLine], name: str, delimiter: str, padded: bool
) -> Iterator[Cells | Unreadable]:
    """Splits lines into rows. A stray quote costs its own line, not those that it swallowed."""
    unread = iter(numbered)
    given_back: deque[NumberedLine] = deque()
    taken: list[NumberedLine] = []

    def take_lines() -> Iterator[str]:
        while line := given_back.popleft() if given_back else next(unread, None):
            taken.append(line)
            yield line[1]

    while True:
        taken.clear()
        reader = csv.reader(take_lines(), delimiter=delimiter, skipinitialspace=padded, strict=True)
        try:
            values: list[str] | None = next(reader)
        except StopIteration:
            return
        except csv.Error:
            given_back.extendleft(reversed(taken[1:]))
            # Many programs write TSV with no quoting at all; a quote is then just a character.
            line = taken[0][1].removesuffix("\n")
            values = line.split("\t") if delimiter == "\t" and "\t" in line else None
        where = f"{name}, line {taken[0][0]}"
        if values is None:
            yield Unreadable(
                'a quote is not closed, or one inside a cell is not doubled ("")', where
            )
        elif any(DAMAGE_MARK in value for value in values):
            yield Unreadable(DAMAGE_CAUSE, where)
        else:
            yield Cells(values, where)
