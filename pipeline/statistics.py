"""Figures about stored rows, for metrics and summaries."""

import math
from collections.abc import Sequence

_Z_95 = 1.959964


def wilson_interval(share: float, count: float) -> tuple[float, float]:
    """95%. Unlike the normal one, it stays inside 0 to 1 and is not empty at either end."""
    spread = _Z_95**2 / count
    centre = (share + spread / 2) / (1 + spread)
    half = math.sqrt(spread * share * (1 - share) + spread**2 / 4) / (1 + spread)
    return max(0.0, centre - half), min(1.0, centre + half)


def task_interval(scores: Sequence[float], samples: int) -> tuple[float, float]:
    """95%, for the mean of one score a task, each made from `samples` answers.

    Wilson's interval takes every task for a 0 or a 1. Scores made from several answers vary less,
    so they count as that many more tasks: Kish's effective sample size.
    """
    count = len(scores)
    mean = math.fsum(scores) / count
    share = min(1.0, max(0.0, mean))
    if samples == 1:
        return wilson_interval(share, count)
    squares = math.fsum((score - mean) ** 2 for score in scores)
    # The 1s keep a few tasks that happen to agree from passing for very many.
    return wilson_interval(share, count * (count * share * (1 - share) + 1) / (squares + 1))


def paired_interval(changes: Sequence[float]) -> tuple[tuple[float, float], float]:
    """The 95% interval of the mean change over tasks, and the two-sided p-value that matches it.

    Bonett and Price's: the normal interval after adding one task won and one lost, so that it
    has a width even where no task changed.
    """
    padded = [*changes, 1.0, -1.0]
    centre, limit = math.fsum(padded) / len(padded), max(map(abs, padded))
    error = math.sqrt(math.fsum((change - centre) ** 2 for change in padded)) / len(padded)
    interval = max(-limit, centre - _Z_95 * error), min(limit, centre + _Z_95 * error)
    return interval, math.erfc(abs(centre) / error / math.sqrt(2))


def chance_of_a_pass(answers: int, right: int, k: int) -> float:
    """That k of a task's answers, drawn without replacement, hold a right one: unbiased pass@k."""
    return 1 - math.comb(answers - right, k) / math.comb(answers, k)
