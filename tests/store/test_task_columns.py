import json
from pathlib import Path

from support.runs import read

PRIVATE = "the customer's whole file " * 100
ROWS = [{"notes": PRIVATE + str(n), "prompt": f"{n}+1?", "b": [None], "answer": 1} for n in (1, 2)]


def write(rows):
    Path("tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return ["--tasks", "tasks.jsonl", "--out", "run"]


def columns_in(run):
    return {task["row_number"]: task["columns"] for task in read(run, "tasks")}


def test_a_row_is_stored_whole_and_once_is_carried_along_and_is_not_published(cli):
    rows = [row | {"completion": text} for row in ROWS for text in (r"\boxed{1}", r"\boxed{2}")]
    cli("score", "math", *write(rows))
    cli("rescore", "run", "--out", "rescored")
    cli("curate", "rescored", "--out", "curated")
    for run in ("run", "rescored", "curated"):
        assert columns_in(run) == {1: json.dumps(ROWS[0]), 3: json.dumps(ROWS[1])}
        assert sorted(row["row_number"] for row in read(run)) == [1, 2, 3, 4]
        assert PRIVATE not in str(read(run))
    cli("publish", "curated", "me/data", "--dry-run", "published")
    assert columns_in("published") == {1: None, 3: None}


def test_a_bad_row_counts_and_a_held_out_task_has_its_columns_too(cli, server, on_server):
    server.reply = lambda prompt, rng: "1"
    flags = [*write([{"prompt": "no answer"}, *ROWS]), "--set", "env.tasks.skip_bad_rows=true"]
    cli("evaluate", "math", *on_server[1:], *flags)
    assert columns_in("run") == {2: json.dumps(ROWS[0]), 3: json.dumps(ROWS[1])}


def test_rows_that_make_the_same_task_each_keep_their_own_columns(cli, server, on_server):
    server.reply = lambda prompt, rng: "1"
    rows = [{"prompt": "The same?", "note": note} for note in "abb"]
    cli("generate", "prompts", *on_server[1:], *write(rows))
    assert columns_in("run") == {n: json.dumps(row) for n, row in enumerate(rows, 1)}
    joined = "SELECT count(*) FROM rollouts JOIN tasks USING (task_hash, row_number)"
    assert "3" in cli("query", "run", joined).out
    cli("check", "run")
