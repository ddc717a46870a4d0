"""Evaluations with several answers a task, and comparisons of two policies."""

import re
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import duckdb
import pytest

from rollmill.flows.display import as_text
from rollmill.flows.evaluation_summaries import milestone_blocks
from rollmill.pipeline.hashing import stable_hash
from rollmill.pipeline.run.opening import open_run
from rollmill.pipeline.run.rounds import Rounds
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.query import named_queries
from rollmill.pipeline.store.run_settings import Invocation
from support.runs import read
from support.scripted_server import counts_with, error

PRIMING = """
import dataclasses
from rollmill import Environment, Task, Verdict

class Priming(Environment):
    def task(self, key):
        return Task(f"{key.split} {key.index}")

    async def prepare(self, task, key, judge_client):
        return dataclasses.replace(task, primed_prompt=[{"role": "user", "content": "hint"}])

    def score(self, task, reply):
        return Verdict(float(reply.text == "hint"), correct=reply.text == "hint")
"""


@pytest.fixture
def evaluate(cli, on_server):
    def run(*arguments, tasks=30, **options):
        sized = ["--set", f"evaluation.tasks={tasks}", "--set", "evaluation.levels=[1,2]"]
        failing_fast = ["--set", "policy.retries=0"]
        return cli(
            "evaluate", *on_server, *sized, *failing_fast, "--out", "run", *arguments, **options
        )

    return run


@pytest.fixture
def scripted(server):
    return ["--engine", "openai", "--model", "scripted", "--base-url", server.url, "--out", "run"]


def plain_query(name):
    database = duckdb.connect()
    database.execute("CREATE VIEW evals AS FROM 'run/evals/*.parquet'")
    return database.sql(named_queries()[name]).to_arrow_table().to_pylist()


def parts_of(figures):
    return {None: figures} | {int(level): part for level, part in figures["by_level"].items()}


def assert_queries_agree(figures):
    def near(*values):
        return pytest.approx(values, abs=1e-4)

    [curve] = plain_query("learning_curve")
    assert (curve["tasks"], curve["accuracy"], curve["low"], curve["high"]) == near(
        figures["tasks"], figures["accuracy"], *figures["interval"]
    )
    assert (curve["constant_baseline"],) == near(figures["constant_baseline"])
    assert {
        (row["level"], row["k"]): (row["tasks"], row["pass_at_k"], row["low"], row["high"])
        for row in plain_query("pass_at_k")
    } == {
        (level, int(k)): near(passed["tasks"], passed["estimate"], *passed["interval"])
        for level, part in parts_of(figures).items()
        for k, passed in part["pass_at_k"].items()
    }
    names = ("tasks", "accuracy", "opponent_accuracy", "difference", "p_value", "verdict")
    assert {
        row["level"]: (*(row[name] for name in names), row["low"], row["high"])
        for row in plain_query("comparison")
    } == {
        level: near(*(paired[name] for name in names), *paired["interval"])
        for level, part in parts_of(figures).items()
        if (paired := part["comparison"])
    }


def test_pass_at_k_in_json_text_metrics_and_sql(evaluate, server):
    server.reply = counts_with(0.2)
    figures = evaluate("--samples", 6, "--json").json()
    by_task = defaultdict(list)
    for row in read("run", "evals"):
        by_task[row["task_index"]].append(row["correct"])
    assert [body["n"] for body in server.bodies] == [6] * 30
    passed = figures["pass_at_k"]
    assert list(passed) == ["1", "2", "4", "6"] and (figures["tasks"], figures["samples"]) == (
        30,
        6,
    )
    assert passed["1"]["estimate"] == pytest.approx(fmean(map(fmean, by_task.values())))
    assert passed["6"]["estimate"] == pytest.approx(fmean(map(any, by_task.values())))
    assert_queries_agree(figures)

    metrics = {(m["level"], m["name"]): m["value"] for m in read("run", "metrics")}
    for level, part in parts_of(figures).items():
        stored = [metrics[level, f"pass_at_4{end}"] for end in ("", "_low", "_high")]
        assert stored == [part["pass_at_k"]["4"]["estimate"], *part["pass_at_k"]["4"]["interval"]]
    text = evaluate().out
    assert "with 6 answers to each" in text and len(server.bodies) == 30
    assert re.search(rf"all +4 +30 +{passed['4']['estimate']:.1%}", text)


def test_one_answer_a_task_keeps_the_sets_name_and_its_figures(evaluate):
    figures = evaluate("--json").json()
    rows = sorted(read("run", "evals"), key=lambda row: row["task_index"])
    assert rows[0]["eval_set"] == stable_hash([row["task_hash"] for row in rows], 0.6, None)[:8]
    assert figures["pass_at_k"] == {
        "1": {"estimate": figures["accuracy"], "interval": figures["interval"], "tasks": 30}
    }
    assert_queries_agree(figures)
    assert "pass@k" not in evaluate().out


def test_only_the_answers_that_failed_are_asked_again(evaluate, server):
    async def some_fail(request, body):
        place = sum(own["n"] == body["n"] for own in server.bodies)
        fails = place == 2 if body["n"] == 4 else place % 2  # one whole task, and half the top-ups
        return error(500, "oops") if fails else None

    def numbered(prompt, rng):
        return counts_with(1)(prompt, rng).replace("so", str(rng.random()), 1)

    server.reply, server.intercept, server.most_choices = numbered, some_fail, 2
    figures = evaluate("--samples", 4, "--json").json()
    failed = [row for row in read("run", "evals") if row["status"] != "ok"]
    assert figures["failed_answers"] == len(failed) > 4 * figures["errors"] > 0
    assert figures["accuracy"] == figures["pass_at_k"]["4"]["estimate"] == 1
    assert figures["pass_at_k"]["4"]["tasks"] < figures["pass_at_k"]["2"]["tasks"] < 30
    assert_queries_agree(figures)

    server.intercept, before = None, server.answered
    figures = evaluate("--json").json()
    assert server.answered - before == len(failed)
    assert (figures["failed_answers"], figures["pass_at_k"]["4"]["tasks"]) == (0, 30)
    rows = read("run", "evals")
    good = [row for row in rows if row["status"] == "ok"]
    assert len({(row["task_index"], row["sample_index"]) for row in good}) == len(good) == 120
    assert len({row["completion"] for row in good}) == 120
    assert len({row["rollout_id"] for row in rows}) == len(rows)
    assert_queries_agree(figures)


@pytest.mark.parametrize("greedy", ["evaluation.temperature=0", "sampling.top_k=1"])
def test_identical_answers_are_refused_with_a_fix_that_works(evaluate, server, greedy):
    message = evaluate("--samples", 4, "--set", greedy, code=2).message
    assert greedy.partition("=")[0] in message and not server.bodies
    evaluate("--samples", 4, "--set", greedy, *re.search(r"--set \S+(?=,)", message)[0].split())


def test_no_answer_of_an_evaluation_is_primed(cli, server, scripted):
    Path("priming.py").write_text(PRIMING)
    Path("priming.yaml").write_text("env: {name: priming.py}\nevaluation: {tasks: 5, samples: 3}")
    server.reply = lambda prompt, rng: prompt
    assert cli("evaluate", "priming.yaml", *scripted, "--json").json()["accuracy"] == 0
    assert [row["variant"] for row in read("run", "evals")] == ["plain"] * 15


@pytest.mark.parametrize("samples", [1, 3])
@pytest.mark.parametrize(
    ("theirs", "ours", "verdict", "words"),
    [
        (0.2, 0.9, "better", "is better than its opponent"),
        (0.9, 0.2, "worse", "is worse than its opponent"),
        (1, 1, "not distinguishable", "not distinguishable from its opponent on these tasks"),
    ],
)
def test_a_comparison_in_json_text_metrics_and_sql(
    evaluate, server, samples, theirs, ours, verdict, words
):
    server.reply = lambda *asked: counts_with(theirs if len(server.bodies) <= 30 else ours)(*asked)
    figures = evaluate("--against", "base", "--samples", samples, "--json").json()
    paired = figures["comparison"]
    opponents = [row["score"] for row in read("run", "evals") if not row["opponent_policy_id"]]
    assert paired["opponent_accuracy"] == pytest.approx(fmean(opponents))
    assert paired["difference"] == pytest.approx(figures["accuracy"] - fmean(opponents))
    assert paired["interval"][0] < paired["difference"] < paired["interval"][1]
    assert figures["verdict"] == paired["verdict"] == verdict and words in evaluate().out
    assert figures["wins"] + figures["ties"] + figures["losses"] == 30 * samples
    metrics = {(m["level"], m["name"]): m["value"] for m in read("run", "metrics")}
    assert metrics[2, "difference"] == figures["by_level"]["2"]["comparison"]["difference"]
    assert_queries_agree(figures)


def test_an_opponent_without_verdicts_is_said_and_tried_again(evaluate, server):
    async def the_opponent_fails(request, body):
        return error(500, "oops") if len(server.bodies) <= 8 else None

    server.intercept = the_opponent_fails
    assert "nothing is compared" in evaluate("--against", "base", tasks=8).out
    assert evaluate("--json", tasks=8).json()["comparison"]["tasks"] == 8
    assert "difference" in {metric["name"] for metric in read("run", "metrics")}


def test_a_judge_compares_each_answer_with_the_opponents_of_its_number(
    cli, server, scripted, new_server
):
    async def some_fail(request, body):
        return error(500, "oops") if len(server.bodies) % 5 == 0 else None

    def prefers_depth(prompt, rng):
        first, second = re.findall(r"depth (\d)", prompt)
        return rf"\boxed{{{'A' if first > second else 'B'}}}"

    judge = new_server("the-judge")
    judge.reply, server.reply = prefers_depth, lambda prompt, rng: f"depth {rng.randrange(3)}"
    server.intercept, server.most_choices = some_fail, 1
    command = ["evaluate", "philosophy", *scripted, "--samples", 4, "--set", "policy.retries=0"]
    command += ["--judge-url", judge.url, "--judge-model", "the-judge"]
    assert "answers got no verdict" in (text := cli(*command).out) and "no pass@k" in text
    server.intercept = None
    figures = cli(*command, "--json").json()

    ours, theirs = {}, {}
    for row in read("run", "evals"):
        if row["status"] == "ok":
            side = ours if row["opponent_policy_id"] else theirs
            side[row["task_index"], row["sample_index"]] = row["completion"]
    wins, ties = (
        sum(test(ours[n], theirs[n]) for n in theirs) for test in (str.__gt__, str.__eq__)
    )
    assert len(ours) == 4 * figures["tasks"] and 0 < wins < len(ours)
    assert (figures["wins"], figures["ties"]) == (wins, ties)
    assert figures["win_rate"] == pytest.approx((wins + ties / 2) / len(ours))
    assert (figures["pass_at_k"], figures["comparison"]) == ({}, None)
    [row] = plain_query("win_rate")
    names = ("tasks", "wins", "ties", "losses", "win_rate")
    assert [row[name] for name in (*names, "low", "high")] == pytest.approx(
        [*(figures[name] for name in names), *figures["win_rate_interval"]], abs=1e-4
    )
    judgements = [judgement["judgement_id"] for judgement in read("run", "judgements")]
    assert len(set(judgements)) == len(judgements) == len(judge.bodies)


def test_graded_scores_are_compared_but_have_no_pass_at_k(cli, server, scripted):
    Path("jokes.csv").write_text("question,response\n" + "".join(f"q{n},a b c\n" for n in range(9)))
    server.reply = lambda prompt, rng: " ".join(rng.choices("abcd", k=3))
    command = ["evaluate", "humor", *scripted, "--samples", 3, "--against", "base"]
    for field in ("env.scorer=similarity", "env.tasks=jokes.csv", "evaluation.file=jokes.csv"):
        command += ["--set", field]
    figures = cli(*command, "--set", "judge=null", "--json").json()
    assert 0 < figures["accuracy"] < 1 and figures["pass_at_k"] == {}
    assert figures["comparison"]["tasks"] == 9
    assert_queries_agree(figures)


def test_a_runs_stages_on_a_tiny_model(cli, counter):
    fields = {"policy.model": str(counter), "curriculum.level": 1, "warm_start.demonstrations": 16}
    fields |= {"evaluation.tasks": 20, "evaluation.samples": 4, "evaluation.temperature": 1.0}
    invocation = Invocation("run", "letter-counting", small=True, fields=fields)
    with open_run(invocation, RunFolder(Path("run").absolute())) as context:
        rounds = Rounds(context)
        for step in (rounds.evaluate, rounds.demonstrate, rounds.train, rounds.evaluate):
            step(0)
        milestones = rounds.milestones()
    passed = milestones[-1].result.overall.pass_at_k
    assert 0 < passed[1].estimate < passed[2].estimate < passed[4].estimate
    assert re.search(
        rf"pass@4.*{passed[4].estimate:.1%}", as_text(milestone_blocks(milestones)), re.S
    )
    row = plain_query("comparison")[0]
    assert (row["version"], row["against"], row["tasks"]) == (1, "version 0", 20)
    margin = max(row["high"] - row["difference"], row["difference"] - row["low"])
    assert milestones[-1].gain == pytest.approx((row["difference"], margin), abs=2e-4)
