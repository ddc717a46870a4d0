import csv
import gzip
import io
import json
from contextlib import suppress
from unittest.mock import patch

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs import delimited, json_rows, text_files
from rollmill.pipeline.inputs.rows import read_rows
from rollmill.pipeline.inputs.source import Source
from rollmill.pipeline.inputs.table import Cells
from support.strategies import json_values, soup

row_lists = st.lists(
    st.fixed_dictionaries({"prompt": st.text(), "answer": json_values()}), min_size=1, max_size=4
)
cells = soup("x", "7", " ", ",", ";", "\t", "|", '"', "\n", "é", "字", most=6).map("q{}".format)
tables = st.lists(
    st.fixed_dictionaries({"prompt": cells, "answer": cells.map("{}.".format)}),
    min_size=1,
    max_size=4,
)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")

    def read(name, content, **options):
        (folder / name).write_bytes(content)
        source = Source(path=str(folder / name), **options)
        return list(read_rows(source, lambda row: row.fields, expected=("prompt", "answer")))

    return read


def as_parquet(rows, **options):
    pq.write_table(pa.Table.from_pylist(rows), sink := io.BytesIO(), **options)
    return sink.getvalue()


def as_workbook(rows):
    book = openpyxl.Workbook()
    for values in [rows[0], *(map(row.get, rows[0]) for row in rows)]:
        book.active.append(list(values))
    book.save(sink := io.BytesIO())
    return sink.getvalue()


@given(row_lists, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]), st.booleans())
def test_json_lines_come_back(read, rows, encoding, packed):
    content = "\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows).encode(encoding)
    assert read("rows.jsonl", gzip.compress(content) if packed else content) == rows


@given(row_lists, st.sampled_from([None, 1]), st.booleans(), st.integers(1, 40))
def test_json_comes_back_wherever_the_window_ends(read, rows, indent, wrapped, window):
    content = json.dumps({"version": 1.5, "data": rows} if wrapped else rows, indent=indent)
    with patch.object(json_rows, "_WINDOW", window):
        assert read("rows.json", content.encode()) == rows


@given(tables, st.sampled_from(",;\t|"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
def test_what_the_csv_module_writes_comes_back(read, rows, delimiter, quoting):
    writer = csv.DictWriter(text := io.StringIO(), rows[0], delimiter=delimiter, quoting=quoting)
    writer.writeheader()
    writer.writerows(rows)
    assert read("rows.csv", text.getvalue().encode()) == rows


@given(st.lists(soup("a", ",", '"', '","', most=4).map("{}\n".format), max_size=8))
def test_a_stray_quote_costs_what_starting_again_at_the_next_line_would(text):
    expected, start = [], 0
    while start < len(text):
        reader = csv.reader(text[start:], strict=True)
        try:
            expected.append((f", line {start + 1}", next(reader)))
            start += reader.line_num
        except csv.Error:
            expected.append((f", line {start + 1}", None))
            start += 1
    rows = delimited._split(enumerate(text, 1), "", ",", padded=False)
    assert [(row.where, row.values if isinstance(row, Cells) else None) for row in rows] == expected


@settings(max_examples=25)
@given(tables, st.integers(1, 3))
def test_parquet_and_workbooks_come_back(read, rows, group_size):
    assert read("rows.parquet", as_parquet(rows, row_group_size=group_size)) == rows
    assert read("rows.xlsx", as_workbook(rows)) == rows


@given(st.lists(cells.map(lambda cell: " ".join(cell.split())), min_size=1))
def test_plain_text_comes_back(read, prompts):
    assert read("rows.txt", "\n".join(prompts).encode()) == [{"prompt": one} for one in prompts]


@given(soup("a", "é", "\udcff", "\n", most=30), st.integers(1, 8), st.integers(1, 4))
def test_lines_are_pythons_own_up_to_the_limit(text, limit, piece):
    expected = [None if len(line.rstrip("\n")) > limit else line for line in io.StringIO(text)]
    with (
        patch.object(text_files.limits, "ROW_CHARS", limit),
        patch.object(text_files, "_PIECE_CHARS", piece),
    ):
        assert list(text_files.numbered_lines(io.StringIO(text))) == list(enumerate(expected, 1))


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "txt"])
@given(
    soup(*'{}[]",:;\t\n\r\0 1', '"prompt"', "prompt", "sep=", "NaN", "\\ud800", "\ufeff").map(
        str.encode
    )
    | st.builds(
        bytes.__add__,
        st.sampled_from([b"", b"\xff\xfe", b"\x1f\x8b", b"\xff\xfe\0\0", b"PK\3\4", b"PAR1\x15"]),
        st.binary(),
    )
)
def test_any_bytes_give_storable_rows_or_our_own_error(read, suffix, content):
    with suppress(InputError):
        rows = read(f"any.{suffix}", content, skip_bad_rows=True)
        assert json.loads(json.dumps(rows, allow_nan=False, ensure_ascii=False).encode()) == rows


@pytest.mark.parametrize(("suffix", "write"), [("parquet", as_parquet), ("xlsx", as_workbook)])
def test_a_damaged_binary_file_gives_rows_or_our_own_error(read, suffix, write):
    sound = write([{"prompt": "Why?", "answer": "So."}] * 3)

    @given(st.integers(0, len(sound)), st.binary(min_size=1, max_size=4))
    def check(place, noise):
        with suppress(InputError):
            assert read(f"bad.{suffix}", sound[:place] + noise + sound[place + len(noise) :])

    check()
