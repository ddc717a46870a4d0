"""Two runs, task by task."""

import json
from pathlib import Path

import pytest

import rollmill
from rollmill.pipeline.statistics import paired_interval
from support import synthetic_runs as made


def write(name, records):
    made.write_run(name, records)
    description = Path(name, "run.json")
    description.write_text(json.dumps(json.loads(description.read_text()) | {"run_id": name}))


def test_scores_are_paired_by_task(cli):
    right = {"a": lambda task: 1 + (task == 5), "b": lambda task: {3: 4, 5: 0}.get(task, 2)}
    write("a", made.groups(40, right["a"]))
    write("b", made.groups(44, right["b"]))
    cli("curate", "b", "--best-of-n", "--out", "best")
    changes = [(right["b"](task) - right["a"](task)) / 4 for task in range(40)]
    (low, high), _ = paired_interval(changes)
    for name in ("b", "best"):
        found = rollmill.compare("a", name, show=2).figures
        assert (found["tasks"], found["a"]["unpaired"], found["b"]["unpaired"]) == (40, 0, 4)
        figures = [found[name] for name in ("difference", "low", "high")]
        assert figures == pytest.approx([sum(changes) / 40, low, high])
        assert (found["better"], found["worse"], found["verdict"]) == (39, 1, "better")
        most = [(own["task_id"], own["change"]) for own in found["changed"]]
        assert most == [("task-3", 0.75), ("task-5", -0.5)]
    assert rollmill.show(name, found["changed"][0]["rollout_b"]).figures["correct"]
    assert "no evals" in cli("compare", "a", "b", "--on=evals", code=2).message


def test_unscored_runs_of_one_file_are_paired_by_row_under_any_prompt(cli, server):
    Path("rows.csv").write_text("text\ngood\nbad\nodd\nodd\n")
    Path("other.csv").write_text("text\nnew\n")
    schema = {"type": "object", "properties": {"label": {"type": "string"}, "why": {}}}
    Path("schema.json").write_text(json.dumps(schema))

    def reply(prompt, rng):
        is_new = "Again" in prompt
        label = {"good": "YES" if is_new else "yes", "bad": "no" if is_new else "yes"}
        found = next((own for word, own in label.items() if f"<{word}>" in prompt), "no")
        return json.dumps({"label": found, "why": prompt})

    server.reply = reply
    flags = [
        "--engine=openai",
        "--model=scripted",
        "--base-url",
        server.url,
        "--schema=schema.json",
    ]
    for out, tasks, words in (("a", "rows", ""), ("b", "rows", "Again "), ("c", "other", "")):
        template = f"--template={words}<{{text}}>"
        cli("generate", "prompts", f"--tasks={tasks}.csv", template, *flags, "--out", out)
    found = (result := rollmill.compare("a", "b")).figures
    assert (found["paired_by"], found["tasks"]) == ("row of the file", 4)
    assert [(own["part"], own["differ"]) for own in found["parts"]] == [
        ("fields.label", 1),
        ("fields.why", 4),
    ]
    assert [found["changed"][0][name] for name in "ab"] == ["yes", "no"]
    assert "fields.label" in result.summary
    assert "no task in common" in cli("compare", "a", "c", code=2).message


def test_evaluations_are_compared_by_each_runs_newest_policy(cli):
    def answers(version, right, name=""):
        own = {"eval_id": f"v{version}{name}", "eval_set": "set", "version_start": version}
        own |= {"kind": made.EvalRollout, "round": 0, "group_size": 1}
        return [made.answer(n, 0, n < right, f"{version}{name}-{n}", **own) for n in range(10)]

    write("a", [*answers(0, 2)])
    newest = [*answers(0, 1), *answers(1, 7), *answers(1, 0, "-opponent")]
    write("b", [*made.groups(10), *newest])
    found = rollmill.compare("a", "b").figures
    assert (found["score_a"], found["score_b"]) == pytest.approx((0.2, 0.7))
