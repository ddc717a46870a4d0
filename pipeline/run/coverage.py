"""How much of its tasks a run is to sample, and how much of them it has."""

from dataclasses import dataclass

from rollmill.pipeline.rollouts.group import UNANSWERED
from rollmill.pipeline.run.context import RunContext
from rollmill.pipeline.store.views import connect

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


@dataclass(frozen=True)
class Target:
    """What each round is to sample."""

    groups: int
    """The most."""
    keep: int | None
    end: int | None
    """The task index to stop at, so that no task is paid for again in place of a failed one."""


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
    """`generate` goes through a file again only if the user's own flags ask for that much."""
    recipe, flags, size = context.recipe, context.invocation.fields, context.env.size("train")
    if context.invocation.command != "generate" or not size:
        return Target(recipe.group_limit, recipe.keep, None)
    once = context.first_pass
    if flags.get("groups"):
        further = max(0, recipe.group_limit - once.groups)
        return Target(recipe.group_limit, recipe.keep, once.end + further)
    if flags.get("keep"):
        return Target(recipe.group_limit, recipe.keep, None)
    return Target(min(once.groups, recipe.groups or once.groups), recipe.keep, once.end)


def coverage_of(context: RunContext) -> Coverage:
    env, target = context.env, target_of(context)
    size, once = env.size("train"), context.first_pass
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
