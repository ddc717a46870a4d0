import csv
import gzip
import io
import random

import pytest

from rollmill.pipeline.errors import InputError

CLEAN = 'id,prompt,answer\n007,"Café, “2+2”?",4\n008,"Say ""hi""\nagain",1.50\n'
ROWS = [
    {"id": "007", "prompt": "Café, “2+2”?", "answer": "4"},
    {"id": "008", "prompt": 'Say "hi"\nagain', "answer": "1.50"},
]
SEMICOLONS = 'id;prompt;answer\n007;Café, “2+2”?;4\n008;"Say ""hi""\nagain";1.50\n'
SAVED_AS = {
    "clean": CLEAN,
    **{
        encoding: CLEAN.encode(encoding)
        for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
    },
    "gzip": gzip.compress(CLEAN.encode("utf-16"), mtime=0),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons": SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t"),
    "sep line": "sep=;\n" + SEMICOLONS,
    "padded": SEMICOLONS.replace(";", "; "),
    "title": '"Best" tasks, 2026\nPrompt\n\n' + SEMICOLONS,
    "export details": "Exported,today\nId,17\n\n" + CLEAN,
    "empty rows": "\n" * 60 + CLEAN.replace("4\n", "4\n\n  \n,,\n") + ",,\n",
    "trailing delimiter": CLEAN.replace("answer\n", "answer,\n").replace("4\n", "4,\n"),
    "repeated header": CLEAN.replace("4\n", "4\nid,prompt,answer\n"),
    "spaces in names": CLEAN.replace("id,prompt,answer", " id ,prompt , answer"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_as_people_save_it_gives_the_clean_rows(form, write, fields):
    assert fields(write("tasks.csv", SAVED_AS[form])) == ROWS


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_whatever_a_csv_writer_wrote_comes_back(delimiter, write, fields):
    rng = random.Random(0)
    rows = [
        {name: "".join(rng.choices(',;\t|"\n aé', k=6)) + "x" for name in ("prompt", "answer")}
        for _ in range(300)
    ]
    text = io.StringIO()
    writer = csv.DictWriter(text, ["prompt", "answer"], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    assert fields(write("tasks.csv", text.getvalue())) == rows


def test_lines_are_physical_lines(write, read):
    path = write("tasks.csv", "sep=,\nTitle\n\n" + CLEAN + "\n009,last,0\n")
    assert [row.where for row in read(path)] == [f"tasks.csv, line {n}" for n in (5, 6, 9)]


def test_a_title_is_passed_without_expected_names(write, fields):
    assert fields(write("tasks.csv", "My tasks\n\n" + SEMICOLONS), expected=()) == ROWS


def test_one_column_keeps_its_commas(write, fields):
    path = write("tasks.csv", 'prompt\nHello, world\n"One, two"\n')
    assert fields(path) == [{"prompt": "Hello, world"}, {"prompt": "One, two"}]


def test_unquoted_tsv_keeps_its_quotes(write, fields):
    path = write("tasks.tsv", 'prompt\tanswer\n"Hi" she said\t1\n"open\t2\n')
    assert [row["prompt"] for row in fields(path)] == ['"Hi" she said', '"open']


def test_a_large_cell_and_a_late_accent(write, fields):
    large = "x" * 3_000_000
    path = write("tasks.csv", f"prompt,answer\n{large},1\ncafé,2\n".encode("cp1252"))
    assert [row["prompt"] for row in fields(path)] == [large, "café"]


def test_unnamed_and_repeated_columns_are_kept(write, fields):
    assert fields(write("tasks.csv", ",prompt,note,note\n0,p,a,b\n")) == [
        {"column 1": "0", "prompt": "p", "note": "a", "note (column 4)": "b"}
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"a,b,c", "the header has 2 cells and this row has 3"),
        (b"a", "the header has 2 cells and this row has 1"),
        (b'"open,1', "a quote is not closed"),
        (b"a,#DIV/0!", "'answer' holds the spreadsheet error #DIV/0!"),
    ],
)
def test_a_broken_row_costs_only_itself(line, cause, write, read, fields):
    path = write("tasks.csv", "prompt,answer\nété,1\n".encode() + line + b"\nlast,2\n")
    with pytest.raises(InputError, match=f"tasks.csv, line 3: {cause}.*skip_bad_rows"):
        read(path)
    skipped = []
    assert [row["prompt"] for row in fields(path, skipped=skipped)] == ["été", "last"]
    assert len(skipped) == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b;c\n1,2;3\n", "delimiter could be ',' or ';'"),
        ("prompt,prompt\na,b\n", "two columns are named 'prompt'"),
        ("prompt,kind\nhello,x\nanswer,id\nbye,y\n", "line 1 and .* line 3 could be the header"),
        ("prompt,answer\na,1\nTotal,1\n", "line 3: it looks like a row of totals"),
    ],
)
def test_an_ambiguous_file_stops(content, message, write, read):
    with pytest.raises(InputError, match=message):
        read(write("tasks.csv", content))


def test_plain_text_is_one_prompt_a_line(write, read):
    rows = read(write("tasks.txt", "One, two \r\n\r\n007\r\n".encode("utf-16")))
    assert [(row.fields, row.where) for row in rows] == [
        ({"prompt": "One, two"}, "tasks.txt, line 1"),
        ({"prompt": "007"}, "tasks.txt, line 3"),
    ]


def test_excels_unicode_text_is_a_table(write, fields):
    assert fields(write("tasks.txt", SEMICOLONS.replace(";", "\t").encode("utf-16"))) == ROWS
