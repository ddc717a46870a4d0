"""Which tasks `generate` samples again when it is repeated, and how each task's last try ended."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime

from rollmill.pipeline.rollouts.teacher import TEACHER_ERROR
from rollmill.pipeline.run.context import RunContext
from rollmill.pipeline.run.stored_turns import StoredTurns
from rollmill.pipeline.store.views import by_file

# Where each row stands for itself, a row without a reply is a gap in the user's data.
_NO_REPLY = ("request_refused", "prompt_too_long", "no_content", "reply_too_long")
_NOT_KEPT = """
SELECT any_value(task_index) AS task_index, group_seq,
       coalesce(max(drop_reason) FILTER (status = 'ok'), min(status)) AS outcome,
       left(arg_min(error, status), 200) AS error
FROM rollouts WHERE NOT (kept OR removed) AND source <> 'demonstration' GROUP BY group_seq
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
        TEACHER_ERROR,  # which `rescore` cannot mend
        *_NO_REPLY * (context.recipe.filter.keep == "passed"),
    )


def retry_condition(context: RunContext, *, cut_off: bool = True) -> str:
    """In SQL. A task is sampled again if all its rows meet it.

    A cut-off reply would be paid for again and end the same way, until the limit is raised.
    """
    condition = f"status IN {list(retried_statuses(context))}"
    changes = context.description["changes"]
    raised = [own["at"] for own in changes if own["field"] == "sampling.max_tokens"]
    if cut_off and raised:
        at = datetime.fromisoformat(raised[-1]).isoformat()
        condition += f" OR (drop_reason = 'cut_off' AND created_at < TIMESTAMPTZ '{at}')"
    return f"coalesce({condition}, false)"


def tasks_not_kept(context: RunContext) -> list[Outcome]:
    """The commonest outcome first."""
    turns, counts, examples = StoredTurns(context.folder), Counter[str](), dict[str, str]()
    for _, groups in by_file(context.folder, _NOT_KEPT):
        index = groups["task_index"].to_numpy()
        is_last = (turns.last_seq[index] == groups["group_seq"].to_numpy()) & ~turns.kept[index]
        last = (
            groups.filter(is_last)
            .group_by("outcome")
            .aggregate([([], "count_all"), ("error", "min")])
        )
        for own in last.to_pylist():
            counts[name := own["outcome"]] += own["count_all"]
            if error := own["error_min"]:
                examples[name] = min(error, examples.get(name, error))
    ranked = sorted(counts.items(), key=lambda own: (-own[1], own[0]))
    return [Outcome(name, count, examples.get(name)) for name, count in ranked]
