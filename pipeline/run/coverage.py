"""How much of its tasks a run is to sample, and how much of them it has."""

import logging
from dataclasses import dataclass

from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.envs.row_environment import RowSettings
from rollmill.pipeline.envs.task import TaskKey
from rollmill.pipeline.rollouts.group import UNANSWERED
from rollmill.pipeline.run.context import RunContext
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.views import connect

log = logging.getLogger(__name__)

# A file's first pass has each of its rows once. Generated tasks repeat only by chance.
_COVERAGE = f"""
WITH sampled AS (
    SELECT task_index, any_value(task_hash) AS task_hash, bool_or(status = 'ok') AS scored,
           bool_or(status NOT IN {UNANSWERED}) AS answered
    FROM rollouts WHERE source <> 'demonstration' GROUP BY task_index
), marked AS (
    SELECT answered, bool_or(scored) OVER same_task AS done,
           task_index >= coalesce($end, min(task_index) OVER same_task + 1) AS again
    FROM sampled WHERE task_index >= $start WINDOW same_task AS (PARTITION BY task_hash)
)
SELECT count(*) FILTER (NOT again AND done), count(*) FILTER (NOT again AND NOT done),
       count(*) FILTER (again AND answered), count(*) FILTER (answered)
FROM marked
"""
_STORED = f"""
SELECT task_index, any_value(task_hash), bool_or(status NOT IN {UNANSWERED}), bool_or(status = 'ok')
FROM rollouts GROUP BY task_index ORDER BY task_index DESC
"""


@dataclass(frozen=True)
class FirstPass:
    """The task indices at which a run goes through its file once."""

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


@dataclass(frozen=True)
class Target:
    """What each round is to sample."""

    groups: int
    """The most."""
    keep: int | None
    end: int | None
    """The task index to stop at, so that no task is paid for again in place of a failed one."""
    first_pass: FirstPass


@dataclass(frozen=True)
class Coverage:
    total: int | None
    """None where tasks are generated without end."""
    done: int
    """With at least one verdict."""
    failed: int
    repeated: int
    """Groups of a task that had one before."""
    left: int | None
    """None where only the share kept will tell."""
    held_out: int
    bad_rows: int


def target_of(context: RunContext) -> Target:
    recipe, size = context.recipe, context.env.size("train") or 0
    if context.invocation.command != "generate" or not size:  # a `run` goes on from pass to pass
        return Target(recipe.group_limit, recipe.keep, None, FirstPass(0, size, size))
    once = _first_pass(context.folder, context.env, recipe.seed)
    if _ends_after_one_pass(context):
        return Target(min(once.groups, recipe.groups or once.groups), recipe.keep, once.end, once)
    further = max(0, recipe.group_limit - once.groups)
    end = once.end + further if context.invocation.fields.get("groups") else None
    return Target(recipe.group_limit, recipe.keep, end, once)


def kept_groups_required(context: RunContext) -> int:
    """A round that keeps fewer is short."""
    is_limit = _ends_after_one_pass(context) and context.recipe.filter.keep != "passed"
    return 0 if is_limit else context.recipe.keep or 0


def coverage_of(context: RunContext, target: Target) -> Coverage:
    env, once = context.env, target.first_pass
    size = env.size("train")
    with connect(context.folder) as database:
        [(done, failed, repeated, answered)] = database.execute(
            _COVERAGE, {"start": once.start, "end": once.end or None}
        ).fetchall()
    done, failed = done + len(once.had) - once.unscored, failed + once.unscored
    left = None
    if size:
        left = size - done - failed
    elif not target.keep:
        rounds = context.recipe.rounds if context.invocation.command == "run" else 1
        left = max(0, target.groups * rounds - answered)
    held_out = (size and env.size("eval")) or 0
    return Coverage(size, done, failed, repeated, left, held_out, getattr(env, "skipped", 0))


def _ends_after_one_pass(context: RunContext) -> bool:
    """`generate` goes through a file again only if the user's own flags ask for that much."""
    flags = context.invocation.fields
    # Where rows are kept one by one, a second pass would reach `keep` with the same tasks twice.
    is_asked = flags.get("groups") or (flags.get("keep") and context.recipe.filter.keep != "passed")
    return (
        context.invocation.command == "generate"
        and not is_asked
        and bool(context.env.size("train"))
    )


def _first_pass(folder: RunFolder, env: Environment, seed: int) -> FirstPass:
    """The order of a pass follows from the number of rows.

    If a release skips a row that used to count, the stored indices mean other tasks. The run then
    goes on in a new pass, without those that it has.
    """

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
