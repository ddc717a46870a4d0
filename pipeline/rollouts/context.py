"""All that the making of a group may use: a run's context, or a worker on another machine."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Protocol

from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.recipe.fields import Recipe
from rollmill.pipeline.rollouts.budget import Budget
from rollmill.pipeline.rollouts.scorer import Scorer
from rollmill.schemas.records import Record

if TYPE_CHECKING:
    from rollmill.pipeline.rollouts.judge_client import AuxiliaryModels


class Journal(Protocol):
    def hold(self, key: str, note: object) -> None: ...
    def commit(self, records: Iterable[Record]) -> None: ...


class RolloutContext(Protocol):
    @property
    def run_id(self) -> str: ...
    @property
    def recipe(self) -> Recipe: ...
    @property
    def env(self) -> Environment: ...
    @property
    def scorer(self) -> Scorer: ...
    @property
    def helpers(self) -> "AuxiliaryModels": ...
    @property
    def meter(self) -> Budget: ...
    @property
    def writer(self) -> Journal: ...
