"""Writes a table as an Excel workbook. What a sheet has no exact type for is written as text."""

import datetime
import math
import re
from contextlib import ExitStack
from decimal import Decimal
from typing import IO, Any

import openpyxl
from openpyxl.cell import WriteOnlyCell

from rollmill.pipeline.datasets.table.column_types import as_text
from rollmill.pipeline.datasets.table.table import TableRow
from rollmill.pipeline.errors import InputError

MOST_ROWS, MOST_COLUMNS, _MOST_CHARS, _MOST_DIGITS = 1_048_576, 16_384, 32_767, 15
# XML cannot hold these, and would turn a carriage return into a line feed.
_TO_ESCAPE = re.compile("[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")
_FIRST_DAY = datetime.date(1900, 3, 1)  # programs disagree on earlier ones


class Workbook:
    def __init__(self, stream: IO[bytes], names: list[str], cleanup: ExitStack) -> None:
        if len(names) > MOST_COLUMNS:
            raise _beyond_excel(f"there are {len(names):,} columns", MOST_COLUMNS)
        self._stream, self._names, self._rows = stream, names, 0
        self._book = openpyxl.Workbook(write_only=True)
        self._sheet = self._book.create_sheet("table")
        self._sheet.freeze_panes = "A2"
        cleanup.callback(lambda: self._sheet.closed or self._sheet.close())
        self._sheet.append([self._cell(name, name, None) for name in names])

    def add(self, rows: list[TableRow]) -> None:
        for row in rows:
            self._rows += 1
            if self._rows >= MOST_ROWS:
                raise _beyond_excel("there are too many rows", MOST_ROWS - 1)
            self._sheet.append(
                [self._cell(row.values.get(n), n, row.formats.get(n)) for n in self._names]
            )

    def finish(self) -> None:
        self._book.save(self._stream)

    def _cell(self, value: Any, name: str, code: str | None) -> Any:
        if value is None or isinstance(value, bool):
            return value
        cell = WriteOnlyCell(self._sheet)
        if _is_number(value, is_from_a_sheet=code is not None):
            # As text, since openpyxl would round a float to 16 digits.
            cell.value, cell.data_type = str(value), "n"
        elif _is_moment(value):
            cell.value = value
        else:
            text = value if isinstance(value, str) else as_text(value)
            if (size := len(text.encode("utf-16-le")) // 2) > _MOST_CHARS:
                where = f"{name!r} in row {self._rows:,}"
                raise _beyond_excel(f"{where} has {size:,} characters", _MOST_CHARS)
            text = _TO_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", text)
            cell.value, cell.data_type = text, "s"  # not a formula, nor an error such as #N/A
            if cell.value != text:  # openpyxl cuts it without a word
                where = f"{name!r} in row {self._rows:,}, with its control characters spelt out,"
                raise _beyond_excel(f"{where} has {len(text):,} characters", _MOST_CHARS)
            cell.quotePrefix = text[:1] in ("=", "+", "-", "@")  # also after it is edited
            return cell
        if code:
            cell.number_format = code
        return cell


def _is_number(value: Any, *, is_from_a_sheet: bool) -> bool:
    if isinstance(value, int):
        return is_from_a_sheet or abs(value) < 10**_MOST_DIGITS
    if isinstance(value, Decimal):
        return Decimal(f"{float(value):.{_MOST_DIGITS}g}") == value
    return isinstance(value, float) and math.isfinite(value)


def _is_moment(value: Any) -> bool:
    """Excel knows no time zones, and nothing finer than a millisecond."""
    if not isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return False
    micro = getattr(value, "microsecond", 0) or getattr(value, "microseconds", 0)
    nano = getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0)
    if micro % 1000 or nano or getattr(value, "tzinfo", None):
        return False
    return not isinstance(value, datetime.date) or value.toordinal() >= _FIRST_DAY.toordinal()


def _beyond_excel(fault: str, limit: int) -> InputError:
    return InputError(
        f"Nothing was written: {fault}, and Excel holds {limit:,}. Export to .parquet, .jsonl or "
        ".csv, or choose rows with --where."
    )
