"""What the report holds for each kind of run, and how its file is written."""

import json
import os
import re
import shutil
import threading
from collections import Counter
from pathlib import Path

import pytest

from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.views import connect
from support.dataset_hub import DatasetHub
from support.runs import finish, read, snapshot, start, wait_until
from support.scripted_server import counts_with
from support.synthetic_runs import evaluation, groups, healthy, metric, new_run, votes, write_run


def page(name="run"):
    return Path(f"{name}-report.html").read_text()


def data(name="run"):
    return json.loads(re.search('<script id="data"[^>]*>(.*?)</script>', page(name), re.S)[1])


def plotted(title, name="run"):
    [chart] = [chart for chart in data(name)["charts"] if chart["title"] == title]
    return {one["name"]: dict(zip(one["x"], one["y"], strict=True)) for one in chart["series"]}


def test_a_generated_run(cli, on_server, server):
    server.reply = counts_with(0.98)
    ladder = ["--set", "curriculum.window=10", "--set", "policy.concurrency=4"]
    cli("generate", *on_server, "--groups", 40, "--group-size", 4, *ladder, "--out", "run")
    before = snapshot("run")
    result = cli("report", "run")
    assert "too easy" in result.out and "Wrote run-report.html" in result.out
    assert snapshot("run") == before
    rows = read("run")
    left = list(plotted("Rows left after each step")["Rows"].values())
    assert (left[0], left[-1]) == (160, sum(row["kept"] for row in rows))
    path = plotted("Level")["Level"]
    levels = {row[key] for row in rows for key in ("level", "ladder_level")}
    assert (path[0], path[40]) == (min(levels), max(levels))
    assert sum(sum(one.values()) for one in plotted("Replies by length").values()) == 160
    assert "no policy was evaluated" in page() and server.url not in page()


def test_an_evaluation(cli, on_server):
    figures = cli("evaluate", *on_server, "--set", "evaluation.tasks=20", "--out", "run", "--json")
    sections = cli("report", "run", "--json").json()["sections"]
    assert sections == ["learning", "lengths", "time", "cost"]
    [policy, baseline] = plotted("Accuracy on held-out tasks").values()
    assert policy[0] == pytest.approx(figures.json()["accuracy"], abs=1e-4)
    assert baseline[0] == pytest.approx(figures.json()["constant_baseline"], abs=1e-4)
    assert len(data()["groups"]) == 20


def test_supplied_answers_are_measured_in_characters(cli):
    rows = [{"problem": "1+1?", "answer": "2", "completion": rf"\boxed{{{n}}}"} for n in (2, 3)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    cli("score", "math", "--tasks", "rows.jsonl", "--out", "run")
    cli("report", "run")
    assert "9 characters on average" in page() and "The pass rate is 50%" in page()


def test_a_judged_run_has_the_judges_reasons(cli, server, new_server):
    judge = new_server("the-judge")
    judge.reply = lambda prompt, rng: r"The first is deeper. \boxed{A}"
    server.reply = lambda prompt, rng: f"thought {rng.random()}"
    policy = ["philosophy", "--engine", "openai", "--model", "scripted", "--base-url", server.url]
    judged = ["--judge-url", judge.url, "--judge-model", "the-judge"]
    cli("generate", *policy, *judged, "--groups", 6, "--group-size", 3, "--out", "run")
    figures = cli("report", "run", "--json").json()
    assert figures["findings"][0]["name"] == "position_bias"
    assert "pass-rates" not in figures["sections"] and "model-labelled" in page()
    assert len(data()["groups"]) == 6
    for group in data()["groups"]:
        assert len(group["judgements"]) == 6
        about = {name for judgement in group["judgements"] for name in judgement["about"]}
        assert about == {answer["id"] for answer in group["answers"]}


def test_an_opponents_answer_stands_beside_the_policys(cli):
    opponent = evaluation(9, 0.5, 6, eval_id="set-opponent", completion="mine")
    cli("report", write_run("run", evaluation(1, 0.5, 6) + opponent))
    sides = [[answer["opponent"] for answer in group["answers"]] for group in data()["groups"]]
    assert sides == [[False, True]] * 6


def test_an_empty_run(cli):
    figures = cli("report", write_run("run", []), "--json").json()
    assert (figures["sections"], figures["findings"], figures["passed"]) == ([], [], [])
    assert "Nothing is stored yet" in page()


def test_a_run_in_progress_includes_its_journal(cli):
    writer = new_run("run")
    rows = groups(10)
    writer.commit(rows[:16])
    writer.seal()
    writer.commit(rows[16:])
    folder = RunFolder.existing("run")
    wait_until(lambda: len(connect(folder).execute("FROM rollouts").fetchall()) == 40)
    during = cli("report", "run", "--json").json()
    assert (len(read("run")), during["groups"], during["in_progress"]) == (16, 10, True)
    assert "This run is in progress" in page()
    writer.close()
    cli("report", "run")
    assert "This run is in progress" not in page()


def test_a_dataset_in_a_folder_or_on_the_hub_reads_as_its_run_does(cli, tmp_path):
    cli("report", write_run("run", healthy()))
    shutil.copytree("run", "data", ignore=shutil.ignore_patterns("*.json", "journal"))
    cli("report", "data")
    with DatasetHub("data") as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        own = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf")}
        own |= {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
        try:
            finish(start("report", "hf://datasets/me/data", env=own))
        finally:
            hub.shutdown()
    assert data("me-data") == data("data") == data("run")


def test_a_pass_rate_gives_each_group_one_voice(cli):
    cli("report", write_run("run", groups(2, lambda task: 4 * task)[:5]))
    assert "The pass rate is 50%" in page()


def test_the_funnel_has_what_curation_removed(cli):
    rows = groups(10, lambda task: 2 if task else 4)
    for row in rows[-8:]:
        row.removed, row.kept, row.drop_reason = True, False, "duplicate"
    cli("report", write_run("run", rows))
    left = {"Stored": 40, "Curation: duplicate": 32, "Filter: too easy": 28}
    assert plotted("Rows left after each step") == {"Rows": left}
    assert data()["totals"] == {"kept": 7, "removed": 2, "too_easy": 1}


def test_a_curated_run_and_its_published_dataset(cli, on_server, server):
    server.reply = counts_with(0.5)
    cli("generate", *on_server, "--groups", 6, "--group-size", 4, "--out", "first")
    cli("curate", "first", "--where", "task_index > 1", "--out", "run")
    cli("report", "run")
    removed = sum(row["removed"] for row in read("run"))
    assert plotted("Rows left after each step")["Rows"]["Curation: condition"] == 16
    assert sum(bool(a["removed"]) for g in data()["groups"] for a in g["answers"]) == removed
    cli("publish", "run", "me/data", "--dry-run", "data")
    assert "funnel" in cli("report", "data", "--json").json()["sections"]


def test_costs_add_up_over_sampling_judging_and_evaluation(cli):
    def priced(row):
        row.completion_tokens, row.cost_usd = 5, 0.25

    held_out = evaluation(0, 0.5, 2, completion_tokens=5, cost_usd=1.0)
    judged = votes(0.5, 4, prompt_tokens=100, completion_tokens=1, cost_usd=2.0)
    timed = [metric("generate", "seconds", n, value=90.0) for n in (1, 2)]
    cli("report", write_run("run", groups(3, change=priced) + held_out + judged + timed))
    for phrase in (f"{3 * (10 + 20) + 2 * 15 + 404} tokens in all", "cost $13.00", "3.0 min"):
        assert phrase in page()


def test_the_sample_is_seeded_bounded_and_covers_each_outcome(cli):
    write_run("run", groups(300, lambda task: {0: 4, 1: 0}.get(task, 2)))

    def sample(*flags):
        cli("report", "run", "--groups", 10, *flags)
        return data()["groups"]

    first = sample()
    assert Counter(one["outcome"] for one in first) == {"kept": 8, "too_easy": 1, "too_hard": 1}
    assert "A sample of 10 of 300 groups" in page()
    assert first == sample() != sample("--seed", 1)


def test_long_replies_keep_their_ends_and_the_file_stays_small(cli):
    def rambles(row):
        row.completion = f"<think>{'hm ' * 5000}</think>Start {'and ' * 5000}end."

    figures = cli("report", write_run("run", groups(40, change=rambles, size=20)), "--json").json()
    assert figures["bytes"] < 5e6 and 10 < figures["groups_shown"] < 40
    text = data()["groups"][0]["answers"][0]["text"]
    assert re.fullmatch(r"Start .* 16,010 characters left out .*end\.", text)


def test_the_page_has_no_local_path(cli, tmp_path):
    cli("report", write_run(tmp_path / "run", healthy(), model=str(tmp_path / "my-model")))
    assert "my-model" in page() and str(tmp_path) not in page()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "There is no folder nowhere"),
        (["run", "--out", "mine.html"], "exists and is not a report"),
        (["run", "--out", "run"], "is not a file"),
        (["run", "--out", "report.pdf"], "must end in .html"),
        (["run", "--out", "mine.html/report.html"], "Cannot write to --out"),
        (["run", "--groups", -1], "--groups must be from 0"),
        (["damaged"], "Cannot read"),
    ],
)
def test_bad_input_is_named_and_nothing_is_lost(cli, arguments, message):
    shutil.copytree(write_run("run", groups(2)), "damaged")
    next(Path("damaged/rollouts").rglob("*.parquet")).write_text("torn")
    Path("mine.html").write_text("<p>My own page</p>")
    before = snapshot(".")
    assert message in cli("report", *arguments, code=2).message
    assert snapshot(".") == before
