"""CSV and TSV, with the delimiter found from the content."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from rollmill.pipeline import limits
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.column_names import KnownColumns
from rollmill.pipeline.inputs.csv_formulas import unescaped
from rollmill.pipeline.inputs.records import DataFile, RawRow, UnreadableRow
from rollmill.pipeline.inputs.table import Cells, find_header, read_table
from rollmill.pipeline.inputs.text_files import (
    DAMAGE_CAUSE,
    DAMAGE_MARK,
    NumberedLine,
    numbered_lines,
    open_text,
)

_DELIMITERS = ",;\t|"
_LINES_SAMPLED = 200
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\s]*', re.IGNORECASE)
_STRAY_QUOTE = 'a quote is not closed, or one inside a cell is not doubled ("")'


def read_delimited(file: DataFile, known: KnownColumns) -> Iterator[RawRow | UnreadableRow]:
    csv.field_size_limit(2**31 - 1)  # The default, 128 kB, is less than some tasks' tests.
    with open_text(file) as text:
        lines = numbered_lines(text)
        sample = list(islice(lines, _LINES_SAMPLED))
        if sample and (declared := _SEP_LINE.fullmatch(sample[0][1] or "")):
            delimiter, sample = declared[1], sample[1:]
        else:
            delimiter = _choose_delimiter(sample, file.name, known)
        # Spaces that open a cell are data (indented code), unless the header has them too.
        header, _ = _try_delimiter(sample, delimiter, known, padded=False)
        padded = len(header) > 1 and all(cell[:1] in ("", " ") for cell in header[1:])
        padded = padded and any(header[1:])
        rows = _split(chain(sample, lines), file.name, delimiter, padded)
        if {"samples", "pass_rate"} <= set(header):  # as `export --format tasks` writes it
            rows = map(_unescaped, rows)
        yield from read_table(rows, known, delimiter)


def _unescaped(row: Cells | UnreadableRow) -> Cells | UnreadableRow:
    return Cells(list(map(unescaped, row.values)), row.where) if isinstance(row, Cells) else row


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
    broken = sum(isinstance(row, UnreadableRow) for row in rows)
    return header, regular / (len(top) - start + broken)


def _split(
    numbered: Iterable[NumberedLine], name: str, delimiter: str, padded: bool
) -> Iterator[Cells | UnreadableRow]:
    """Splits lines into rows. A stray quote costs its own line, not those that it swallowed."""
    lines = _Lines(numbered)
    while first := lines.start_row():
        number, line = first
        where = f"{name}, line {number}"
        if line is None:
            yield UnreadableRow(limits.row_too_large(), where)
            continue
        reader = csv.reader(
            lines.of_row(line), delimiter=delimiter, skipinitialspace=padded, strict=True
        )
        try:
            values = next(reader)
        except csv.Error:
            lines.give_back()
            # Many programs write TSV with no quoting at all; a quote is then just a character.
            if delimiter != "\t" or "\t" not in line:
                too_large = f"{limits.row_too_large()}, or a quote is not closed"
                yield UnreadableRow(too_large if lines.overflowed else _STRAY_QUOTE, where)
                continue
            values = line.removesuffix("\n").split("\t")
        if any(DAMAGE_MARK in value for value in values):
            yield UnreadableRow(DAMAGE_CAUSE, where)
        else:
            yield Cells(values, where)


class _Lines:
    """Hands out a row's lines, and takes back all but the first of a broken row's."""

    def __init__(self, numbered: Iterable[NumberedLine]) -> None:
        self._unread = iter(numbered)
        self._given_back: deque[NumberedLine] = deque()
        self._further: list[NumberedLine] = []
        self.overflowed = False

    def start_row(self) -> NumberedLine | None:
        self._further.clear()
        self.overflowed = False
        return self._given_back.popleft() if self._given_back else next(self._unread, None)

    def of_row(self, first: str) -> Iterator[str]:
        yield first
        # A quote that is open into lines that were given back would break just as the last did.
        if self._given_back:
            return
        size = len(first)
        for number, line in self._unread:
            self._further.append((number, line))
            if line is None or (size := size + len(line)) - line.endswith("\n") > limits.ROW_CHARS:
                self.overflowed = True
                return
            yield line

    def give_back(self) -> None:
        self._given_back.extend(self._further)
