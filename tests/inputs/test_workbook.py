import datetime
import zipfile

import openpyxl
import pytest

from rollmill.pipeline.errors import InputError
from support.paths import FIXTURES

SHOWN = [
    (0.5, "0%", "50%"),
    (0.07, "0%", "7%"),
    (1, "0%", "100%"),
    (-0.125, "0.00%", "-12.5%"),
    (1 / 3, "# ?/?", "1/3"),
    (-1.5, "# ??/??", "-1 1/2"),
    (1.5, "?/?", "3/2"),
    (0.375, "# ?/8", "3/8"),
    (7, "000", "007"),
    (12, '0"%"', 12),
    (1234.5, '#,##0.00 "€";[Red]-#,##0.00', 1234.5),
    (1.2345e-12, "0.00E+00", 1.2345e-12),
    (1 / 3, "General", 0.333333333333333),
    (datetime.date(1969, 7, 20), "yyyy-mm-dd", "1969-07-20"),
]
DOUBTFUL = [
    (datetime.date(2026, 1, 2), "d-mmm", "is the date 2026-01-02"),
    (datetime.time(3, 4), "h:mm", "is the time 03:04"),
    (datetime.timedelta(hours=25, minutes=1), "[h]:mm", "is the time"),
    (0.125, "0%", "holds 0.125 but shows it rounded"),
    (0.123, "# ?/?", "holds 0.123 but shows it rounded"),
    (10 / 3, "0.00", "holds 3.33333333333333 but shows it rounded"),
]


def save(path, cells, column="answer"):
    book = openpyxl.Workbook()
    book.active.append([])
    book.active.append([None, "prompt", column])
    for row, (value, code, _) in enumerate(cells, 3):
        book.active.append([None, "q", value])
        book.active.cell(row, 3).number_format = code
    book.save(path)
    return path


@pytest.mark.parametrize("suffix", ["xlsx", "xls", "ods"])
def test_a_cell_is_what_it_shows_or_is_refused_by_address(suffix, tmp_path, fields):
    # The other two are what LibreOffice saves this one as.
    made = save(tmp_path / "formats.xlsx", SHOWN + DOUBTFUL)
    path, skipped = made if suffix == "xlsx" else FIXTURES / f"formats.{suffix}", []
    assert [row["answer"] for row in fields(path, skipped=skipped)] == [c[2] for c in SHOWN]
    for row, (problem, cell) in enumerate(zip(skipped, DOUBTFUL, strict=True), 3 + len(SHOWN)):
        assert f"'answer', in cell C{row}, {cell[2]}" in problem


def test_a_date_is_no_fault_until_its_column_is_read(tmp_path, read):
    [row] = read(save(tmp_path / "t.xlsx", DOUBTFUL[:1], column="added"))
    assert row.fields == {"prompt": "q", "added": "2026-01-02"}
    with pytest.raises(InputError, match="'added', in cell C3, is the date"):
        row.get("added")


def test_a_fraction_of_one_is_refused_where_formats_cannot_be_read(tmp_path, fields):
    whole = save(tmp_path / "whole.xlsx", [(4, "0", 4), *SHOWN[:1]])
    with zipfile.ZipFile(whole) as given, zipfile.ZipFile(tmp_path / "t.xlsx", "w") as odd:
        for name in given.namelist():
            odd.writestr(name, given.read(name).replace(b'"gray125"', b'"unheard-of"'))
    with pytest.raises(InputError, match=r"cell C4, holds 0\.5, .* percentage"):
        fields(tmp_path / "t.xlsx")
