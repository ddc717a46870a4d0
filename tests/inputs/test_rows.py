import gzip
import subprocess
import sys

import pydantic
import pytest

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.locations import HubDataset, locate
from rollmill.pipeline.inputs.rows import BadRowError, Row, fingerprint, read_rows
from rollmill.pipeline.inputs.source import Source


def parse_answer(row):
    if (answer := row.get("answer")) is None:
        raise BadRowError("it has no answer")
    return answer


def test_a_string_is_a_source_and_unknown_keys_are_refused():
    assert Source.model_validate("a.csv") == Source(path="a.csv")
    with pytest.raises(pydantic.ValidationError, match="spilt"):
        Source.model_validate({"path": "a/b", "spilt": "test"})


def test_get_ignores_spelling_and_blanks():
    row = Row({"Difficulty Level": 0, "prompt": " ", "text": None, "Question": "q"}, "here")
    assert row.get("DifficultyLevel") == row.get("difficulty-level") == 0
    assert row.get("prompt", "text", "question") == "q"
    assert row.column("prompt", "question") == "Question"
    assert row.get("answer") is None


def test_get_does_not_choose_between_lookalike_columns():
    row = Row({"Answer": "1", "ANSWER": "2"}, "here")
    assert row.get("ANSWER") == "2"
    with pytest.raises(BadRowError, match="'Answer' or 'ANSWER'"):
        row.get("answer")


def test_a_mapped_column_wins_and_has_no_fallback(write, read):
    rows = read(write("t.csv", "answer,Gold Label\nx,1\ny,\n"), columns={"solution": "gold_label"})
    assert [row.get("answer", "solution") for row in rows] == ["1", None]


def test_a_mapped_column_must_be_in_some_row(write, read):
    path = write("t.jsonl", '{"q": "a"}\n{"q": "b", "gold": 1}\n')
    assert [row.get("answer") for row in read(path, columns={"answer": "gold"})] == [None, 1]
    with pytest.raises(InputError, match=r"no column 'glod'.*It has: 'q', 'gold'"):
        read(path, columns={"answer": "glod"}, skipped=[])


def test_a_refused_row_stops_or_is_skipped(write):
    path = str(write("t.csv", "prompt,answer\na,1\nb,\nc,3\n"))
    rows = read_rows(Source(path=path), parse_answer)
    assert next(rows) == "1"
    with pytest.raises(InputError, match=r"^t.csv, line 3: it has no answer\..*`skip_bad_rows`"):
        next(rows)
    skipped = []
    source = Source(path=path, skip_bad_rows=True)
    assert list(read_rows(source, parse_answer, on_skip=skipped.append)) == ["1", "3"]
    assert skipped == ["t.csv, line 3: it has no answer."]


def test_skipping_every_row_is_an_error_that_shows_the_columns(write):
    source = Source(path=str(write("t.csv", "q,a\nx,1\n")), skip_bad_rows=True)
    with pytest.raises(InputError, match=r"Every row.*line 2.*columns are 'q', 'a'"):
        list(read_rows(source, parse_answer, expected=["answer"]))


def test_a_fault_in_parse_is_not_blamed_on_the_file(write):
    def parse(row):
        raise OSError("ours")

    with pytest.raises(OSError, match="ours"):
        list(read_rows(Source(path=str(write("t.txt", "a"))), parse))


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("t.csv", "", {}, "is empty"),
        ("t.csv", "prompt,answer\n", {}, "has no rows"),
        ("t.json", "[]", {}, "has no rows"),
        ("t.jsonl", "\n\n", {}, "has no rows"),
        ("t.docx", "x", {}, "no known format"),
        ("t.parquet", "not parquet", {}, "cannot be read as Parquet"),
        ("t.xlsx", b"PK\x03\x04cut", {}, "cannot be read as a workbook"),
        ("t.jsonl.gz", gzip.compress(b"{}\n" * 99, mtime=0)[:-9], {}, "cannot be read"),
        ("t.jsonl", "version https://git-lfs.github.com/spec/v1\n", {}, "Git LFS pointer"),
        *(
            ("t.csv", "prompt\na\n", {option: "x"}, f"`{option}` is for")
            for option in ("sheet", "config", "revision")
        ),
        ("t.csv", "prompt\na\n", {"split": "x"}, "`split` is 'x', but .* has no splits"),
    ],
)
def test_an_unusable_source_names_the_cause(name, content, options, message, write, read):
    with pytest.raises(InputError, match=message):
        read(write(name, content), **options)


@pytest.mark.parametrize(
    ("name", "message"),
    [("gone.csv", "does not exist"), ("*.csv", "No data file matches"), ("", "no data files")],
)
def test_a_missing_source_names_the_cause(name, message, tmp_path, read):
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


def test_folders_and_globs_are_sorted_and_pass_over_clutter(tmp_path, write, read):
    write("b/2.jsonl", '{"prompt": "two"}')
    write("a [1].csv", "prompt\none\n")
    for clutter in ("README.txt", "card.md", ".cache/x.json", "~$open.xlsx", "._a.csv"):
        write(clutter, "clutter")
    assert [row.where for row in read(tmp_path)] == ["a [1].csv, line 2", "b/2.jsonl, line 1"]
    assert [row.get("prompt") for row in read(tmp_path / "**/*.*l")] == ["two"]
    assert [row.get("prompt") for row in read(tmp_path / "a [1].csv")] == ["one"]
    write("notes.txt", "remember")
    with pytest.raises(InputError, match=r"notes\.txt, which could be prompts or notes"):
        read(tmp_path)


def test_a_bare_name_is_on_the_hub_only_if_it_is_not_local(tmp_path, write, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert locate(Source(path="me/sums-v1.5")) == HubDataset("me/sums-v1.5")
    with pytest.raises(InputError, match="does not exist"):
        locate(Source(path="me/sums.jsonl.gz"))
    write("me/sums/a.txt", "a")
    assert [file.name for file in locate(Source(path="me/sums"))] == ["a.txt"]
    assert locate(Source(path="hf://datasets/me/sums")) == HubDataset("me/sums")


def test_the_fingerprint_follows_content_not_place(write):
    def of(path, **options):
        return fingerprint(Source(path=str(path), **options))

    path = write("here/a.txt", "one\n")
    assert of(path) == of(path.parent) == of(write("there/b.txt.gz", gzip.compress(b"one\n")))
    assert of(path) != of(write("other.txt", "two\n"))
    assert of(path, sheet="a") != of(path, sheet="b")


def test_reading_csv_loads_no_heavy_library(write):
    script = (
        "import sys; from rollmill.pipeline.inputs.rows import Source, read_rows;"
        "list(read_rows(Source(path=sys.argv[1]), str));"
        "print({'datasets', 'huggingface_hub', 'python_calamine'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, write("t.csv", "prompt\na\n")]
    assert subprocess.check_output(command, text=True).strip() == "set()"
