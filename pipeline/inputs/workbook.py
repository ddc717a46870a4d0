"""Excel and OpenDocument workbooks, with their cells as the user sees them.

calamine gives the values, and openpyxl, xlrd or the XML their number formats.
"""

import datetime
import io
import math
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import closing
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from typing import IO, Any
from xml.etree import ElementTree

import openpyxl
import xlrd
from openpyxl.utils import get_column_letter
from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from rollmill.pipeline import limits
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.cell_types import note_of
from rollmill.pipeline.inputs.column_names import KnownColumns, column_key
from rollmill.pipeline.inputs.records import DataFile, RawRow, UnreadableRow, json_value
from rollmill.pipeline.inputs.table import ROWS_SEARCHED, AmbiguousCell, Cells, read_table

_Coded = tuple[tuple[int, int], str]
"""A cell's row and column, from 1, and Excel's code for its format."""
_AS_TEXT = "format the cell as text and type it again"
_LITERAL = re.compile(r'"[^"]*"|\[[^\]]*\]|[_*].|\\[^- ]|\\')
_FRACTION = re.compile(r"([#0?] +)?[#0?]+ */ *(?:([1-9]\d*)|([#0?]+))")
_DURATION = re.compile(r"-?PT\d+H\d+M[\d.]+S")  # as calamine gives those of OpenDocument
_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_OFFICE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}"
_FILLED_CELL = re.compile(rb'<c r="([A-Z]{1,3})([0-9]{1,7})"[^<>]*+(?<!/)>')
_BLOCK_BYTES = 1 << 20
_LONGEST_TAG = 256


def read_workbook(
    file: DataFile, known: KnownColumns, sheet: str | None
) -> Iterator[RawRow | UnreadableRow]:
    _refuse_oversized(file)
    try:
        # From a stream the library goes by the content, not by a suffix that may be wrong.
        with file.path.open("rb") as stream, CalamineWorkbook.from_filelike(stream) as book:
            title = _find_sheet(book, sheet, file) if sheet else _choose_sheet(book, known, file)
            grid = book.get_sheet_by_name(title).to_python(skip_empty_area=False)
            place = file.name if len(book.sheet_names) == 1 else f"{file.name}, sheet {title!r}"
    except CalamineError as error:
        raise InputError(f"{file.name} cannot be read as a workbook: {error}") from error
    is_all_text = all(isinstance(value, str) for values in grid for value in values)
    formats = {} if is_all_text else _number_formats(file, title)
    rows = (
        _cells(values, row, formats, f"{place}, row {row}") for row, values in enumerate(grid, 1)
    )
    yield from read_table(rows, known, delimiter="")


def _find_sheet(book: CalamineWorkbook, sheet: str, file: DataFile) -> str:
    if sheet in book.sheet_names:
        return sheet
    for title in book.sheet_names:
        if column_key(title) == column_key(sheet):
            return title
    raise InputError(f"{file.name} has no sheet {sheet!r}. It has: {', '.join(book.sheet_names)}.")


def _choose_sheet(book: CalamineWorkbook, known: KnownColumns, file: DataFile) -> str:
    known_names = {}
    for sheet in book.sheets_metadata:
        if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible:
            top = book.get_sheet_by_name(sheet.name).to_python(nrows=ROWS_SEARCHED)
            if top:
                known_names[sheet.name] = max(map(known.count_in, top))
    if not known_names:
        raise InputError(f"{file.name} has no rows.")
    # A sheet of notes may mention one column in a row; two in a row make a table.
    enough = min(2, max(known_names.values()))
    tables = [title for title, count in known_names.items() if count >= enough]
    if len(tables) > 1:
        raise InputError(
            f"{file.name} has several sheets that could hold the rows: {', '.join(tables)}. "
            "Choose one with `sheet`."
        )
    return tables[0]


def _refuse_oversized(file: DataFile) -> None:
    """Before it is opened, since calamine holds a whole sheet as a grid."""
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


def _cells(
    values: list[Any], row: int, formats: Mapping[tuple[int, int], str] | None, where: str
) -> Cells:
    shown = [_as_shown(value, row, column, formats) for column, value in enumerate(values, 1)]
    notes = [
        _note(value, own, (formats or {}).get((row, column)))
        for column, (value, own) in enumerate(zip(values, shown, strict=True), 1)
    ]
    return Cells(shown, where, notes)


def _note(value: Any, shown: Any, code: str | None) -> dict[str, Any]:
    if isinstance(value, str | bool):
        return {"value": None} if value == "" else {}
    if isinstance(value, float) and isinstance(whole := _as_typed(value), int):
        value = whole
    note = note_of(value, shown.stored if isinstance(shown, AmbiguousCell) else shown)
    return note | {"format": code or "General"} if code or "value" in note else note


def _as_shown(
    value: Any, row: int, column: int, formats: Mapping[tuple[int, int], str] | None
) -> Any:
    """`formats` is None where they could not be read."""
    if isinstance(value, bool) or (isinstance(value, str) and not _DURATION.fullmatch(value)):
        return json_value(value.replace("\r\n", "\n") if isinstance(value, str) else value)
    code = None if formats is None else formats.get((row, column), "")
    if isinstance(value, int | float):
        stored = _as_typed(value)
        shown, doubt = _number(stored, code)
        is_percentage = doubt is not None and "%" in _symbols(code or "", int(value < 0))
        quotable = f"{Decimal(repr(stored)).scaleb(2).normalize():f}%" if is_percentage else stored
    else:
        stored = json_value(value)
        is_day = type(value) is datetime.date
        symbols = _symbols(code or "", 0).lower()
        is_as_stored = is_day and symbols == "yyyy-mm-dd"
        what = "date" if isinstance(value, datetime.date) else "time"
        shown = stored
        # Excel makes a date of 1/2, adds the current year, and hides it.
        quotable = None if is_day and "d" in symbols and "y" not in symbols else stored
        doubt = None if is_as_stored else f"is the {what} {stored}, which may not be what was typed"
    if doubt is None:
        return shown
    address = f"{get_column_letter(column)}{row}"
    return AmbiguousCell(stored, address, f"{doubt}; {_AS_TEXT}", quotable)


def _as_typed(value: float) -> Any:
    """A spreadsheet keeps every number as a float, and shows 15 digits of it."""
    if float(value).is_integer() and abs(value) <= 2**53:
        return int(value)
    return json_value(float(f"{value:.15g}"))


def _number(value: Any, code: str | None) -> tuple[Any, str | None]:
    """What the cell shows, and the reason to doubt it, if there is one."""
    if code is None and isinstance(value, float):
        return value, f"holds {value}, and this kind of workbook hides whether as a percentage"
    if not code or not isinstance(value, int | float):
        return value, None
    symbols = _symbols(code, int(value < 0))
    rounded = f"holds {value} but shows it rounded"
    if fraction := _FRACTION.search(symbols):
        mixed, fixed, digits = fraction.groups()
        exact = Fraction(value).limit_denominator(int(fixed or "9" * len(digits)))
        if not math.isclose(exact, value, rel_tol=1e-12):
            return value, rounded
        if exact.denominator == 1:
            return value, None
        whole, part = divmod(abs(exact), 1)
        return f"{'-' * (value < 0)}{whole} {part}" if mixed and whole else str(exact), None
    if "e" in symbols.lower() or not re.search("[#0?]", symbols):  # General, scientific or text
        return value, None
    if re.search(r"[#0?],+(?![#0?,])", symbols):
        return value, f"holds {value} but shows it in thousands"
    number = Decimal(repr(value)).scaleb(2 * ("%" in symbols)).normalize()
    places = len(re.findall("[#0?]", symbols.partition(".")[2]))
    if -int(number.as_tuple().exponent) > places:
        return value, rounded
    if "%" in symbols:
        return f"{number:f}%", None
    if not symbols.strip("0") and len(str(value)) < len(symbols):  # as for 007
        return str(value).zfill(len(symbols)), None
    return value, None


@lru_cache(maxsize=256)
def _symbols(code: str, section: int) -> str:
    """Without colours, padding and literal text. The second section is for negative numbers."""
    sections = _LITERAL.sub("", code).split(";")
    return sections[min(section, len(sections) - 1)]


def _number_formats(file: DataFile, title: str) -> dict[tuple[int, int], str] | None:
    """None for .xlsb, which has no library that reads formats, and for damaged styles."""
    read = _of_xls
    try:
        if zipfile.is_zipfile(file.path):
            with zipfile.ZipFile(file.path) as archive:
                read = _of_ods if "content.xml" in archive.namelist() else _of_xlsx
        return {cell: code for cell, code in read(file, title) if code != "General"}
    except Exception:  # each library has many kinds of its own
        return None


def _of_xlsx(file: DataFile, title: str) -> Iterator[_Coded]:
    with (
        file.path.open("rb") as stream,
        warnings.catch_warnings(action="ignore"),  # of features that it would not write back
        closing(openpyxl.load_workbook(stream, read_only=True, data_only=True)) as book,
    ):
        sheet = book[title]
        sheet.reset_dimensions()  # some programs state them wrongly
        for cells in sheet.iter_rows():
            for cell in cells:
                if cell.value is not None and not isinstance(cell.value, str):
                    yield (cell.row, cell.column), cell.number_format


def _of_xls(file: DataFile, title: str) -> Iterator[_Coded]:
    with xlrd.open_workbook(file.path, formatting_info=True, logfile=io.StringIO()) as book:
        sheet = book.sheet_by_name(title)
        for row in range(sheet.nrows):
            for column, cell in enumerate(sheet.row(row), 1):
                if cell.ctype in (xlrd.XL_CELL_NUMBER, xlrd.XL_CELL_DATE):
                    key = book.xf_list[cell.xf_index].format_key
                    yield (row + 1, column), book.format_map[key].format_str


def _of_ods(file: DataFile, title: str) -> Iterator[_Coded]:
    with zipfile.ZipFile(file.path) as archive, archive.open("content.xml") as content:
        is_wanted, row = False, 1
        for event, element in ElementTree.iterparse(content, ("start", "end")):
            if event == "start" and element.tag == f"{_TABLE}table":
                is_wanted = element.get(f"{_TABLE}name") == title
            elif event == "end" and element.tag == f"{_TABLE}table-row":
                if is_wanted:
                    rows = range(row, row := row + _repeats(element, "rows"))
                    for column, code in _of_ods_row(element):
                        yield from (((own, column), code) for own in rows)
                element.clear()


def _of_ods_row(row: ElementTree.Element) -> Iterator[tuple[int, str]]:
    """OpenDocument stores the text that a cell shows, from which a code follows."""
    column = 1
    for cell in row:
        columns = range(column, column := column + _repeats(cell, "columns"))
        kind = cell.get(f"{_OFFICE}value-type")
        shown = "".join("".join(line.itertext()) for line in cell.findall("{*}p")).strip()
        if kind == "percentage":
            code = re.sub(r"\d", "0", shown.replace(",", ".")) or "0%"
        elif kind == "float" and "/" in shown:
            code = re.sub(r"\d", "?", shown)
        elif kind == "float" and re.fullmatch(r"-?\d+([.,]\d\d?)?|0\d+", shown):
            code = re.sub(r"\d", "0", shown.replace(",", "."))
        elif kind == "date" and shown == cell.get(f"{_OFFICE}date-value"):
            code = "yyyy-mm-dd"
        else:
            continue
        yield from ((own, code) for own in columns)


def _repeats(element: ElementTree.Element, what: str) -> int:
    return int(element.get(f"{_TABLE}number-{what}-repeated", "1"))
