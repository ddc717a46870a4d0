"""What a run has learned about its tasks: which are solved, and how to screen the next group."""

from collections.abc import Sequence
from math import fsum

from rollmill.pipeline.curriculum.screening import Plan, Screener
from rollmill.pipeline.envs.task import TaskKey
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.run.context import RunContext
from rollmill.pipeline.store.views import connect
from rollmill.schemas.records import Rollout

_STREAKS = """
SELECT task_hash, count(*) FROM (
    SELECT task_hash, group_seq,
           max(group_seq) FILTER (pass_rate < 1) OVER (PARTITION BY task_hash) AS last_miss
    FROM rollouts WHERE source = 'sampled' AND pass_rate IS NOT NULL
) WHERE group_seq > coalesce(last_miss, -1) GROUP BY task_hash
"""
_RECENT_FIRSTS = """
SELECT sum(score)::INTEGER FROM rollouts
WHERE source = 'sampled' AND sample_index < {first}
  AND group_seq >= (SELECT max(group_seq) FROM rollouts) - {window}
GROUP BY group_seq HAVING count(score) = {first} ORDER BY group_seq
"""


def screener_for(context: RunContext) -> Screener | None:
    recipe = context.recipe
    if not recipe.screen.enabled:
        return None
    if context.env.score_kind != "binary":
        raise InputError(
            f"--screen needs answers that are right or wrong, and the scores of {recipe.env.name} "
            f"are {context.env.score_kind}."
        )
    screener = Screener(recipe.screen, recipe.filter, recipe.sampling.group_size)
    if screener.first >= recipe.sampling.group_size:
        raise InputError(
            f"--screen looks at {screener.first} answers first, so it needs larger groups than "
            f"{recipe.sampling.group_size}."
        )
    return screener


class TaskMemory:
    def __init__(self, context: RunContext) -> None:
        self._env, self._recipe = context.env, context.recipe
        self._screener = screener = screener_for(context)
        self.first = screener.first if screener else None
        self._retires = self._recipe.curriculum.retire_solved
        self._repeats = bool(self._env.size("train")) and not self._env.levels
        self._remembers = self._retires or (screener is not None and self._repeats)
        self._streaks: dict[str, int] = {}
        """Of each task whose latest groups were all right, their answers."""
        if context.folder.parts("rollouts") and (screener or self._remembers):
            with connect(context.folder) as database:
                if self._remembers:
                    self._streaks = dict(database.execute(_STREAKS).fetchall())
                if screener:
                    recent = _RECENT_FIRSTS.format(first=screener.first, window=screener.window)
                    screener.observe(right for (right,) in database.execute(recent).fetchall())

    @property
    def may_retire(self) -> bool:
        return self._retires and bool(self._streaks)

    def is_retired(self, key: TaskKey) -> bool:
        return self._streak(key) >= self._recipe.sampling.group_size

    def plan_for(self, key: TaskKey) -> Plan | None:
        if self._screener is None:
            return None
        is_solved = self._repeats and self._streak(key) >= self._screener.first
        return self._screener.plan.for_solved_task() if is_solved else self._screener.plan

    def observe(self, rows: Sequence[Rollout]) -> float | None:
        """Returns an unbiased pass rate, which that of a group that could have stopped is not."""
        task, pass_rate = rows[0].task_hash, rows[0].pass_rate
        if self._remembers and pass_rate == 1:
            self._streaks[task] = self._streaks.get(task, 0) + len(rows)
        elif pass_rate is not None:
            self._streaks.pop(task, None)
        if self._screener is None:
            return pass_rate
        scores = [row.score for row in rows[: self.first] if row.score is not None]
        if len(scores) == self.first:
            self._screener.observe([round(fsum(scores))])
        return fsum(scores) / len(scores) if scores else None

    def _streak(self, key: TaskKey) -> int:
        return self._streaks.get(self._env.task(key).content_hash, 0) if self._streaks else 0
