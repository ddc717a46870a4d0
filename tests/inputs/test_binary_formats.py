import datetime
import decimal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollmill.pipeline.errors import InputError

TABLE = [["id", "Prompt ", "answer"], ["007", "a", 4.0], [], [8, "b", 0.1 + 0.2]]
ROWS = [{"id": "007", "Prompt": "a", "answer": 4}, {"id": 8, "Prompt": "b", "answer": 0.3}]


def save_workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_table_is_found_among_notes_and_under_a_title(tmp_path, read):
    shifted = [[], [None, "Tasks"], *([None, *row] for row in TABLE)]
    notes = [["prompt", "what to ask"], ["answer", "what is right"]]
    rows = read(save_workbook(tmp_path / "t.xlsx", Notes=notes, Empty=[], Data=shifted))
    assert [row.fields for row in rows] == ROWS
    assert str(rows[0].get("answer")) == "4"
    assert [row.where for row in rows] == [f"t.xlsx, sheet 'Data', row {n}" for n in (4, 6)]


def test_several_tables_need_a_sheet(tmp_path, fields):
    path = save_workbook(tmp_path / "t.xlsx", Train=TABLE, Test=[["prompt", "id"], ["c", 9]])
    with pytest.raises(InputError, match=r"Train, Test.*`sheet`"):
        fields(path)
    with pytest.raises(InputError, match="no sheet 'dev'"):
        fields(path, sheet="dev")
    assert fields(path, sheet="test") == [{"prompt": "c", "id": 9}]


@pytest.mark.parametrize("name", ["t.csv", "t.xls"])
def test_a_renamed_workbook_is_read(name, tmp_path, fields):
    assert fields(save_workbook(tmp_path / name, Data=TABLE)) == ROWS


def test_parquet_values_become_json(tmp_path, read):
    row = {
        "prompt": [{"role": "user", "content": "a"}],
        "answer": decimal.Decimal("1.50"),
        "day": datetime.date(2026, 1, 2),
        "raw": b"text",
        "score": float("nan"),
    }
    pq.write_table(pa.Table.from_pylist([row] * 300), tmp_path / "t.parquet")
    last = read(tmp_path / "t.parquet")[-1]
    assert last.where == "t.parquet, row 300"
    assert last.fields == row | {
        "answer": "1.50",
        "day": "2026-01-02",
        "raw": "text",
        "score": None,
    }


def test_an_empty_parquet_shard_is_allowed_beside_full_ones(tmp_path, fields):
    table = pa.table({"prompt": ["a"]})
    pq.write_table(table.slice(0, 0), tmp_path / "0.parquet")
    with pytest.raises(InputError, match="has no rows"):
        fields(tmp_path)
    pq.write_table(table, tmp_path / "1.parquet")
    assert fields(tmp_path) == [{"prompt": "a"}]
