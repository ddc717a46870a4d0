import random
from collections import Counter
from pathlib import Path
from statistics import fmean

import pytest

from rollmill.pipeline.curriculum.screening import Screener
from rollmill.pipeline.recipe.schema import FilterSettings, ScreenSettings
from support.runs import groups_of, read
from support.scripted_server import counts_with

BAND = FilterSettings(min_pass_rate=0.2, max_pass_rate=0.8)


def chance_of(prompt):
    return random.Random(prompt).betavariate(0.3, 0.1)


@pytest.fixture
def command(on_server, server):
    server.reply = lambda prompt, rng: counts_with(chance_of(prompt))(prompt, rng)
    return ["generate", *on_server, "--level", 6, "--screen", "--out", "run"]


def plan_after(chances, band=BAND):
    rng, screener = random.Random(0), Screener(ScreenSettings(), band, 16)
    screener.observe(sum(rng.random() < p for _ in range(4)) for p in chances)
    return screener.plan


def test_the_plan_follows_the_spread_of_pass_rates():
    at_the_ends, in_the_middle = plan_after([0, 1, 0, 1, 0.5] * 200), plan_after([0.5] * 1000)
    assert {(4, 0), (4, 4), (8, 0)} <= at_the_ends.stops
    assert not {(4, 1), (4, 2), (4, 3), (8, 4)} & at_the_ends.stops
    assert not any(count == 4 for count, _ in in_the_middle.stops)
    assert not at_the_ends.stops_at([0, 0, None, 0])


def test_a_group_that_cannot_reach_the_band_stops():
    assert (8, 5) in plan_after([0.1] * 1000, FilterSettings(max_pass_rate=0.25)).stops


def test_screening_saves_answers_and_biases_no_pass_rate(cli, command, server):
    share = ["--set", "screen.finish_share=0.2"]
    summary = cli(*command, "--groups", 1000, *share).out
    groups = groups_of(read("run"))
    true_rate = fmean(chance_of(group[0]["prompt"][0]["content"]) for group in groups)
    assert server.answered == sum(map(len, groups)) < 1000 * 9
    finished = [group for group in groups if len(group) == 16]
    for group in groups:
        assert [row["sample_index"] for row in group] == list(range(group[0]["group_size"]))
        assert (group[0]["drop_reason"] == "screened_out") == (len(group) < 16)
        assert len(group) == 16 or group[0]["inclusion_probability"] == 0.2

    weights = [1 / group[0]["inclusion_probability"] for group in finished]
    assert sum(weights) == pytest.approx(1000, rel=0.15)
    rates = [group[0]["pass_rate"] for group in finished]
    assert fmean(rates, weights) == pytest.approx(true_rate, abs=0.05)
    assert fmean(row["score"] for group in groups for row in group) < true_rate - 0.04

    [queried] = cli("query", "run", "pass_rate", "--format", "json").json()
    [stay] = cli("query", "run", "ladder", "--format", "json").json()
    assert queried["pass_rate"] == stay["pass_rate"] == pytest.approx(true_rate, abs=0.015)
    shown = f"pass rate is {fmean(row['score'] for g in groups for row in g[:4]):.1%}"
    cli("report", "run", "--out", "report.html")
    assert shown in summary and shown.removesuffix(".0%") in Path("report.html").read_text()

    cli("rescore", "run", "--set", "filter.min_pass_rate=0", "--out", "again")
    stopped = [
        Counter(r["drop_reason"] for r in read(run))["screened_out"] for run in ("run", "again")
    ]
    assert stopped[0] == stopped[1]


def test_answers_are_those_of_an_unscreened_run_and_the_choice_is_frozen(cli, command):
    cli(*command, "--groups", 40)
    plain = [word for word in command[:-2] if word != "--screen"]
    cli(*plain, "--groups", 40, "--out", "plain")

    def answers(run):
        return {(r["task_index"], r["sample_index"], r["completion"]) for r in read(run)}

    assert answers("run") < answers("plain")
    assert "screen.enabled" in cli(*command[:-1], "plain", code=2).message


def test_the_ladder_goes_by_first_answers_also_after_a_resume(cli, on_server, server):
    def reply(prompt, rng):  # the first four of every group are right but for one, and no others
        body = server.bodies[-1]
        first = (
            body["n"] == 4 and sum(b["messages"] == body["messages"] for b in server.bodies) == 1
        )
        server.count = getattr(server, "count", 0) + 1
        return counts_with(first and server.count % 4 > 0)(prompt, rng)

    server.reply = reply
    command = ["generate", *on_server, "--screen", "--out", "run", "--set", "policy.concurrency=1"]
    command += ["--set", "curriculum.window=10", "--set", "curriculum.up_above=0.7"]
    command += ["--set", "screen.finish_share=1e-9"]
    for groups in (6, 10):
        cli(*command, "--groups", groups)
    groups = groups_of(read("run"))
    assert all(group[0]["pass_rate"] < 0.4 for group in groups)
    assert [group[0]["ladder_level"] for group in groups] == [3] * 9 + [4]


def test_a_task_that_is_always_solved_costs_one_answer_until_it_is_not(cli, on_server, server):
    rows = "".join(f"Say {n}.,{n % 4}\n" for n in range(40))
    Path("tasks.csv").write_text(f"prompt,answer\n{rows}")
    server.reply = lambda *_: "<think>so</think><answer>0</answer>"
    command = ["generate", *on_server, "--tasks", "tasks.csv", "--screen", "--out", "run"]
    command += ["--set", "env.eval_share=0", "--set", "screen.finish_share=1e-9"]

    def sizes_of_solved(groups):
        cli(*command, "--groups", groups)
        return [len(g) for g in groups_of(read("run"))[-40:] if g[0]["answer"] == "0"]

    assert sizes_of_solved(40) == [4] * 10
    assert sizes_of_solved(80) == [1] * 10
    server.reply = lambda *_: "<think>so</think><answer>9</answer>"
    assert sizes_of_solved(120) == [4] * 10


def test_screening_needs_right_and_wrong_answers_and_room(cli, on_server, server):
    judged = ["philosophy", *on_server[1:], "--judge-url", server.url, "--judge-model", "scripted"]
    assert "right or wrong" in cli("generate", *judged, "--screen", code=2).message
    assert (
        "larger groups" in cli("generate", *on_server, "--screen", "--group-size=2", code=2).message
    )
    assert not server.bodies
