import json
import re
from pathlib import Path

import pytest

from support.paths import shared_data
from support.runs import SHORT, groups_of, read, snapshot
from support.scripted_server import counts_with


def test_rows_of_one_task_form_a_group_wherever_they_stand(cli):
    Path("answers.csv").write_text(
        "id,question,answer,completion,note\n"
        "a,What is 1+1?,2,The answer is 2.,007\n"
        "b,What is 2+2?,4,The answer is 4.,x\n"
        "c,What is 1+1?,2,The answer is 3.,y\n"
        "d,What is 1+1?,2,,z\n"
    )
    command = ["score", "math", "--tasks", "answers.csv", "--out", "run"]
    assert "Scored 2 groups (4 rollouts) and kept 1" in cli(*command).out
    first, second = groups_of(read("run"))
    assert [(r["task_id"], r["correct"], r["kept"]) for r in first] == [
        ("a", True, True),
        ("c", False, True),
        ("d", False, True),
    ]
    assert [json.loads(row["metadata"])["note"] for row in first] == ["007", "y", "z"]
    assert (second[0]["source"], second[0]["drop_reason"]) == ("supplied", "no_signal")
    before = snapshot("run")
    cli(*command)
    assert snapshot("run") == before


@pytest.mark.parametrize("bubblewrap", ["as installed", "missing"])
def test_math_code_reports_on_its_file_once(cli, monkeypatch, tmp_path, bubblewrap):
    if bubblewrap == "missing":
        monkeypatch.setenv("PATH", str(tmp_path))
    Path("answers.csv").write_text(
        "question,answer,completion,note\nWhat is 1+1?,2,It is 2.,x\nWhat is 2+2?,,It is 4.,y\n"
    )
    tasks = ["--tasks", "answers.csv", "--set", "env.tasks.skip_bad_rows=true"]
    said = cli("score", "math-code", *tasks, "--out", "run").err
    assert re.findall(r"not used: (.*)", said) == ["'note'"]
    assert said.count("Skipped 1 bad rows") == 1


def test_letter_counting_replies_can_be_scored(cli):
    rows = [
        {"prompt": "a in cat", "answer": 1, "completion": f"<think></think><answer>{said}</answer>"}
        for said in ("1", "true")
    ]
    Path("answers.json").write_text(json.dumps(rows))
    cli("score", "letter-counting", "--tasks", "answers.json", "--out", "run")
    assert [(r["correct"], r["format_error"]) for r in read("run")] == [
        (True, None),
        (False, "answer"),
    ]


def test_a_file_without_completions_is_refused(cli):
    Path("tasks.csv").write_text("question,answer\nWhat is 1+1?,2\n")
    assert (
        "line 2: it has no completion"
        in cli("score", "math", "--tasks", "tasks.csv", code=2).message
    )
    assert "needs --tasks" in cli("score", "math", code=2).message


@pytest.mark.parametrize(("name", "count"), [("gsm8k-graded", 800), ("math-cases", 40)])
def test_the_command_agrees_with_real_labels(cli, name, count):
    cli("score", "math", "--tasks", shared_data(f"{name}.jsonl"), "--out", "run")
    agree = [row["correct"] == json.loads(row["metadata"])["expected"] for row in read("run")]
    assert agree == [True] * count


def test_rescoring_changes_verdicts_and_filter_and_nothing_sampled(cli, on_server, server):
    server.reply = lambda *given: counts_with(0.9)(*given).replace("<think>so</think>", "")
    cli("generate", *on_server, "--groups", 10, "--out", "run")
    before, requests = snapshot("run"), len(server.bodies)
    looser = ["--set", "env.thinking=optional", "--set", "filter.max_pass_rate=1"]
    cli("rescore", "run", *looser, "--out", "new")
    assert snapshot("run") == before and len(server.bodies) == requests

    old = {row["rollout_id"]: row for row in read("run")}
    assert not any(row["correct"] for row in old.values())
    new = read("new")
    assert len(new) == len(old) and not {row["rollout_id"] for row in new} & old.keys()
    for row in new:
        assert row["completion"] == old[row["parent_rollout_id"]]["completion"]
        assert row["correct"] == ("999" not in row["completion"])
        assert row["kept"] == (row["pass_rate"] < 1)
    assert {t["task_hash"] for t in read("new", "tasks")} == {row["task_hash"] for row in new}


def test_a_rescored_run_still_trains_by_grpo(cli, counter):
    cli("generate", *SHORT, "--model", counter, "--groups", 8, "--out", "run")
    cli("rescore", "run", "--set", "filter.min_pass_rate=0", "--out", "new")
    cli("train", "new", "--out", "trained")
    [step] = json.loads(Path("trained/policies/0001/policy.json").read_text())["steps"]
    assert step["logprob_gap"] < 1e-4


def test_only_the_flag_lifts_the_sandbox_and_a_rescore_does_not_inherit_it(cli, monkeypatch):
    row = {"text": "Add.", "test_list": ["assert f(1) == 2"]}
    Path("a.json").write_text(
        json.dumps([row | {"completion": "```python\ndef f(x): return x + 1\n```"}])
    )
    monkeypatch.setenv("PATH", "")
    command = ["score", "code", "--tasks", "a.json", "--out", "run"]
    assert "--run-code-without-sandbox" in cli(*command, code=2).message
    cli(*command, "--run-code-without-sandbox")
    assert read("run")[0]["correct"]
    assert "none got a verdict" in cli("rescore", "run", "--out", "again", code=1).message
    assert read("again")[0]["status"] == "sandbox_error"
