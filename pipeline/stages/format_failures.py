"""Notices that nearly every reply fails the format, before a whole run is paid for."""

from collections import Counter
from collections.abc import Sequence

from rollmill.pipeline.envs.base import Environment
from rollmill.schemas.records import Rollout

_LEAST_GROUPS, _LEAST_REPLIES = 16, 64


class FormatFailures:
    def __init__(self, env: Environment, most: float) -> None:
        self._env, self._most = env, most
        self._groups = self._replies = 0
        self._errors = Counter[str]()

    def observe(self, rows: Sequence[Rollout]) -> None:
        scored = [row for row in rows if row.status == "ok"]
        self._groups += bool(scored)
        self._replies += len(scored)
        # An environment may note a fault of form and still give the mark.
        self._errors.update(r.format_error for r in scored if r.format_error and not r.correct)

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
