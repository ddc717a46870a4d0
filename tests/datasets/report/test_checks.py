"""Each finding fires alone on a run with its fault, and not on a healthy run or on little data."""

import pytest

from support.synthetic_runs import (
    duels,
    evaluation,
    groups,
    healthy,
    metric,
    updates,
    votes,
    write_run,
)


def findings_of(cli, records):
    figures = cli("report", write_run("run", records), "--groups", 0, "--json").json()
    return {finding["name"]: finding for finding in figures["findings"]}


def last_answer(**columns):
    def change(row):
        for name, value in columns.items() if row.sample_index == 3 else ():
            setattr(row, name, value)

    return change


def says_one(row):
    row.given_answer = "1"


def paid_by_length(row):
    row.completion_tokens += 100 * row.correct


def unreadable(row):
    row.format_error = None if row.correct else "answer"


def wrong_ones_run_on(row):
    row.finish_reason = "stop" if row.correct else "length"


def runs_on(row):
    row.finish_reason = "length"


def runs_on_in_hard_tasks(row):
    row.finish_reason = "length" if row.task_index % 2 else "stop"


FAILED = last_answer(status="request_failed", error="timed out", score=None, reward=None)
CUT_OFF = last_answer(finish_reason="length", format_error="cut_off")

# A finding, the rows that show it as a function of their amount, and what it must say.
FAULTS = [
    ("few_kept", lambda n: groups(n, lambda task: 4 if task % 10 else 2), ["10%", "harder"]),
    ("few_kept", lambda n: groups(n, lambda task: 0), ["No group", "easier"]),
    ("errors", lambda n: groups(n, change=FAILED), ["25%", "request_failed", "timed out"]),
    ("cut_off", lambda n: groups(n, change=CUT_OFF), ["25%", "sampling.max_tokens"]),
    ("cut_off", lambda n: groups(n, change=wrong_ones_run_on), ["50%", "120 of 240"]),
    ("format", lambda n: groups(n, change=unreadable), ["50%", "120 of 240"]),
    ("collapse", lambda n: groups(n, change=says_one), ["100% of round 1's answers are “1”"]),
    ("collapse", lambda n: evaluation(2, 0.9, n, given_answer="1"), ["policy 2's held-out"]),
    ("length_bias", lambda n: groups(n, change=paid_by_length), ["+0.9", "60 groups"]),
    ("position_bias", lambda n: votes(0.9, n), ["shown first", "90% of 60 votes"]),
    ("position_bias", lambda n: votes(0.1, n), ["shown second", "90% of 60 votes"]),
    ("judge_failures", lambda n: votes(0, n, status="unreadable", verdict=None), ["60 of 60"]),
    ("regression", lambda n: evaluation(0, 0.7, n) + evaluation(1, 0.5, n), ["Use policy 0"]),
    (
        "regression",
        lambda n: evaluation(0, 0.9, n) + evaluation(1, 0.4, n) + evaluation(2, 0.4, n),
        ["Policy 2 scores 40%", "policy 0 scored 90%"],
    ),
    ("no_gain", lambda n: evaluation(0, 0.6, 2 * n) + evaluation(3, 0.6, 2 * n), ["0 and 3"]),
    ("below_baseline", lambda n: evaluation(0, 0.1, n), ["scores 10%", "scores 15%"]),
    ("lost_to_opponent", lambda n: duels(0.2, n), ["20%"]),
    ("entropy_collapse", lambda n: updates([1.0] * (n // 2) + [0.1] * (n // 2)), ["1 to 0.1"]),
]
NAMES = [fault[0] for fault in FAULTS]


@pytest.mark.parametrize(("name", "rows", "phrases"), FAULTS, ids=NAMES)
def test_a_fault_is_found(cli, name, rows, phrases):
    findings = findings_of(cli, rows(60))
    assert list(findings) == [name]
    assert findings[name]["advice"]
    for phrase in phrases:
        assert phrase in " ".join(findings[name].values())


@pytest.mark.parametrize("rows", [fault[1] for fault in FAULTS], ids=NAMES)
def test_a_few_rows_are_no_evidence(cli, rows):
    assert findings_of(cli, rows(4)) == {}


def test_every_check_passes_a_healthy_run(cli):
    figures = cli("report", write_run("run", healthy()), "--json").json()
    assert figures["findings"] == []
    assert len(figures["passed"]) == len(set(NAMES) - {"lost_to_opponent"})


def test_a_doubtful_figure_is_neither_found_nor_passed(cli):
    figures = cli("report", write_run("run", votes(0.7, 30)), "--json").json()
    assert figures["findings"] == []
    assert figures["passed"] == ["0% of the judge's requests gave no verdict"]


def always_one(row):
    row.answer = row.given_answer = "1"


def easy_tasks_are_long(row):
    row.completion_tokens += 500 * (row.task_index % 2)


@pytest.mark.parametrize(
    "rows",
    [
        pytest.param(duels(0.6), id="a policy that wins"),
        pytest.param(groups(change=always_one), id="tasks that share their answer"),
        pytest.param(groups(right=lambda t: 1 + t % 2 * 2, change=easy_tasks_are_long), id="long"),
        pytest.param(groups(right=lambda task: 1, size=1), id="a teacher's single answers"),
        pytest.param(updates([2.0] * 20 + [0.1] * 20, "sft"), id="the entropy of SFT"),
        pytest.param(evaluation(0, 0.3) + evaluation(1, 0.62) + evaluation(2, 0.6), id="a dip"),
    ],
)
def test_what_only_looks_like_a_fault(cli, rows):
    assert findings_of(cli, rows) == {}


def test_replies_that_score_though_cut_off_are_no_problem(cli):
    figures = cli("report", write_run("run", groups(change=runs_on)), "--json").json()
    assert figures["findings"] == []
    passed = "100% of replies were cut off, and 50% of those were right all the same"
    assert passed in figures["passed"]


@pytest.mark.parametrize(
    "rows",
    [
        groups(right=lambda task: int(task % 4 == 0), change=runs_on),
        groups(right=lambda task: 1 if task % 2 else 3, change=runs_on_in_hard_tasks),
    ],
    ids=["hardly any is right", "far fewer than of the finished are right"],
)
def test_cut_off_replies_that_are_right_by_luck_are_a_problem(cli, rows):
    assert "cut_off" in findings_of(cli, rows)


def test_groups_that_curation_removed_are_not_held_against_the_filter(cli):
    rows = groups(300)
    for row in rows[120:]:
        row.removed, row.kept, row.drop_reason = True, False, "duplicate"
    assert findings_of(cli, rows) == {}


def test_stored_warnings_are_shown_once_for_each_kind(cli):
    warnings = [metric("warning", "logprob_gap", n, text=f"Gap {n}.") for n in (2, 3, 5)]
    findings = findings_of(cli, [*warnings, metric("warning", "brand_new", text="Look out.")])
    assert [(one["title"], one["evidence"]) for one in findings.values()] == [
        ("Brand new in round 1", "Look out."),
        ("The sampler and the trainer disagree in 3 rounds, from 2 to 5", "Gap 5."),
    ]
