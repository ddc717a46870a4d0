"""The estimates and intervals of an evaluation: on paper, and by simulation."""

import itertools
import math
import random
from statistics import fmean

import polars as pl
import pytest

from rollmill.pipeline.evaluation.figures import accuracy_of, by_task, compare, duel_of
from rollmill.pipeline.statistics import (
    chance_of_a_pass,
    paired_interval,
    task_interval,
    wilson_interval,
)

TRIALS = 1500


def answers(*tasks):
    """Each task is a string with a 1 or a 0 for each verdict, and a - for an error."""
    rows = [
        (index, number, 1, "gold", float(mark), mark == "1")
        for index, marks in enumerate(tasks)
        for number, mark in enumerate(marks)
        if mark != "-"
    ]
    columns = ["task_index", "sample_index", "level", "answer", "score", "correct"]
    return pl.DataFrame(rows, columns, orient="row")


def test_pass_at_k_is_the_share_of_all_draws_that_hold_a_right_answer():
    for right, k in itertools.product(range(7), range(1, 7)):
        draws = itertools.combinations([1] * right + [0] * (6 - right), k)
        assert chance_of_a_pass(6, right, k) == pytest.approx(fmean(map(any, draws)))
    assert chance_of_a_pass(5000, 1, 2500) == pytest.approx(0.5)


def test_an_error_is_not_a_wrong_answer_and_every_task_weighs_the_same():
    tasks = by_task(answers("10000", "00000", "11---", "-----"))
    result = accuracy_of(tasks, tasks.clear(), "binary", 5)
    assert (result.accuracy, result.tasks) == (pytest.approx((0.2 + 0 + 1) / 3), 3)
    assert (result.constant_baseline, result.comparison) == (1, None)
    assert {k: (part.estimate, part.tasks) for k, part in result.pass_at_k.items()} == {
        1: (pytest.approx(0.4), 3),
        2: (pytest.approx((0.4 + 0 + 1) / 3), 3),
        4: (pytest.approx((0.8 + 0) / 2), 2),
        5: (0.5, 2),
    }


def test_answers_narrow_an_interval_only_where_they_differ():
    assert task_interval([1.0] * 30 + [0.0] * 10, 8) == pytest.approx(wilson_interval(0.75, 40))
    assert task_interval([0.0] * 40, 8) == pytest.approx(wilson_interval(0, 40))
    # 40 tasks count as 40 * (40 / 4 + 1) / (40 / 16 + 1).
    assert task_interval([0.25, 0.75] * 20, 4) == pytest.approx(wilson_interval(0.5, 440 / 3.5))
    assert task_interval([0.25, 0.75] * 20, 1) == wilson_interval(0.5, 40)


def test_a_paired_difference_worked_out_on_paper():
    ours = answers(*"1" * 8, *"0" * 2, *"1" * 8, "1", "-")
    theirs = answers(*"0" * 8, *"1" * 2, *"1" * 8, "-", "1")
    result = compare(by_task(ours), by_task(theirs))
    assert (result.tasks, result.accuracy, result.opponent_accuracy) == (18, 16 / 18, 10 / 18)
    assert result.difference == pytest.approx(1 / 3)
    # 9 of 20 won and 3 lost: 0.3 ± 1.96 * sqrt((0.6 - 0.09) / 20), so z is 1.8787.
    assert result.interval == pytest.approx((-0.0130, 0.6130), abs=1e-4)
    assert result.p_value == pytest.approx(0.0603, abs=1e-4)
    assert result.verdict == "not distinguishable"


@pytest.mark.parametrize(
    ("won", "lost", "verdict"), [(5, 0, "not distinguishable"), (6, 0, "better"), (0, 6, "worse")]
)
def test_a_few_discordant_tasks_decide_as_in_the_exact_sign_test(won, lost, verdict):
    ours, theirs = answers(*("1" * won).ljust(100, "0")), answers(*("1" * lost).rjust(100, "0"))
    result = compare(by_task(ours), by_task(theirs))
    assert result.verdict == verdict
    assert result.p_value == pytest.approx(2 * 0.5 ** (won + lost), abs=0.01)


def test_an_interval_has_a_width_where_all_tasks_agree():
    half = 1.959964 * math.sqrt(2) / 100
    assert paired_interval([0.0] * 98) == (pytest.approx((-half, half)), 1)
    for count in (1, 2, 50):
        (low, high), _ = paired_interval([1.0] * count)
        assert -1 <= low < high == 1


def test_each_answer_meets_the_opponents_answer_of_its_number():
    duel = duel_of(answers("1100", "1-11"), answers("1010", "000-"), "binary", 4)
    assert (duel.wins, duel.ties, duel.losses, duel.win_rate) == (3, 2, 1, (0.5 + 1) / 2)


def right_answers(rng, chance, samples):
    return sum(rng.random() < chance for _ in range(samples))


@pytest.mark.parametrize(
    ("tasks", "a", "b", "k"),
    [(50, 0.3, 0.3, 1), (50, 5, 5, 1), (15, 0.2, 2, 1), (50, 0.3, 3, 4), (50, 2, 1, 8)],
)
def test_the_interval_of_pass_at_k_covers_the_truth(tasks, a, b, k):
    """Tasks' chances follow Beta(a, b), so the answers to one task are correlated."""
    rng, truth = random.Random(0), 1 - math.prod((b + i) / (a + b + i) for i in range(k))
    estimates, covered = [], 0
    for _ in range(TRIALS):
        right = (right_answers(rng, rng.betavariate(a, b), 8) for _ in range(tasks))
        chances = [chance_of_a_pass(8, count, k) for count in right]
        low, high = task_interval(chances, 8)
        covered += low <= truth <= high
        estimates.append(fmean(chances))
    assert fmean(estimates) == pytest.approx(truth, abs=0.005)
    assert 0.935 <= covered / TRIALS < 0.998


@pytest.mark.parametrize(
    ("tasks", "samples", "changed", "lost"),
    [(30, 1, 0.04, 0), (100, 1, 0.04, 0), (100, 1, 0.5, 0.5), (50, 1, 0.6, 0.2), (50, 4, 0.6, 0.2)],
)
def test_the_paired_interval_covers_the_truth(tasks, samples, changed, lost):
    """A share of tasks is `changed`: `lost` of those are always wrong now, the rest right."""
    rng, truth, covered = random.Random(0), changed * (0.5 - lost), 0
    for _ in range(TRIALS):
        changes = []
        for _ in range(tasks):
            before = after = rng.choice([0, 1] if samples == 1 else [0, 0.5, 1])
            if rng.random() < changed:
                after = rng.random() >= lost
            lead = right_answers(rng, after, samples) - right_answers(rng, before, samples)
            changes.append(lead / samples)
        (low, high), p_value = paired_interval(changes)
        covered += low <= truth <= high
        assert (p_value < 0.05) == (not low <= 0 <= high)
    assert covered / TRIALS >= 0.935
