"""`export --format table` and `--format tasks`: the user's own table, back."""

import csv
import datetime as dt
import json
import math
import re
import uuid
from decimal import Decimal
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from aiohttp import web
from python_calamine import CalamineWorkbook

from rollmill.pipeline.datasets.export import workbook
from support.runs import read
from support.scripted_server import error


def write_lines(rows, name="in.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def lines_of(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


@pytest.fixture
def generate(cli, server, on_server):
    server.reply = lambda prompt, rng: f"<think>hm</think>\n\nabout {prompt}"

    def run(tasks, *flags, recipe="prompts", out="run", code=0):
        return cli(
            "generate", recipe, *on_server[1:], "--tasks", tasks, *flags, "--out", out, code=code
        )

    return run


@pytest.fixture
def export(cli):
    def run(out, *flags, format="table", runs=("run",), code=0):
        return cli(
            "export", *runs, "--format", format, "--out", out, "--overwrite", *flags, code=code
        )

    return run


def test_parquet_comes_back_equal_also_after_curate_and_rescore(cli, generate, export):
    moment = dt.datetime(2024, 3, 31, 1, 30, 0, 123456, tzinfo=dt.UTC)
    inner = pa.struct({"on": pa.date32(), "raw": pa.binary(), "x": pa.list_(pa.float32())})
    columns = {
        "zip": (["007", "", None], pa.large_string()),
        "day": ([dt.date(1, 1, 1), None, dt.date(2024, 2, 29)], pa.date32()),
        "prompt": (["a", "b" * 40_000, "a"], pa.string()),
        "at": ([moment, None, moment], pa.timestamp("us", "Europe/Berlin")),
        "ns": ([1_700_000_000_123_456_789, 0, None], pa.timestamp("ns", "America/Lima")),
        "naive": ([1_700_000_000_123_456_789, 10**9, None], pa.timestamp("ns")),
        "took": ([1, -(10**12), None], pa.duration("ms")),
        "clock": ([dt.time(1, 2, 3, 4), None, dt.time()], pa.time64("us")),
        "price": ([Decimal("1.10"), Decimal(10) ** 25, None], pa.decimal128(38, 2)),
        "big": ([2**63 - 1, -(2**53) - 1, None], pa.int64()),
        "huge": ([2**64 - 1, 0, None], pa.uint64()),
        "raw": ([b"\xff\x00", b"/wA=", b""], pa.binary()),
        "tags": ([["a", None], [], None], pa.list_(pa.string())),
        "inner": ([{"on": moment.date(), "raw": b"a", "x": [math.inf, 0.1]}, None, {}], inner),
        "map": ([[(1, "a")], [], None], pa.map_(pa.int8(), pa.string())),
        "kind": (["x", "y", "x"], pa.dictionary(pa.int32(), pa.string())),
        "key": ([uuid.UUID(int=5).bytes, None, None], pa.uuid()),
        "never": ([None] * 3, pa.int64()),
        "$rollmill": ([1.0, 2.0, 3.0], pa.float64()),
        "real": ([math.nan, None, -math.inf], pa.float64()),
    }
    pq.write_table(pa.table({name: pa.array(*own) for name, own in columns.items()}), "in.parquet")
    given = pq.read_table("in.parquet")
    generate("in.parquet")
    cli("rescore", "run", "--out", "rescored")
    cli("curate", "rescored", "--cut-off", "--out", "curated")
    for run in ("run", "curated"):
        export("out.parquet", runs=[run])
        back = pq.read_table("out.parquet")
        assert back.column_names == [*columns, "completion"]
        assert back.drop_columns("completion").schema == given.schema
        assert back.drop_columns(["completion", "real"]).equals(given.drop_columns("real"))
        assert str(back["real"].to_pylist()) == "[nan, None, -inf]"
        assert back["completion"].to_pylist() == [f"about {own}" for own in columns["prompt"][0]]
    export("out.jsonl", "--where", "day > '2000-01-01' OR price = 1.10")
    first, last = lines_of("out.jsonl")
    assert (first["price"], first["raw"], last["day"]) == ("1.10", "/wA=", "2024-02-29")
    export("out.xlsx", "--where", "big > 0")
    [names, cells] = openpyxl.load_workbook("out.xlsx").active.values
    assert (
        dict(zip(names, cells, strict=True)).items()
        >= {
            "big": str(2**63 - 1),
            "price": 1.1,
            "at": "2024-03-31T03:30:00.123456+02:00",
            "day": "0001-01-01",
        }.items()
    )
    assert "'prompt' in row 2 has 40,000 characters" in export("long.xlsx", code=2).message
    assert not list(Path().glob("*long*"))


def test_json_rows_lose_nothing_and_mixed_columns_are_read_back_from_parquet(generate, export):
    rows = [
        {"prompt": "a", "n": 1, "any": 4, "doc": {"x": 1}, "same": {"x": [1]}},
        {"prompt": "b", "n": 2.5, "any": "4", "doc": {"y": None}, "late": 10**30},
        {"prompt": "c", "n": None, "any": [True], "doc": {}, "same": {"x": []}, "late": 1},
    ]
    generate(write_lines(rows))
    export("out.jsonl")
    expected = [row | {"completion": f"about {row['prompt']}"} for row in rows]
    assert Path("out.jsonl").read_text() == Path(write_lines(expected, "want.jsonl")).read_text()

    export("out.parquet")
    back = pq.read_table("out.parquet")
    assert back.column_names == ["prompt", "n", "any", "doc", "same", "late", "completion"]
    assert back["n"].to_pylist() == [1, 2.5, None]
    assert back["same"].to_pylist() == [{"x": [1]}, None, {"x": []}]
    generate("out.parquet", out="again")
    warned = export("again.jsonl", "--columns", "reasoning", runs=["again"]).err
    assert "'completion_2'" in warned
    for row, again in zip(expected, lines_of("again.jsonl"), strict=True):
        assert again.items() >= row.items()
        assert (again["completion_2"], again["reasoning"]) == (row["completion"], "hm")
    export("kept.jsonl", "--thinking", "keep", "--where", "\"any\" = '4' AND late IS NULL")
    assert [row["completion"] for row in lines_of("kept.jsonl")] == ["<think>hm</think>\n\nabout a"]


TEXTS = ["007", "=1+1", "- one", "'=x", "-3.5", "@me", "#N/A", ' a\n"b", é ', "\x0b_x0041_", "1e5"]
TEXTS += ["-2,5", "-1.234,5", "-5%", "-"]


def test_text_stays_text_in_spreadsheets_and_comes_back_whole_as_tasks(generate, export):
    with Path("in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["prompt", "=note"], *enumerate(TEXTS)])
    generate("in.csv")

    def notes(name):
        with Path(name).open(newline="") as file:
            return [row[1] for row in csv.reader(file)]

    assert "5 cells begin like a formula" in export("out.csv").err
    changed = [own for own in notes("out.csv") if own not in TEXTS]
    assert changed == ["'=note", "'=1+1", "'- one", "''=x", "'@me"]
    export("out.csv", "--verbatim")
    assert notes("out.csv") == ["=note", *TEXTS]
    export("out.xlsx")
    assert {cell.data_type for cell in openpyxl.load_workbook("out.xlsx").active["B"]} == {"s"}
    cells = CalamineWorkbook.from_path("out.xlsx").get_sheet_by_index(0).to_python()
    assert [row[1] for row in cells] == ["=note", *TEXTS]

    export("tasks.csv", format="tasks")
    generate("tasks.csv", out="again")
    export("again.jsonl", runs=["again"])
    assert [row["=note"] for row in lines_of("again.jsonl")] == TEXTS


def test_a_sheet_keeps_its_dates_numbers_and_formats(generate, export, monkeypatch):
    book = openpyxl.Workbook()
    rows = [
        ("prompt", "day", "at", "n", "share", "answer", "odd"),
        ("a", dt.datetime(2024, 1, 2), dt.datetime(2024, 1, 2, 3, 4), 1, 0.5, 0.25, True),
        ("b", None, dt.datetime(2024, 5, 6), None, 0.125, 2, dt.time(1, 2)),
    ]
    for row in rows:
        book.active.append(row)
    for cell, code in {"B2": "dd.mm.yyyy", "E2": "0%", "E3": "0%", "F2": "?/?"}.items():
        book.active[cell].number_format = code
    book.save("in.xlsx")
    generate("in.xlsx")
    export("out.xlsx")
    sheet = openpyxl.load_workbook("out.xlsx").active
    assert [row[:-1] for row in sheet.values] == rows
    assert [sheet[cell].number_format for cell in ("B2", "E2", "F2")] == ["dd.mm.yyyy", "0%", "?/?"]
    export("out.parquet")
    back = pq.read_table("out.parquet").to_pydict()
    assert (back["day"], back["at"]) == ([dt.date(2024, 1, 2), None], [rows[1][2], rows[2][2]])
    assert (back["n"], back["share"]) == ([1, None], [0.5, 0.125])
    export("tasks.jsonl", format="tasks")
    assert [row["answer"] for row in lines_of("tasks.jsonl")] == ["1/4", 2]

    monkeypatch.setattr(workbook, "MOST_ROWS", 2)
    assert "too many rows" in export("more.xlsx", code=2).message


def test_every_row_is_in_the_table_once_or_is_counted(cli, server, generate, export):
    async def refuse(request, body):
        return error(500, "down") if body["messages"][-1]["content"] in failing else None

    failing, server.intercept = {"1", "4"}, refuse
    tasks = write_lines([{"prompt": str(n), "status": "mine"} for n in range(6)])
    generate(tasks, "--set", "policy.retries=0", code=3)
    assert "2 rows failed" in export("out.jsonl").err
    assert [
        (row["status"], row["status_2"], row["completion"]) for row in lines_of("out.jsonl")
    ] == [
        ("mine", "request_failed", None) if n in "14" else ("mine", "ok", f"about {n}")
        for n in "012345"
    ]
    assert export("out.jsonl", "--where", "passed", "--json").json()["left_out"] == {"where": 2}

    failing.clear()
    generate(tasks)
    done = export("out.jsonl", "--json").json()
    assert (done["left_out"], done["unsampled"]) == ({"made_again": 2}, 0)
    assert [list(row.values()) for row in lines_of("out.jsonl")] == [
        [n, "mine", f"about {n}"] for n in "012345"
    ]
    cli("curate", "run", "--where", "completion NOT LIKE '%3'", "--out", "curated")
    assert export("out.jsonl", "--json", runs=["curated"]).json()["left_out"]["removed"] == 1
    export("out.jsonl", "--with-removed", runs=["curated"])
    assert [row["removed"] for row in lines_of("out.jsonl")] == [n == 3 for n in range(6)]


def test_a_reply_that_was_cut_off_says_so_until_it_is_made_again(server, generate, export):
    async def cut_off(request, body):
        choice = {"index": 0, "message": {"content": "<think>hm"}, "finish_reason": "length"}
        return web.json_response({"choices": [choice]})

    server.intercept, tasks = cut_off, write_lines([{"prompt": "a"}])
    generate(tasks)
    export("out.jsonl")
    assert lines_of("out.jsonl") == [{"prompt": "a", "completion": "", "status": "cut_off"}]
    server.intercept = None
    generate(tasks, "--set", "sampling.max_tokens=9000")
    export("out.jsonl")
    assert lines_of("out.jsonl") == [{"prompt": "a", "completion": "about a"}]


def test_rows_that_were_not_sampled_are_counted(generate, export):
    tasks = write_lines([{"prompt": str(n)} for n in range(6)])
    generate(tasks, "--groups", 1)
    assert "5 rows of the task file are not in" in export("out.jsonl").err


def test_fields_are_typed_columns_and_a_list_gives_a_row_an_item(server, generate, export):
    item = {"type": "object", "properties": {"prompt": {"type": "string"}, "n": {"type": "number"}}}
    properties = {
        "items": {"type": "array", "items": {"$ref": "#/$defs/Item"}},
        "due": {"anyOf": [{"type": "string", "format": "date"}, {"type": "null"}]},
        "never": {"type": ["integer", "null"]},
    }
    schema = {"type": "object", "properties": properties, "$defs": {"Item": item}}
    Path("schema.json").write_text(json.dumps(schema))

    def reply(prompt, rng):
        items = [{"prompt": f"q{n}", "n": n} for n in range(int(re.search(r"#(\d)", prompt)[1]))]
        return json.dumps({"due": "2024-01-02", "never": None, "items": items})

    server.reply = reply
    generate(write_lines([{"prompt": f"#{own}"} for own in "201"]), "--schema", "schema.json")
    export("out.parquet", "--where", "len(items) > 0 AND year(due) = 2024")
    back = pq.read_table("out.parquet")
    assert back.column_names == ["prompt", "completion", "items", "due", "never"]
    assert back.schema.types[3:] == [pa.date32(), pa.int64()]
    assert back["items"].to_pylist()[1] == [{"prompt": "q0", "n": 0.0}]

    done = export("out.parquet", "--explode", "items", "--json").json()
    back = pq.read_table("out.parquet")
    assert back.column_names == ["prompt", "completion", "prompt_2", "n", "due", "never"]
    assert back["prompt"].to_pylist() == ["#2", "#2", "#1"]
    assert back["prompt_2"].to_pylist() == ["q0", "q1", "q0"]
    assert (back["n"].type, done["left_out"]) == (pa.float64(), {"no_items": 1})
    export("out.jsonl", "--explode", "items", "--where", "n = 1")
    assert [row["prompt_2"] for row in lines_of("out.jsonl")] == ["q1"]
    assert "needs a list" in export("out.csv", "--explode", "due", code=2).message
    assert "It has: 'items'" in export("out.csv", "--explode", "item", code=2).message


@pytest.fixture
def scored(cli):
    """Four answers to each of five sums, of which sum n has n right. Rows differ in `writer`."""
    rows = [
        {
            "problem": f"{n}+0?",
            "answer": n,
            "writer": f"m{k}",
            "completion": rf"\boxed{{{n if k < n else 9}}}",
        }
        for k in range(4)
        for n in range(5)
    ]
    cli("score", "math", "--tasks", write_lines(rows), "--out", "run")
    return rows


def test_the_middle_tasks_are_a_task_file_at_once(server, scored, generate, export):
    server.reply = lambda prompt, rng: r"\boxed{2}"
    for kind in ("jsonl", "parquet", "csv", "xlsx"):
        export(f"mid.{kind}", "--where", "pass_rate BETWEEN 0.1 AND 0.6", format="tasks")
        generate(f"mid.{kind}", "--group-size", 2, recipe="math", out=kind)
        export("out.jsonl", format="tasks", runs=[kind])
        assert [list(map(str, row.values())) for row in lines_of("out.jsonl")] == [
            ["1+0?", "1", "m0", "4", "0.25", "2", "0.0"],
            ["2+0?", "2", "m0", "4", "0.5", "2", "1.0"],
        ]
    refusal = export("x.csv", "--where", "pass_rate > 0", format="tasks", runs=["csv"], code=2)
    assert "columns.pass_rate or run.pass_rate" in refusal.message


def test_scored_rows_keep_their_own_columns_and_where_serves_every_format(cli, scored, export):
    export("out.jsonl")
    assert lines_of("out.jsonl") == [
        row | {"score": float("9" not in row["completion"])} for row in scored
    ]
    where = ("--where", "writer = 'm1'", "--where", "pass_rate < 1 AND rollouts.status = 'ok'")
    export("sft.jsonl", *where, format="sft")
    assert [row["messages"][-1]["content"] for row in lines_of("sft.jsonl")] == [
        r"\boxed{2}",
        r"\boxed{3}",
    ]
    export("grpo.jsonl", "--where", "answer >= 3", "--all-groups", format="grpo")
    assert [row["answer"] for row in lines_of("grpo.jsonl")] == ["3", "4"]

    cli("curate", "run", "--where", "correct", "--out", "curated")
    cli("publish", "curated", "me/data", "--dry-run", "published")
    for run in ("curated", "published"):
        export("out.jsonl", format="tasks", runs=[run])
        assert [row["pass_rate"] for row in lines_of("out.jsonl")] == [0.25, 0.5, 0.75, 1]

    export("out.jsonl", "--validation", 0.5)
    train, other = (
        [row["problem"] for row in lines_of(f"out{own}.jsonl")] for own in ("", ".validation")
    )
    assert len(train + other) == 20
    assert not set(train) & set(other)

    for condition, cause in {
        "nope = 1": "The columns include 'problem'",
        "problem > 1": "NAME::DOUBLE",
        "answer + 1": "must be true or false",
        "true; SELECT 1": "not one SQL expression",
        "false": "20 that do not meet --where",
    }.items():
        assert cause in export("bad.csv", "--where", condition, code=2).message
    assert "for --format table and tasks" in export("sft.csv", format="sft", code=2).message


def test_curate_and_export_choose_the_same_rows(cli, scored, export):
    conditions = [
        "passed AND writer <> 'm0' AND share_passed < 1 -- not the easiest",
        "columns.answer > avg(columns.answer) OVER () AND samples < (SELECT count(*) FROM tasks)",
    ]
    where = [f"--where={own}" for own in conditions]
    cli("curate", "run", *where, "--out", "curated")
    export("out.jsonl", *where)
    chosen = [row["row_number"] for row in read("curated") if not row["removed"]]
    assert lines_of("out.jsonl") == [scored[n - 1] | {"score": 1} for n in chosen]
    assert chosen == [9, 14]


def test_a_scored_reply_that_was_cut_off_gives_way_to_its_next_try(cli, server, generate, export):
    async def cut_off(request, body):
        choice = {"index": 0, "message": {"content": "hm"}, "finish_reason": "length"}
        return web.json_response({"choices": [choice]})

    server.intercept, tasks = cut_off, write_lines([{"prompt": "a", "answer": "about a"}])
    generate(tasks, "--reward", "exact_match")
    server.intercept = None
    generate(tasks, "--reward", "exact_match", "--set", "sampling.max_tokens=9000")
    export("out.jsonl", format="tasks")
    assert [(own["samples"], own["pass_rate"]) for own in lines_of("out.jsonl")] == [(1, 1)]
    assert cli("curate", "run", "--min-pass-rate", 1, "--out", "easy", "--json").json()["kept"] == 1


def test_errors_are_no_samples(cli, export):
    Path("flaky.py").write_text("def reward(completion):\n    return 1 / float(completion) == 1\n")
    answers = {"a": "1022", "b": "00", "c": "11"}
    rows = [{"prompt": p, "completion": own} for p, all in answers.items() for own in all]
    Path("r.yaml").write_text(
        "env: {name: rewards, rewards: [flaky.py:reward]}\npolicy: {model: m}"
    )
    cli("score", "r.yaml", "--tasks", write_lines(rows), "--out", "run")
    assert "1 tasks have no pass rate" in export("out.jsonl", format="tasks").err
    assert [list(row.values()) for row in lines_of("out.jsonl")] == [
        ["a", 3, pytest.approx(1 / 3)],
        ["b", 0, None],
        ["c", 2, 1.0],
    ]


def test_each_task_has_the_rate_of_the_last_policy(server, generate, export):
    tasks = write_lines([{"problem": f"{n}+0?", "answer": 1} for n in range(2)])
    for out, model, answer, groups in (
        ("run", "old", 1, 2),
        ("same", "old", 2, 2),
        ("later", "new", 2, 1),
    ):
        server.model, server.reply = model, lambda prompt, rng, own=answer: rf"\boxed{{{own}}}"
        generate(
            tasks, "--model", model, "--groups", groups, "--group-size", 2, recipe="math", out=out
        )
    assert "2 policies" in export("out.jsonl", format="tasks", runs=["run", "same", "later"]).err
    assert sorted((row["samples"], row["pass_rate"]) for row in lines_of("out.jsonl")) == [
        (2, 0),
        (4, 0.5),
    ]
    assert len({row["policy"] for row in lines_of("out.jsonl")}) == 2


def test_generated_tasks_and_format_1_give_tables_too(cli, on_server, export):
    cli("generate", *on_server, "--groups", 3, "--group-size", 2, "--out", "run")
    export("tasks.jsonl", format="tasks")
    cli("generate", *on_server, "--tasks", "tasks.jsonl", "--group-size", 2, "--out", "again")
    first, again = (
        {(str(own["task_prompt"]), own["answer"]) for own in read(run, "tasks")}
        for run in ("run", "again")
    )
    assert first == again

    old = Path(__file__).parents[2] / "fixtures/format-1/run"
    export("old.parquet", "--columns", "rollout_id", "--thinking", "keep", runs=[old])
    stored = {row["rollout_id"]: row for row in read(old)}
    rows = pq.read_table("old.parquet").to_pylist()
    assert len(rows) == len(stored)
    for row in rows:
        assert (row["completion"], row["score"]) == tuple(
            stored[row["rollout_id"]][n] for n in ("completion", "score")
        )


def test_what_was_made_from_a_run_notices_that_a_row_left_its_file(cli, generate):
    rows = [{"prompt": own} for own in "abc"]
    generate(write_lines(rows))
    commands = [("curate", "run", "--out", "curated"), ("rescore", "run", "--out", "rescored")]
    for command in commands:
        cli(*command)
    generate(write_lines(rows[:2]))
    for command in commands:
        assert "another run" in cli(*command, code=2).message
