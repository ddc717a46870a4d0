"""Measures a workbook before it is opened, since its reader holds a whole sheet as a grid."""

import re
import zipfile
from typing import IO

from rollmill.pipeline import limits
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.records import DataFile

_FILLED_CELL = re.compile(rb'<c r="([A-Z]{1,3})([0-9]{1,7})"[^<>]*+(?<!/)>')
_BLOCK_BYTES = 1 << 20
_LONGEST_TAG = 256


def refuse_oversized(file: DataFile) -> None:
    try:
        with zipfile.ZipFile(file.path) as archive:
            if sum(part.file_size for part in archive.infolist()) > limits.WORKBOOK_BYTES:
                raise InputError(
                    f"{file.name} unpacks to more than the limit for a workbook, "
                    f"{limits.WORKBOOK_BYTES:,} bytes. Save it as CSV."
                )
            for name in archive.namelist():
                if name.startswith("xl/worksheets/") and name.endswith(".xml"):
                    with archive.open(name) as sheet:
                        _refuse_far_cells(sheet, file)
    except (zipfile.BadZipFile, RuntimeError, ValueError):
        return  # An .xls file is no archive, and the reader names any damage.


def _refuse_far_cells(sheet: IO[bytes], file: DataFile) -> None:
    column, row, text = b"A", 1, b""
    while block := sheet.read(_BLOCK_BYTES):
        text = text[-_LONGEST_TAG:] + block
        cells = _FILLED_CELL.findall(text)
        column = max({column, *(letters for letters, _ in cells)}, key=_column_number)
        row = max([row, *(int(digits) for _, digits in cells)])
        if _column_number(column) * row > limits.SHEET_CELLS:
            raise InputError(
                f"{file.name} has a sheet that reaches column {column.decode()} and row {row:,}, "
                f"and the limit is {limits.SHEET_CELLS:,} cells, empty ones included. "
                "Delete what lies outside the table, or save it as CSV."
            )


def _column_number(letters: bytes) -> int:
    number = 0
    for letter in letters:
        number = 26 * number + letter - ord("A") + 1
    return number
