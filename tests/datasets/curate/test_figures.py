"""Figures about sampling are those of what was sampled, whatever is selected later."""

import json
import shutil
from pathlib import Path

import pytest

from rollmill.pipeline.store.query import named_queries
from rollmill.pipeline.store.sampled import connect_sampled
from rollmill.pipeline.store.sources import open_source
from support.runs import read

ABOUT_SAMPLING = ("pass_rate", "drop_reasons", "format_errors", "lengths", "ladder", "errors")
ABOUT_SAMPLING += ("staleness", "tokens_per_kept_group")
ONE_RIGHT_ANSWER = ("--where", "correct", "--max-per-task", 1)


def figures(run):
    queries = named_queries()
    with connect_sampled(open_source(run)) as database:
        return {name: database.sql(queries[name]).pl().to_dicts() for name in ABOUT_SAMPLING}


def scored(*scores):
    return [(f"reply {place}", score) for place, score in enumerate(scores)]


def test_a_selection_changes_no_figure(cli, on_server):
    cli("generate", *on_server, "--groups", 12, "--group-size", 4, "--out", "run")
    cli("curate", "run", *ONE_RIGHT_ANSWER, "--out", "clean")
    cli("publish", "clean", "me/data", "--dry-run", "data")
    cli("curate", "data", "--where", "task_index % 2 = 0", "--out", "half")
    cli("publish", "half", "me/half", "--dry-run", "half-data")
    cli("publish", "data", "me/copy", "--dry-run", "copy")
    cli("rescore", "half-data", "--out", "rescored")
    sampled, rates = figures("run"), {row["task_hash"]: row["pass_rate"] for row in read("run")}
    assert 0.3 < sampled["pass_rate"][0]["pass_rate"] < 0.7
    for run in ("clean", "data", "half-data", "copy", "rescored"):
        assert figures(run) == sampled, run
        left = [row for row in read(run) if not row["removed"]]
        assert left and all(row["pass_rate"] == rates[row["task_hash"]] for row in left)

    assert cli("query", "data", "pass_rate", "--format", "json").json() == sampled["pass_rate"]
    published = len(read("data"))
    sql = "SELECT (SELECT count(*) FROM rollouts) AS published, count(*) AS sampled FROM sampled"
    [counts] = cli("query", "data", sql, "--format", "json").json()
    assert counts == {"published": published, "sampled": len(read("run"))}
    card = Path("data/README.md").read_text()
    last_step = card.partition("## Funnel\n\n")[2].partition("\n\n")[0].splitlines()[-1]
    assert last_step.split(" | ")[1::2] == ["task_limit", str(published)]
    assert f"| {sampled['pass_rate'][0]['pass_rate']:.3f} |" in card


def test_the_report_of_a_selection_blames_no_filter(cli, make_run):
    make_run([(f"task {n}", scored(1, 0, 1, 0) if n else scored(0, 0, 0, 0)) for n in range(25)])
    cli("curate", "run", *ONE_RIGHT_ANSWER, "--out", "clean")
    cli("publish", "clean", "me/data", "--dry-run", "data")
    for run in ("clean", "data"):
        reported = cli("report", run, "--json").json()
        assert reported["findings"] == [] and "96% of groups were kept" in reported["passed"]
        page = Path(f"{run}-report.html").read_text()
        assert "The pass rate is 48%" in page and "left 24 of 100 answers, to 24 tasks" in page
    assert len(cli("query", "data", "hardest_tasks", "--format", "json").json()) == 20

    shutil.rmtree("data/removed")
    assert "76 rows of which this dataset holds nothing" in cli("query", "data", "pass_rate").err
    assert [own["name"] for own in cli("report", "data", "--json").json()["findings"]] == [
        "incomplete"
    ]


def test_a_group_that_screening_stopped_is_known_after_its_removal(cli, make_run):
    stopped = [(text, score, {"drop_reason": "screened_out"}) for text, score in scored(0, 0)]
    make_run([("p", stopped), ("q", scored(1, 0, 1, 1))])
    make_run([("r", scored(1, 0, 1, 1))], "other")
    cli("curate", "run", "other", "--where", "correct", "--out", "clean")
    [rates] = cli("query", "clean", "pass_rate", "--format", "json").json()
    assert (rates["pass_rate"], rates["share_kept"]) == (0.3333, 0.6667)


@pytest.fixture
def two_passes(make_run):
    """In the band are `inside` and `opposite`, and `learnt` under its first policy."""
    band = {"min_pass_rate": 0.25, "max_pass_rate": 0.75}
    first = {"easy": (1, 1, 1, 0), "hard": (1, 0, 0, 0), "inside": (1, 1, 1, 1)}
    second = {"easy": (1, 1, 1, 1), "hard": (0, 0, 0, 0), "inside": (1, 0, 0, 0)}
    first["opposite"], second["opposite"] = (1, 1, 1, 1), (0, 0, 0, 0)
    first["learnt"] = (1, 1, 1, 0)
    groups = [[(task, scored(*own)) for task, own in one.items()] for one in (first, second)]
    groups[1].append(("learnt", scored(1, 1, 1, 1), {"policy_id": "later"}))
    make_run([*groups[0], *groups[1]], band=band)
    make_run(groups[0], "first", band)
    make_run(groups[1], "second", band)


@pytest.mark.parametrize("runs", [["run"], ["first", "second"]])
def test_a_band_is_the_tasks_rate_under_one_policy(cli, two_passes, runs):
    band = ["--min-pass-rate", 0.25, "--max-pass-rate", 0.75]
    cli("curate", *runs, "--where", "correct", *band, "--out", "clean")
    left = [row for row in read("clean") if not row["removed"]]
    expected = {"inside", "opposite", "learnt"}
    assert {row["prompt"][0]["content"] for row in left} == expected
    assert not any(row["policy_id"] for row in left)
    for sources in (runs, ["clean"]):
        cli("export", *sources, "--format", "grpo", "--out", "out.jsonl", "--overwrite")
        lines = map(json.loads, Path("out.jsonl").read_text().splitlines())
        assert {line["prompt"][0]["content"] for line in lines} == expected
