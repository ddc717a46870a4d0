"""Excel and OpenDocument workbooks."""

from collections.abc import Iterator

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.column_names import KnownColumns, column_key
from rollmill.pipeline.inputs.header import ROWS_SEARCHED, Cells
from rollmill.pipeline.inputs.records import DataFile, Record, Unreadable
from rollmill.pipeline.inputs.table import read_table
from rollmill.pipeline.inputs.workbook_cells import as_shown, number_formats
from rollmill.pipeline.inputs.workbook_size import refuse_oversized


def read_workbook(
    file: DataFile, known: KnownColumns, sheet: str | None
) -> Iterator[Record | Unreadable]:
    refuse_oversized(file)
    try:
        # From a stream the library goes by the content, not by a suffix that may be wrong.
        with file.path.open("rb") as stream, CalamineWorkbook.from_filelike(stream) as book:
            title = _find_sheet(book, sheet, file) if sheet else _choose_sheet(book, known, file)
            grid = book.get_sheet_by_name(title).to_python(skip_empty_area=False)
            place = file.name if len(book.sheet_names) == 1 else f"{file.name}, sheet {title!r}"
    except CalamineError as error:
        raise InputError(f"{file.name} cannot be read as a workbook: {error}") from error
    is_all_text = all(isinstance(value, str) for values in grid for value in values)
    formats = {} if is_all_text else number_formats(file, title)
    rows = (
        Cells(
            [as_shown(value, row, column, formats) for column, value in enumerate(values, 1)],
            f"{place}, row {row}",
        )
        for row, values in enumerate(grid, 1)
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
