"""The interface of one entry of `env.rewards` or `env.shaping`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from rollmill.pipeline.envs.task import Task
from rollmill.pipeline.envs.user_code import short_name
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe.section import RewardTerm
from rollmill.pipeline.scoring.judges.client import JudgeClient
from rollmill.pipeline.scoring.verdict import Reply, Verdict

Replies = Mapping[int, Reply]
"""By their place in the scored list, which is how a judgement names them."""
NOT_APPLICABLE = Verdict(None)
LEAST_PASSING_SHARE = 0.8


class Term(ABC):
    wants_all_columns = False
    needs_answer = False
    asks_judge = False

    def __init__(self, settings: RewardTerm) -> None:
        self.name = settings.name or short_name(settings.function or "judge")
        self.weight = settings.weight
        self.full_mark = settings.full_mark
        self.least_passing = settings.full_mark or LEAST_PASSING_SHARE
        self.columns: dict[str, bool] = {}
        """Those that it names, and whether it needs them."""
        self.fallback: Term | None = None

    @abstractmethod
    async def values(
        self, task: Task, replies: Replies, judge_client: JudgeClient | None
    ) -> dict[int, Verdict]:
        """Each `score` is on the term's own scale. `correct` may be left to `passes`."""

    def cells_read(self, metadata: dict[str, Any], columns: dict[str, Any]) -> object:
        """Of a task's `metadata` and `columns`, all that its value may rest on."""
        return [metadata.get(name) for name in self.columns]

    def passes(self, value: Verdict) -> bool:
        if value.correct is not None:
            return value.correct
        return value.score is not None and reaches(value.score, self.least_passing)

    def unknown_column(self, name: str) -> str:
        return f"The reward {self.name} needs the column '{name}', which the tasks lack."

    def close(self) -> None:  # noqa: B027
        """Ends any worker processes."""


def reaches(value: float, threshold: float) -> bool:
    """0.7 + 0.1 is a little under 0.8."""
    return value >= threshold - 1e-9


def columns_of(task: Task) -> dict[str, Any]:
    """The task's row. `metadata` has the columns that terms name, under the names that they use."""
    own = task.columns or {}
    return own | {k: v for k, v in task.metadata.items() if v is not None or k not in own}


def names_in(task: Task) -> set[str]:
    """The columns that it has a value for, whatever a term names."""
    return {*task.metadata, *["answer"] * (task.answer is not None)}


def refuse_unknown_columns(terms: Sequence[Term], columns: set[str]) -> None:
    for term in terms:
        for name, is_needed in term.columns.items():
            if is_needed and name not in columns:
                raise InputError(term.unknown_column(name))
