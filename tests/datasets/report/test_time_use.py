"""The queries `time`, `tokens` and `advice`, and their section of the report."""

import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import duckdb
import pytest

from rollmill.pipeline.store.query import named_queries
from rollmill.schemas.records import EvalRollout, Judgement, Metric, Rollout
from rollmill.schemas.tables import to_arrow
from support.synthetic_runs import evaluation, groups, metric, spent, write_run

TABLES = {"rollouts": Rollout, "evals": EvalRollout, "judgements": Judgement, "metrics": Metric}
LONG_AGO = datetime.now(UTC) - timedelta(days=1)


@pytest.fixture(scope="module")
def ask():
    database, queries = duckdb.connect(), named_queries()

    def rows(name, records):
        for table, kind in TABLES.items():
            database.register(table, to_arrow(table, [r for r in records if type(r) is kind]))
        return database.sql(queries[name]).to_arrow_table().to_pylist()

    return rows


def started(created_at=LONG_AGO, evaluations=2, trainings=3, **settings):
    text = json.dumps({"max_staleness": 0, "evaluation.every": 1} | settings)
    return [
        metric("settings", "start", text=text, created_at=created_at),
        *(metric("train", "algo", version=n + 1, text="grpo") for n in range(trainings)),
        *(metric("evaluate", "accuracy", version=n, value=0.5) for n in range(evaluations)),
    ]


def machine(samplers, sampling, trainers, training, **settings):
    """Each side waits for the other when it is not busy."""
    rows = started(**settings)
    for n in range(samplers):
        rows += spent(f"GPU {n}: policy", sampling=sampling, waiting__training=100 - sampling)
    for n in range(samplers, samplers + trainers):
        rows += spent(f"GPU {n}: trainer", training=training, waiting__sampling=100 - training)
    return rows


def alone(device="GPU 0: policy, trainer", **seconds):
    return spent(device, sampling=100 - sum(seconds.values()), **seconds)


def changed(**columns):
    return lambda row: vars(row).update(columns)


def cut_off(row):
    if row.sample_index > 1:
        row.finish_reason, row.format_error = "length", "cut_off"


def too_stale():
    rows = groups(20)
    for row in rows[:32]:
        row.kept, row.drop_reason = False, "too_stale"
    return rows


def mostly(right, **more):
    return groups(20, lambda task: right[task % len(right)] if task > 3 else 2, **more)


ADVISED = {
    "alternating": (machine(1, 55, 1, 45), "max_staleness", "or for the trainer 45%"),
    "last replies": (
        started(max_staleness=1) + alone(training=20, sampling__last_replies=50),
        "max_staleness",
        "last replies 50% of the time. Raise it to 2",
    ),
    "idle trainers": (machine(4, 99, 4, 20, max_staleness=2), "policy.server.gpus", "6 of the 8"),
    "idle samplers": (machine(7, 30, 1, 99, max_staleness=2), "train.devices", "5 of the 8"),
    "two GPUs": (machine(1, 20, 1, 99, max_staleness=2), "train.devices", "more GPUs"),
    "loading": (started() + alone(loading=40), "groups", "40%"),
    "evaluations": (
        started(evaluations=10) + alone(sampling__evaluation=30),
        "evaluation.every",
        "The 10 evaluations take 30%",
    ),
    "a judge's API": (
        alone("GPU 0: policy", waiting__judge=60) + alone("judge server: judge"),
        "judge.concurrency",
        "the judge 60%",
    ),
    "a teacher's GPU": (
        alone("GPU 0: policy", sampling__teacher=60) + alone("GPU 1: teacher"),
        "teacher.server.gpus",
        "more GPUs",
    ),
    "an embedded judge": (
        started(judge={"engine": "embedded"})
        + alone("GPU 0: policy", waiting__judge=60)
        + alone("CPU: judge"),
        "judge.engine",
        "vllm",
    ),
    "Ray's workers": (
        started(max_staleness=1)
        + alone("worker 1 GPU 0: policy")
        + spent("GPU 0: trainer", training=10, waiting__sampling=90),
        "ray.workers",
        "the trainer 10%",
    ),
    "the greater of two": (alone(waiting__scoring=20, waiting__disk=30), "--out", "the disk 30%"),
    "scoring": (alone(waiting__scoring=30, waiting__disk=20), "ray", "the scorer 30%"),
    "tools": (alone(waiting__environment=30), "policy.concurrency", "tools"),
    "our rate limit": (
        started(rate_limit="policy.tokens_per_minute") + alone(waiting__rate_limit=70),
        "policy.tokens_per_minute",
        "70%",
    ),
    "cut off": (groups(20, change=cut_off), "sampling.max_tokens", "cut off"),
    "stale": (too_stale(), "max_staleness", "too stale"),
    "easy": (mostly([4]), "curriculum.level", "too easy. Raise"),
    "hard": (mostly([0]), "curriculum.level", "too hard. Lower"),
    "all hard": (groups(20, lambda task: 0, changed(level=None)), "env.tasks", "easier"),
    "easy and hard": (mostly([0, 4]), "screen.enabled", "teach nothing"),
    "graded": (mostly([4], change=changed(level=None, score_kind="graded")), "env.tasks", "harder"),
}
NOT_ADVISED = {
    "nothing stored": [],
    "both sides busy": machine(6, 95, 2, 88, max_staleness=2) + groups(20),
    "one round": machine(1, 55, 1, 45, trainings=1),
    "a slow start": started() + alone(loading__start=60),
    "a few seconds": spent("GPU 0: policy", sampling=5, waiting__disk=20),
    "a few groups": groups(10, lambda task: 4),
    "only the evaluations that stay": started() + alone(sampling__evaluation=60),
    "the provider's rate limit": started() + alone(waiting__rate_limit=70),
    "cut off, and scored": groups(20, change=changed(finish_reason="length")),
    "screened already": mostly([0, 4], change=changed(inclusion_probability=0.03)),
    "dropped, but sampling is cheap": started() + alone(training=90) + mostly([4]),
}


@pytest.mark.parametrize("case", ADVISED)
def test_the_advice_names_the_setting_and_the_reason(ask, case):
    records, setting, phrase = ADVISED[case]
    [advice] = ask("advice", records)
    assert advice["setting"] == setting
    assert phrase in f"{advice['reason']} {advice['change']}"
    assert max(map(len, advice.values())) <= 100  # a cell of `rollmill query`


@pytest.mark.parametrize("case", NOT_ADVISED)
def test_no_advice_when_nothing_would_help_much(ask, case):
    assert ask("advice", NOT_ADVISED[case]) == []


@pytest.mark.parametrize(("max_staleness", "rows"), [(0, 1), (2, 0)])
def test_advice_that_was_taken_on_a_resume_is_not_repeated(ask, max_staleness, rows):
    first = machine(1, 55, 1, 45)
    second = machine(1, 95, 1, 90, max_staleness=max_staleness, created_at=datetime.now(UTC))
    assert len(ask("advice", first + second)) == rows
    assert [row["seconds"] for row in ask("time", first + second)] == [200, 200]


@pytest.mark.parametrize(
    ("counts", "note"),
    [
        ({"preemptions": 0}, None),
        ({"preemptions": 3}, "at least: vLLM does not count the tokens of its preemptions (6)"),
        ({"preemptions": 0, "inexact_requests": 1}, "at least: the engine does not say"),
        ({}, "at least: the server has no /metrics"),
    ],
)
def test_tokens_computed_again_say_when_they_are_a_lower_bound(ask, counts, note):
    rows = [metric("engine", name, value=n) for name, n in (counts | {"computed_again": 9}).items()]
    [again] = ask("tokens", rows * 2)
    assert again["tokens"] == 18
    assert again["note"].startswith(note) if note else again["note"] is None


def test_the_report_and_the_queries_agree(cli):
    rows, held_out = groups(20, lambda task: 4 if task < 5 else 2), evaluation(0, 0.5, 4)
    stale = metric("round", "too_stale", text="g19")
    waits = spent("GPU 10: policy", sampling=30, sampling__last_replies=10, waiting__disk=50)
    waits += spent("GPU 10: policy", loading__start=5, waiting__other=5)
    write_run("run", [*rows, *held_out, stale, *waits, *spent("GPU 2: trainer", training=100)])

    def query(name):
        return cli("query", "run", name, "--format", "json").json()

    assert [list(row.values()) for row in query("time")] == [
        ["GPU 2", "trainer", 100, 0, 1, 0, 0, None, 0],
        ["GPU 10", "policy", 100, 0.4, 0, 0.05, 0.55, "disk", 0.1],
    ]
    parts = {"kept": rows[20:76], "dropped": rows[:20] + rows[76:], "evaluation": held_out}
    tokens = {name: sum(row.completion_tokens for row in own) for name, own in parts.items()}
    assert {row["outcome"]: row["tokens"] for row in query("tokens")} == tokens
    [advice] = query("advice")
    printed, page = cli("report", "run").out, Path("run-report.html").read_text()
    for text in advice.values():
        assert text in " ".join(printed.split()) and text in page
    assert "sampled or trained for 70% of the time" in page and f"{tokens['kept']:,}" in page
