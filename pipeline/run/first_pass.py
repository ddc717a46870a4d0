"""Where `generate` goes through a file once, if the run began under another reading of that file.

The order of a pass follows from the number of rows. If a release skips a row that used to count,
the stored indices mean other tasks. The run then goes on in a new pass, without those that it has.
"""

import logging
from dataclasses import dataclass

from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.envs.row_environment import RowSettings
from rollmill.pipeline.envs.task import TaskKey
from rollmill.pipeline.rollouts.group import UNANSWERED
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.views import connect

log = logging.getLogger(__name__)

_STORED = f"""
SELECT task_index, any_value(task_hash), bool_or(status NOT IN {UNANSWERED}), bool_or(status = 'ok')
FROM rollouts GROUP BY task_index ORDER BY task_index DESC
"""


@dataclass(frozen=True)
class FirstPass:
    start: int
    end: int
    groups: int
    """That the run has when it has been through the file."""
    had: frozenset[int] = frozenset()
    """The indices of the tasks that were answered before `start`."""
    unscored: int = 0
    """How many of those have no verdict."""

    def skips(self, index: int) -> bool:
        return index < self.start or index in self.had


def first_pass(folder: RunFolder, env: Environment, seed: int) -> FirstPass:
    def hash_at(index: int) -> str:
        return env.task(TaskKey(seed, "train", index, None)).content_hash

    size, stored = env.size("train") or 0, []
    if size and isinstance(env.settings, RowSettings):
        with connect(folder) as database:
            stored = database.execute(_STORED).fetchall()
    moved = next((index for index, task, *_ in stored if hash_at(index) != task), None)
    if moved is None:
        return FirstPass(0, size, size)
    start = (moved // size + 1) * size
    before = [(task, ok) for index, task, answered, ok in stored if answered and index < start]
    tasks, scored = {task for task, _ in before}, {task for task, ok in before if ok}
    had = {index: task for index in range(start, start + size) if (task := hash_at(index)) in tasks}
    log.warning(
        "The task file is read otherwise than when this run began. %d of its %d tasks were sampled "
        "as they now read, and are not sampled again.",
        len(had),
        size,
    )
    unscored = sum(task not in scored for task in had.values())
    return FirstPass(start, start + size, len(before) + size - len(had), frozenset(had), unscored)
