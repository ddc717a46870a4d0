"""What a run has learned about its tasks: which are solved, and how to screen the next group."""

from collections.abc import Sequence
from math import fsum

from rollmill.pipeline.curriculum.screening import ScreeningPlan, screener_for
from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.envs.row_environment import RowEnvironment
from rollmill.pipeline.envs.task import Task, TaskKey
from rollmill.pipeline.recipe.schema import Recipe
from rollmill.pipeline.store.folder import RunFolder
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


class TaskHistory:
    def __init__(self, recipe: Recipe, env: Environment, folder: RunFolder) -> None:
        self._recipe, self._env = recipe, env
        self._screener = screener = screener_for(recipe, env.score_kind)
        self.first = screener.first if screener else None
        """How many answers of each group screening always lets be sampled."""
        self._retires = recipe.curriculum.retire_solved
        self._repeats = not env.levels and bool(
            isinstance(env, RowEnvironment) or env.size("train")
        )
        self._remembers = self._retires or (screener is not None and self._repeats)
        self._streaks: dict[str, int] = {}
        """Of each task whose latest groups were all right, their answers."""
        self._unsolved_index = 0
        if folder.parts("rollouts") and (screener or self._remembers):
            with connect(folder) as database:
                if self._remembers:
                    self._streaks = dict(database.execute(_STREAKS).fetchall())
                if screener:
                    recent = _RECENT_FIRSTS.format(first=screener.first, window=screener.window)
                    screener.observe(right for (right,) in database.execute(recent).fetchall())

    def is_retired(self, task: Task) -> bool:
        return self._retires and self._streak(task) >= self._recipe.sampling.group_size

    def are_all_retired(self, level: int | None) -> bool:
        """It looks on from the last task that was not, so a pass over the tasks stays linear."""
        for _ in range(size := self._env.size("train") or 0):
            key = TaskKey(self._recipe.seed, "train", self._unsolved_index, level)
            if not self.is_retired(self._env.task(key)):
                return False
            self._unsolved_index = (self._unsolved_index + 1) % size
        return size > 0

    def screening_plan(self, task: Task) -> ScreeningPlan | None:
        if self._screener is None:
            return None
        is_solved = self._repeats and self._streak(task) >= self._screener.first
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

    def _streak(self, task: Task) -> int:
        return self._streaks.get(task.content_hash, 0)
