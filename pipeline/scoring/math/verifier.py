"""The one verifier for all math: a reply and gold answers in, a verdict out."""

import os
from collections.abc import Sequence
from functools import lru_cache

from rollmill.pipeline.envs.task import Verdict
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.scoring.math.comparison import equivalent
from rollmill.pipeline.scoring.math.extraction import final_answer, gold_answer, last_box
from rollmill.pipeline.scoring.math.numerals import plain_decimal
from rollmill.pipeline.scoring.math.pool import NoVerdictError, WorkerPool
from rollmill.pipeline.scoring.thinking import after_thinking
from rollmill.pipeline.text import shortened, storable

_LONGEST_ANSWER = 2000
_LONGEST_IN_PROCESS = 200
_LONGEST_SHOWN = 200
_CACHED_COMPARISONS = 8192
_MOST_DEFAULT_WORKERS = 8


class _NeedsAlgebraError(Exception):
    pass


def _refuse_algebra(gold: str, answer: str) -> bool:
    raise _NeedsAlgebraError


class MathVerifier:
    """Safe to call from many threads. A worker starts only when a comparison needs sympy."""

    def __init__(
        self, timeout_s: float = 5, memory_mb: int = 1024, workers: int | None = None
    ) -> None:
        if workers is None:
            workers = min(os.cpu_count() or 1, _MOST_DEFAULT_WORKERS)
        if min(timeout_s, memory_mb, workers) <= 0:
            raise InputError("The math verifier's time, memory and workers must be above 0.")
        self._pool = WorkerPool(workers, timeout_s, memory_mb)
        # Failures are exceptions and so are not cached: a time-out may be a busy machine's.
        self._compare_cached = lru_cache(_CACHED_COMPARISONS)(self._compare)

    def check(self, reply: str, golds: Sequence[str], *, require_box: bool = False) -> Verdict:
        """Scores 1 if the reply's final answer equals any of `golds`. Blocks."""
        golds = [golds] if isinstance(golds, str) else golds
        golds = [gold for gold in map(gold_answer, golds) if gold]
        if not golds:
            return Verdict.failed("verifier_error", "The task has no gold answer.")
        answer = last_box(after_thinking(reply) or "") if require_box else final_answer(reply)
        if not answer:
            return Verdict(score=0.0, correct=False, format_error="no_answer")
        try:
            correct = answer in golds or self._matches_any(golds, answer)
        except NoVerdictError as error:
            return Verdict.failed(error.status, str(error))
        shown = storable(shortened(answer, _LONGEST_SHOWN))
        return Verdict(score=float(correct), correct=correct, given_answer=shown)

    def close(self) -> None:
        """Kills the workers. Comparisons that are under way fail."""
        self._pool.close()

    def _matches_any(self, golds: Sequence[str], answer: str) -> bool:
        failure = None
        for gold in golds:
            try:
                if self._matches(gold, answer):
                    return True
            except NoVerdictError as error:
                failure = error
        if failure:
            raise failure
        return False

    def _matches(self, gold: str, answer: str) -> bool:
        gold_number, number = plain_decimal(gold), plain_decimal(answer)
        if gold_number is not None and number is not None:
            return gold_number == number
        if max(len(gold), len(answer)) > _LONGEST_ANSWER:
            raise NoVerdictError(f"An answer of over {_LONGEST_ANSWER} characters is not compared.")
        return self._compare_cached(gold, answer)

    def _compare(self, gold: str, answer: str) -> bool:
        if max(len(gold), len(answer)) <= _LONGEST_IN_PROCESS:
            try:
                return equivalent(gold, answer, _refuse_algebra)
            except Exception:
                pass  # it needs sympy, or has a fault that the worker will report
        return self._pool.compare(gold, answer)
