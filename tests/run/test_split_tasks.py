"""Commands on a file whose tasks are spread over columns."""

import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from support.runs import read

ROWS = [
    {"context": f"Box {n} is {colour}.", "question": "Its colour?", "topic": "boxes"}
    | {"choices": ["red", "green", "blue"], "answer": n}
    for n, colour in enumerate(["red", "green", "blue"])
]
SHOWN = "Its colour?\n\n  A. red\n  B. green\n  C. blue\n"


@pytest.fixture
def options(cli, server):
    Path("boxes.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    server.reply = lambda _, rng: rng.choice(["**B**", "The answer is blue.", "A) red", "A or B"])
    api = ["--engine", "openai", "--model", "scripted", "--base-url", server.url]
    return ["math", "--tasks", "boxes.jsonl", *api]


@pytest.mark.parametrize("command", ["generate", "estimate", "evaluate", "validate"])
def test_the_first_prompt_and_the_unused_columns_are_shown_once(cli, options, command):
    result = cli(command, *(options[:3] if command == "validate" else options))
    assert result.err.count(SHOWN) == result.err.count("that are not used: 'topic'\n") == 1


def test_multiple_choice_is_stored_rescored_reported_and_exported(cli, options):
    cli("generate", *options, "--out", "run")
    right = {"A": "A) red", "B": "**B**", "C": "The answer is blue."}
    rows = read("run")
    assert {row["answer"] for row in rows if row["correct"]} == set(right)
    assert all(row["correct"] == (row["completion"] == right[row["answer"]]) for row in rows)

    Path("boxes.jsonl").unlink()
    cli("rescore", "run", "--out", "again")
    verdicts = {row["parent_rollout_id"]: row["correct"] for row in read("again")}
    assert verdicts == {row["rollout_id"]: row["correct"] for row in rows}
    cli("report", "run", "--out", "report.html")

    cli("export", "run", "--format", "verl", "--out", "verl.parquet")
    exported = pq.read_table("verl.parquet").to_pylist()
    assert sorted(row["reward_model"]["ground_truth"] for row in exported) == ["A", "B", "C"]
    cli("generate", *options, "--tasks", "verl.parquet", "--out", "next")
    assert {row["task_hash"] for row in read("next")} == {row["task_hash"] for row in rows}


def test_a_refusal_costs_nothing_and_its_setting_is_taken_and_kept(cli, options, server):
    Path("boxes.jsonl").write_text(json.dumps(ROWS[1] | {"text": "A lid."}))
    command = ["generate", *options, "--out", "run"]
    result = cli(*command, code=2)
    assert not server.bodies
    assert "--set env.tasks.columns.input=text" in result.err
    cli(*command, "--set", "env.tasks.columns.input=text")
    assert "Box 1 is green.\n\nIts colour?\n\nA lid." in read("run")[0]["prompt"][0]["content"]
    result = cli(*command, "--set", "env.tasks.columns.system=topic", code=2)
    assert "another run" in result.err
