"""All that the making of a group may use: a run's workspace, or a worker on another machine."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Protocol

from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.recipe.fields import Recipe
from rollmill.pipeline.stages.scoring import Scorer
from rollmill.pipeline.stages.spending import Till
from rollmill.schemas.records import Record

if TYPE_CHECKING:
    from rollmill.pipeline.stages.panel import Helpers


class Journal(Protocol):
    def hold(self, key: str, note: object) -> None: ...
    def commit(self, records: Iterable[Record]) -> None: ...


class Site(Protocol):
    @property
    def run_id(self) -> str: ...
    @property
    def recipe(self) -> Recipe: ...
    @property
    def env(self) -> Environment: ...
    @property
    def scorer(self) -> Scorer: ...
    @property
    def helpers(self) -> "Helpers": ...
    @property
    def meter(self) -> Till: ...
    @property
    def writer(self) -> Journal: ...
