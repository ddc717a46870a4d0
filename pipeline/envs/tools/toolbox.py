"""An episode's tools: their schemas, and running the model's calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rollmill.pipeline.recipe.section import EnvSettings
from rollmill.pipeline.scoring.verdict import Verdict
from rollmill.schemas.records import ToolCall, ToolSchema


@dataclass(frozen=True)
class ToolResult:
    text: str
    """For the model: storable, and cut to the limit."""
    is_error: bool = False
    seconds: float = 0.0
    """That the tool ran, without any wait for its turn."""
    verdict: Verdict | None = None
    """One of the episode's own tools returned it."""


class Toolbox:
    """The tools of one episode."""

    schemas: Sequence[ToolSchema] = ()

    def has_state(self, call: ToolCall) -> bool:
        """Then calls run one after another, and a replay runs them again."""
        raise NotImplementedError

    async def call(self, call: ToolCall) -> ToolResult:
        """What the model got wrong, a tool's exception and a timeout are results.

        It raises only where no call could have done better, as when a sandbox does not start.
        """
        raise NotImplementedError

    async def close(self) -> None:
        """Ends what was started for this episode."""


class RecipeTools:
    """Those in `env.tools`, loaded once for all episodes."""

    def __init__(self, settings: EnvSettings) -> None:
        self._settings = settings

    async def toolbox(self, own: Sequence[Callable[..., Any]], *, has_state: bool) -> Toolbox:
        """With an episode's own tools, which have no state if the episode says so."""
        return Toolbox()

    def close(self) -> None:
        """Ends the processes that episodes share."""
