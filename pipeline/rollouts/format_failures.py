"""Notices that nearly every reply fails the format, before a whole run is paid for."""

from collections import Counter
from collections.abc import Sequence

from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.rollouts.group import INVALID
from rollmill.schemas.records import Rollout

_LEAST_GROUPS, _LEAST_REPLIES = 16, 64
_WRONG_ANSWERS = ("not_worked_out", "not_evaluable")  # in the right form, so no setting would help


class FormatFailures:
    def __init__(self, env: Environment, most: float) -> None:
        self._env, self._most = env, most
        self._groups = self._replies = 0
        self._errors = Counter[str]()

    def observe(self, rows: Sequence[Rollout]) -> None:
        scored = [row for row in rows if row.status in ("ok", INVALID)]
        self._groups += bool(scored)
        self._replies += len(scored)
        # An environment may note a fault of form and still give the mark.
        errors = (row.format_error for row in scored if not row.correct)
        self._errors.update(error for error in errors if error and error not in _WRONG_ANSWERS)

    @property
    def are_too_many(self) -> bool:
        is_enough = self._groups >= _LEAST_GROUPS and self._replies >= _LEAST_REPLIES
        return is_enough and self._errors.total() > self._most * self._replies

    def describe(self) -> str:
        [(commonest, _)] = self._errors.most_common(1)
        return (
            f"{self._errors.total():,} of {self._replies:,} replies fail the format, most with "
            f"`{commonest}`. {self._env.format_advice(commonest)}"
        )
