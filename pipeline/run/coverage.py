"""How much of its tasks a run is to sample, and how much of them it has."""

from dataclasses import dataclass

from rollmill.pipeline.rollouts.group import UNANSWERED
from rollmill.pipeline.run.context import RunContext
from rollmill.pipeline.run.row_queue import RowQueue, file_of
from rollmill.pipeline.run.stored_turns import StoredTurns
from rollmill.pipeline.store.views import connect

# A file's first pass has each of its rows once. Generated tasks repeat only by chance.
_COVERAGE = f"""
WITH sampled AS (
    SELECT task_index, any_value(task_hash) AS task_hash, bool_or(status = 'ok') AS scored,
           bool_or(status NOT IN {UNANSWERED}) AS answered
    FROM rollouts WHERE source <> 'demonstration' GROUP BY task_index
), marked AS (
    SELECT answered, bool_or(scored) OVER same_task AS done,
           task_index >= coalesce($1, min(task_index) OVER same_task + 1) AS again
    FROM sampled WINDOW same_task AS (PARTITION BY task_hash)
)
SELECT count(*) FILTER (NOT again AND done), count(*) FILTER (NOT again AND NOT done),
       count(*) FILTER (again AND answered), count(*) FILTER (answered)
FROM marked
"""


@dataclass(frozen=True)
class Target:
    """What each round is to sample."""

    most: int | None
    """Groups. None: one for each task."""
    keep: int | None
    end: int | None
    """The number of tasks' turns to stop at, so that none is paid for again in place of a failed
    one."""
    size: int = 0
    """The number of tasks, unless they have no end or come from `rows`."""
    rows: RowQueue | None = None
    """Where `generate` goes through a file."""
    is_one_pass: bool = False

    @property
    def groups_in_one_pass(self) -> int:
        return self.rows.groups_in_one_pass if self.rows else self.size

    @property
    def groups(self) -> int:
        """The most."""
        if self.most is None:
            return self.groups_in_one_pass
        return min(self.most, self.groups_in_one_pass) if self.is_one_pass else self.most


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
    recipe = context.recipe
    if context.invocation.command != "generate":  # a `run` goes on from pass to pass
        return Target(recipe.group_limit, recipe.keep, None)
    file = file_of(context.env)
    rows, size = (RowQueue(context, file), 0) if file else (None, context.env.size("train") or 0)
    if _ends_after_one_pass(context):
        return Target(recipe.groups, recipe.keep, size, size, rows, is_one_pass=True)
    has_end = (rows or size) and context.invocation.fields.get("groups")
    end = max(size, recipe.group_limit) if has_end else None
    return Target(recipe.group_limit, recipe.keep, end, size, rows)


def kept_groups_required(context: RunContext) -> int:
    """A round that keeps fewer is short."""
    is_limit = _ends_after_one_pass(context) and context.recipe.filter.keep != "passed"
    return 0 if is_limit else context.recipe.keep or 0


def coverage_of(context: RunContext, target: Target) -> Coverage:
    env = context.env
    size = env.size("train")
    if target.rows:
        turns, file = StoredTurns(context.folder), target.rows.file
        done = int((turns.by_task(file, turns.scored) > 0).sum())
        failed = int((turns.by_task(file, turns.taken) > 0).sum()) - done
        answers = turns.by_task(file, turns.answered)
        repeated = int(answers.sum() - (answers > 0).sum())
    else:
        with connect(context.folder) as database:
            [(done, failed, repeated, answered)] = database.execute(
                _COVERAGE, [size or None]
            ).fetchall()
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
        and bool(file_of(context.env) or context.env.size("train"))
    )
