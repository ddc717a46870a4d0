"""Accuracy, pass@k and comparisons, from tables of scores. The task is the unit of each.

A table of answers has task_index, sample_index, level, answer, score and correct. A table of
tasks is what `by_task` makes of it.
"""

import math
from dataclasses import dataclass

import polars as pl

from rollmill.pipeline.statistics import chance_of_a_pass, paired_interval, task_interval

BETTER, WORSE, UNDECIDED = "better", "worse", "not distinguishable"


@dataclass(frozen=True)
class PassAtK:
    estimate: float
    interval: tuple[float, float]
    tasks: int
    """Those with k verdicts or more."""


@dataclass(frozen=True)
class Comparison:
    """On the tasks where both policies have a verdict."""

    tasks: int
    accuracy: float
    opponent_accuracy: float
    difference: float
    interval: tuple[float, float]
    p_value: float
    verdict: str


@dataclass(frozen=True)
class Accuracy:
    accuracy: float
    """The mean over tasks of their mean scores; for relative scores, the win rate."""
    interval: tuple[float, float]
    tasks: int
    constant_baseline: float | None
    """The accuracy of always giving `constant_answer`, the commonest right answer."""
    constant_answer: str | None
    pass_at_k: dict[int, PassAtK]
    """Empty where the verdicts do not say `correct`."""
    comparison: Comparison | None


@dataclass(frozen=True)
class Duel:
    """Each answer meets the opponent's answer of the same number to the same task."""

    win_rate: float
    """A tie counts as half a win."""
    win_rate_interval: tuple[float, float]
    wins: int
    ties: int
    losses: int


def by_task(answers: pl.DataFrame) -> pl.DataFrame:
    return answers.group_by("task_index", maintain_order=True).agg(
        pl.col("level", "answer").first(),
        pl.col("score").mean(),
        verdicts=pl.col("correct").count(),
        right=pl.col("correct").sum(),
    )


def accuracy_of(tasks: pl.DataFrame, opponents: pl.DataFrame, kind: str, samples: int) -> Accuracy:
    scores, is_relative = tasks["score"].to_list(), kind == "relative"
    answers = tasks["answer"].drop_nulls().value_counts().sort("count", "answer")
    answer, count = answers.row(-1) if len(answers) and kind == "binary" else (None, 0)
    return Accuracy(
        accuracy=_mean(scores),
        interval=task_interval(scores, samples),
        tasks=len(tasks),
        constant_baseline=count / len(tasks) if count else None,
        constant_answer=answer,
        pass_at_k={} if is_relative else _pass_at_k(tasks, samples),
        comparison=None if is_relative else compare(tasks, opponents),
    )


def compare(tasks: pl.DataFrame, opponents: pl.DataFrame) -> Comparison | None:
    both = tasks.join(opponents, on="task_index", suffix="_opponent")
    if both.is_empty():
        return None
    ours, theirs = _mean(both["score"].to_list()), _mean(both["score_opponent"].to_list())
    interval, p_value = paired_interval((both["score"] - both["score_opponent"]).to_list())
    return Comparison(
        len(both), ours, theirs, ours - theirs, interval, p_value, verdict_of(interval, even=0)
    )


def duel_of(answers: pl.DataFrame, opponents: pl.DataFrame, kind: str, samples: int) -> Duel | None:
    if kind != "relative":
        both = answers.join(opponents, on=["task_index", "sample_index"], suffix="_opponent")
        answers = both.with_columns(score=outcome(pl.col("score") - pl.col("score_opponent")))
    if answers.is_empty():
        return None
    rates = by_task(answers)["score"].to_list()
    wins, ties, losses = (int((answers["score"] == value).sum()) for value in (1, 0.5, 0))
    return Duel(_mean(rates), task_interval(rates, samples), wins, ties, losses)


def outcome(lead: pl.Expr) -> pl.Expr:
    """1 for a win, a half for a tie and 0 for a loss."""
    return (lead.sign() + 1) / 2


def verdict_of(interval: tuple[float, float], *, even: float) -> str:
    return BETTER if interval[0] > even else WORSE if interval[1] < even else UNDECIDED


def _pass_at_k(tasks: pl.DataFrame, samples: int) -> dict[int, PassAtK]:
    counts, found = tasks.select("verdicts", "right").rows(), {}
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        if chances := [chance_of_a_pass(n, right, k) for n, right in counts if n >= k]:
            found[k] = PassAtK(_mean(chances), task_interval(chances, samples), len(chances))
    return found


def _mean(values: list[float]) -> float:
    return math.fsum(values) / len(values)
