import gzip
import json
import tracemalloc
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollmill.pipeline import limits
from rollmill.pipeline.engines.openai import response
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs import text_files
from rollmill.pipeline.inputs.rows import read_rows
from rollmill.pipeline.inputs.source import Source
from rollmill.pipeline.recipe.files import parse_value, read_recipe
from support.paths import ROOT

WRITERS = {
    "jsonl": lambda rows: "".join(json.dumps(row) + "\n" for row in rows),
    "json": lambda rows: "[" + ",\n".join(map(json.dumps, rows)) + "]",
    "csv": lambda rows: "prompt,answer\n" + "".join(f'"{row["prompt"]}",1\n' for row in rows),
    "txt": lambda rows: "".join(row["prompt"] + "\n" for row in rows),
}


def write(path, *prompts, **options):
    rows = [{"prompt": prompt, "answer": "1"} for prompt in prompts]
    if (path := Path(path)).suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, **options)
    else:
        path.write_text(WRITERS[path.suffix[1:]](rows))
    return path


def prompts_in(path, **options):
    source = Source(path=str(path), **options)
    return list(read_rows(source, lambda row: row.get("prompt"), expected=["prompt", "answer"]))


def nest(levels):
    return "[" * levels + "]" * levels


@pytest.mark.parametrize(
    ("suffix", "place"),
    [("jsonl", "line 2"), ("json", "line 2"), ("csv", "line 3"), ("parquet", "row 2")],
)
def test_too_large_a_row_is_refused_by_file_row_and_limit(cli, monkeypatch, suffix, place):
    monkeypatch.setattr(limits, "ROW_CHARS", 2000)
    path = write(f"tasks.{suffix}", "a" * 1900, "b" * 2001, "c")
    message = cli("validate", "math", "--tasks", path, code=2).message
    assert f"tasks.{suffix}, {place}: it is larger than the limit for a row, 2,000" in message


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "txt", "parquet"])
def test_too_large_a_row_can_be_skipped(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(limits, "ROW_CHARS", 2000)
    path = write(tmp_path / f"tasks.{suffix}", "a", "b" * 4500, "c")
    assert prompts_in(path, skip_bad_rows=True) == ["a", "c"]


def test_the_lines_of_a_cell_count_together(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ROW_CHARS", 2000)
    with pytest.raises(InputError, match="line 3: it is larger than the limit for a row, 2,000"):
        prompts_in(write(tmp_path / "tasks.csv", "a", "b\n" * 1001))


def test_parquet_is_refused_by_its_footer_where_that_is_enough(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ROW_CHARS", 2000)
    path = write(tmp_path / "tasks.parquet", "a", "b", "c" * 9000, "d", row_group_size=2)
    with pytest.raises(InputError, match="rows 3 to 4: it is larger than the limit"):
        prompts_in(path)


def test_a_line_beyond_the_limit_is_never_held(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ROW_CHARS", 64 << 20)
    monkeypatch.setattr(text_files, "_HELD_BYTES", 1 << 20)
    path = tmp_path / "tasks.jsonl.gz"
    path.write_bytes(gzip.compress(b"a" * (1 << 20)) * ((limits.ROW_CHARS >> 20) + 1))
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=f"line 1: .* {limits.ROW_CHARS:,} characters"):
            prompts_in(path)
        assert tracemalloc.get_traced_memory()[1] < limits.ROW_CHARS / 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet"])
def test_a_row_of_tens_of_megabytes_is_read(tmp_path, suffix):
    prompt = "1 2 3 4 " * 5_000_000
    assert prompts_in(write(tmp_path / f"tasks.{suffix}", "a", prompt)) == ["a", prompt]


@pytest.mark.parametrize("levels", [limits.ROW_NESTING, 100_000])
@pytest.mark.parametrize("name", ["tasks.jsonl", "tasks.json"])
def test_too_deep_a_row_is_refused(cli, name, levels):
    Path(name).write_text(f'{{"prompt": "?", "answer": 1, "x": {nest(limits.ROW_NESTING - 1)}}}')
    assert prompts_in(name) == ["?"]
    Path(name).write_text(f'{{"prompt": "?", "answer": 1, "x": {nest(levels)}}}')
    message = cli("validate", "math", "--tasks", name, code=2).message
    assert f"{name}, line 1: it is nested too deeply: the limit is 200 levels" in message


@pytest.mark.parametrize("levels", [limits.ROW_NESTING + 1, 100_000])
def test_too_deep_a_cell_is_refused_but_a_prompt_may_be_brackets(cli, levels):
    Path("tasks.csv").write_text(f"prompt,input_output\nAdd.,{nest(levels)}\n")
    message = cli("validate", "code", "--tasks", "tasks.csv", code=2).message
    assert "line 2: `input_output` is nested too deeply: the limit is 200" in message
    Path("done.csv").write_text(f"prompt,answer,completion\n{nest(levels)},1,1\n")
    cli("score", "math", "--tasks", "done.csv", "--out", "run")


def test_a_workbook_with_a_far_cell_is_refused_before_it_is_laid_out(tmp_path, monkeypatch):
    book, path = openpyxl.Workbook(), tmp_path / "tasks.xlsx"
    book.active["A1"], book.active["A2"], book.active["XFD1048576"] = "prompt", "Why?", "stray"
    book.save(path)
    with pytest.raises(InputError, match=r"tasks\.xlsx .* XFD and row 1,048,576, and the limit"):
        prompts_in(path)
    monkeypatch.setattr(limits, "WORKBOOK_BYTES", 1000)
    with pytest.raises(InputError, match="limit for a workbook, 1,000 bytes"):
        prompts_in(path)


@pytest.mark.parametrize("command", [("score", "math", "--tasks"), ("import",)])
def test_too_long_a_supplied_reply_is_refused(cli, command):
    def line(reply):
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": reply}]
        group = {"tokens": [[1]], "masks": [[1]], "scores": [1], "messages": [turns]}
        row = {"prompt": "?", "answer": "1", "completion": reply}
        return json.dumps(group if command == ("import",) else row) + "\n"

    Path("rows.jsonl").write_text(line("a" * limits.REPLY_CHARS) + line("a" * 9_000_000))
    message = cli(*command, "rows.jsonl", "--out", "run", code=2).message
    assert "rows.jsonl, line 2: " in message
    assert "has 9,000,000 characters, and the limit is 8,388,608" in message


def test_an_empty_list_is_no_supplied_reply(cli):
    Path("rows.jsonl").write_text('{"prompt": "?", "answer": "1", "completion": []}')
    message = cli("score", "math", "--tasks", "rows.jsonl", code=2).message
    assert "line 1: its completion is not text" in message


def test_reasoning_counts_towards_a_replys_length():
    message = {"content": "1", "reasoning": "a" * limits.REPLY_CHARS}
    assert response._sample({"message": message}, "", False).status == "reply_too_long"


def multiplying(first, form):
    rest = (f"a{n}: &a{n} " + form.format(", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 30))
    return "\n".join([f"a0: &a0 {first}", *rest])


RECIPES = {
    "size": ("#" * limits.RECIPE_BYTES, "limit for a recipe, 4,194,304 bytes"),
    "depth": (f"x: {nest(100_000)}", "line 2: it is nested too deeply: the limit is 50"),
    "aliases": (multiplying("[1]", "[{}]"), "limit of 250,000 keys and values"),
    "merges": (multiplying("{k: 1}", "{{<<: [{}]}}"), "limit of 250,000 keys and values"),
    "long aliases": (multiplying("x" * 9000, "[{}]"), "limit of 4,194,304 characters"),
    "deep aliases": (f"a: &a {nest(49)}\nb: [*a]", "line 3: it is nested too deeply"),
    "circle": ("x: &x [*x]", "line 2: the alias *x holds itself"),
}


@pytest.mark.parametrize("kind", RECIPES)
def test_a_recipe_beyond_a_limit_is_refused(cli, kind):
    text, cause = RECIPES[kind]
    Path("mine.yaml").write_text(f"extends: math\n{text}")
    message = cli("validate", "mine.yaml", code=2).message
    assert "mine.yaml" in message and cause in message


def test_too_long_a_chain_of_recipes_is_refused(cli):
    Path("0.yaml").write_text("seed: 7\nsmall: 1")
    for number in range(1, limits.RECIPE_PARENTS + 2):
        Path(f"{number}.yaml").write_text(f"extends: {number - 1}.yaml\nenv: math")
    assert read_recipe("50.yaml", small=False)["seed"] == 7
    message = cli("validate", "51.yaml", code=2).message
    assert "51.yaml extends too long a chain of recipes: the limit is 50" in message


SETTINGS = {
    "depth": (f"policy.extra_body={nest(5000)}", "the limit is 50 levels"),
    "aliases": ("x={" + multiplying("[1]", "[{}]").replace("\n", ", ") + "}", "250,000"),
    "size": ("x=" + "a" * (limits.RECIPE_BYTES + 1), "4,194,304 characters"),
}


@pytest.mark.parametrize("kind", SETTINGS)
def test_a_setting_beyond_a_limit_is_refused(cli, kind):
    setting, cause = SETTINGS[kind]
    assert parse_value(nest(limits.RECIPE_NESTING)) == json.loads(nest(limits.RECIPE_NESTING))
    assert cause in cli("validate", "math", "--set", setting, code=2).message


def test_a_settings_name_counts_towards_its_depth(cli):
    message = cli("validate", "math", "--set", "a." * 5000 + "b=1", code=2).message
    assert "the limit is 50 levels" in message


def test_the_manual_gives_every_limit():
    manual = (ROOT / "docs" / "input-files.md").read_text()
    for name, value in vars(limits).items():
        if name.isupper():
            assert f"| {value:,} " in manual, name
