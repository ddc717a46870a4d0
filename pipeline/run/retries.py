"""Which tasks `generate` samples again when it is repeated, and how each task's last try ended."""

from dataclasses import dataclass

from rollmill.pipeline.run.context import RunContext
from rollmill.pipeline.store.views import connect

# Where each row stands for itself, a row without a reply is a gap in the user's data.
_NO_REPLY = ("request_refused", "prompt_too_long", "no_content", "reply_too_long")
_NOT_KEPT = """
WITH last_tries AS (
    SELECT max(group_seq) FROM rollouts WHERE source <> 'demonstration' AND NOT removed
    GROUP BY task_index HAVING NOT bool_or(kept)
), tasks AS (
    SELECT coalesce(max(drop_reason) FILTER (status = 'ok'), min(status)) AS outcome,
           left(arg_min(error, status), 200) AS error
    FROM rollouts WHERE group_seq IN (FROM last_tries) GROUP BY group_seq
)
SELECT outcome, count(*), min(error) FROM tasks GROUP BY ALL ORDER BY count(*) DESC, outcome
"""


@dataclass(frozen=True)
class Outcome:
    name: str
    """A drop reason, or the status of a failure."""
    tasks: int
    example: str | None
    """One of the errors' messages."""


def retried_statuses(context: RunContext) -> tuple[str, ...]:
    if context.invocation.command != "generate":
        return ("request_failed",)
    return (
        "request_failed",
        "invalid_output",
        *_NO_REPLY * (context.recipe.filter.keep == "passed"),
    )


def retry_condition(context: RunContext, *, cut_off: bool = True) -> str:
    """In SQL. A task is sampled again if all its rows meet it.

    A cut-off reply would be paid for again and end the same way, until the limit is raised.
    """
    condition = f"status IN {list(retried_statuses(context))}"
    changed = (change["field"] for change in context.description["changes"])
    if cut_off and "sampling.max_tokens" in changed:
        limit = context.recipe.sampling.max_tokens
        condition += f" OR (drop_reason = 'cut_off' AND coalesce(completion_tokens, 0) < {limit})"
    return f"coalesce({condition}, false)"


def tasks_not_kept(context: RunContext) -> list[Outcome]:
    """The commonest outcome first."""
    if not context.folder.parts("rollouts"):
        return []
    with connect(context.folder) as database:
        return [Outcome(*row) for row in database.execute(_NOT_KEPT).fetchall()]
