"""The one verifier for all math: a reply and gold answers in, a verdict out."""

import os
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.scoring.math.answer_form import is_copy, is_worked_out
from rollmill.pipeline.scoring.math.comparison import equivalent
from rollmill.pipeline.scoring.math.extraction import (
    final_answer,
    gold_answer,
    is_placeholder,
    last_box,
)
from rollmill.pipeline.scoring.math.notation import tidy
from rollmill.pipeline.scoring.math.numerals import plain_decimal
from rollmill.pipeline.scoring.math.pool import ComparisonPool, EvaluationError, NoVerdictError
from rollmill.pipeline.scoring.math.structure import read
from rollmill.pipeline.scoring.verdict import Verdict, after_thinking
from rollmill.pipeline.text import shortened

_LONGEST_ANSWER = 2000
_LONGEST_IN_PROCESS = 200
_LONGEST_SHOWN = 200
_CACHED_COMPARISONS = 8192
_MOST_DEFAULT_WORKERS = 8
_HARMLESS_ANSWER = r"\sqrt{2}+1"

_Result = Literal["right", "wrong", "not_worked_out", "not_evaluable"]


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
        self._timeout_s = timeout_s
        self._pool = ComparisonPool(workers, memory_mb)
        # A NoVerdictError is not cached: the next worker may be sound.
        self._compare_cached = lru_cache(_CACHED_COMPARISONS)(self._compare)

    def check(
        self,
        reply: str,
        golds: Sequence[str],
        *,
        question: str = "",
        require_box: bool = False,
        require_worked_out: bool = False,
    ) -> Verdict:
        """Scores 1 if the reply's final answer equals any of `golds`, and is no copy of `question`.

        Blocks.
        """
        golds = [golds] if isinstance(golds, str) else golds
        golds = [gold for gold in map(gold_answer, golds) if gold and not is_placeholder(gold)]
        if not golds:
            return Verdict.failed("verifier_error", "The task has no gold answer.")
        answer = last_box(after_thinking(reply) or "") if require_box else final_answer(reply)
        if not answer:
            return Verdict(score=0.0, correct=False, format_error="no_answer")
        shown = shortened(answer, _LONGEST_SHOWN)
        failure, fault = None, None
        for gold in golds if answer not in golds else [answer]:
            try:
                outcome = self._judge(gold, answer, question, require_worked_out)
            except NoVerdictError as error:
                failure = error
                continue
            if outcome == "right":
                return Verdict(score=1.0, correct=True, given_answer=shown)
            if outcome != "wrong":
                fault = outcome
        if failure:
            return Verdict.failed(failure.status, str(failure))
        return Verdict(score=0.0, correct=False, given_answer=shown, format_error=fault)

    def are_equal(self, one: str, other: str) -> bool:
        """Two answers, of which neither is gold. One that cannot be evaluated equals no other."""
        if None not in (numbers := (plain_decimal(one), plain_decimal(other))):
            return numbers[0] == numbers[1]
        if max(len(one), len(other)) > _LONGEST_ANSWER:
            return one == other
        return self._compare_cached(one, other, self._timeout_s) is True

    def close(self) -> None:
        """Kills the workers. Comparisons that are under way fail."""
        self._pool.close()

    def _judge(self, gold: str, answer: str, question: str, require_worked_out: bool) -> _Result:
        if answer == gold:
            return "right"
        if require_worked_out and not is_worked_out(answer, gold):
            return "not_worked_out"
        gold_number, number = plain_decimal(gold), plain_decimal(answer)
        if gold_number is not None and number is not None:
            return "right" if gold_number == number else "wrong"
        if len(gold) > _LONGEST_ANSWER:
            raise NoVerdictError(f"The gold answer has over {_LONGEST_ANSWER} characters.")
        if len(answer) > _LONGEST_ANSWER:
            return "not_evaluable"
        equal = self._compare_cached(gold, answer, self._timeout_s)
        if isinstance(equal, str):
            self._check_gold(gold)
            return "not_evaluable"
        if not equal:
            return "wrong"

        def equals_gold(stated: str) -> bool:
            return self._compare_cached(gold, stated, self._timeout_s) is True

        try:
            return "not_worked_out" if is_copy(answer, gold, question, equals_gold) else "right"
        except RecursionError:
            return "not_evaluable"

    def _check_gold(self, gold: str) -> None:
        """An answer is blamed for a failure only if the gold leaves it half of the time."""
        for value in read(tidy(gold)).values():
            if plain_decimal(value) is not None:
                continue
            cause = self._compare_cached(value, _HARMLESS_ANSWER, self._timeout_s / 2)
            if isinstance(cause, str):
                raise NoVerdictError(f"The gold answer cannot be evaluated: {cause}.")

    def _compare(self, gold: str, answer: str, limit_s: float) -> bool | str:
        """Whether they are equal, or why they cannot be evaluated."""
        if max(len(gold), len(answer)) <= _LONGEST_IN_PROCESS:
            try:
                return equivalent(gold, answer, _refuse_algebra)
            except Exception:
                pass  # it needs sympy, or has a fault that the worker will report
        try:
            return self._pool.compare(gold, answer, limit_s)
        except EvaluationError as error:
            return str(error)
