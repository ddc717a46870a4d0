"""The interface of an environment."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from rollmill.pipeline.envs.task import Reply, Task, TaskKey, Verdict
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe.section import EnvSettings

if TYPE_CHECKING:
    import polars as pl

    from rollmill.pipeline.inputs.source import Source


class Environment(ABC):
    Settings: ClassVar[type[EnvSettings]] = EnvSettings
    """The fields under `env:` in a recipe."""
    levels: int | None = None
    """How many levels of difficulty there are, if any."""
    score_kind: Literal["binary", "graded", "relative"] = "binary"

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    @abstractmethod
    def task(self, key: TaskKey) -> Task:
        """A pure function of the key. The two splits must share no task."""

    @abstractmethod
    def score(self, task: Task, reply: Reply) -> Verdict:
        """An exception is stored as that reply's error, never as a wrong answer."""

    def demonstration(self, task: Task, prefill: str) -> str:
        """A whole, right reply that starts with `prefill`, for a warm start."""
        raise InputError(
            f"The environment {self.settings.name} has no worked answers for a warm start: "
            "set warm_start.demonstrations to 0."
        )

    def read_tasks(self, source: Source) -> list[Task]:
        """The tasks of an evaluation file."""
        raise InputError(f"The environment {self.settings.name} cannot read evaluation.file.")

    def statistics(self, groups: pl.LazyFrame) -> dict[str, float]:
        """Figures of its own, from the first stored row of each group."""
        return {}
