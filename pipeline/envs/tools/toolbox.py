"""An episode's tools: their schemas, and running the model's calls."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from rollmill.pipeline import limits
from rollmill.pipeline.envs import user_code
from rollmill.pipeline.envs.tools.functions import FunctionTool
from rollmill.pipeline.envs.tools.tool import Tool, ToolResult
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe.section import EnvSettings
from rollmill.pipeline.text import shortened, storable
from rollmill.schemas.records import ToolCall, ToolSchema

__all__ = ["RecipeTools", "ToolResult", "Toolbox"]

_NAME_CHARS = 80


class Toolbox:
    """The tools of one episode."""

    def __init__(self, tools: Sequence[Tool], settings: EnvSettings) -> None:
        self._settings = settings
        self._tools: dict[str, Tool] = {}
        for tool in tools:
            if self._tools.setdefault(tool.name, tool) is not tool:
                raise InputError(f"Two tools are named {tool.name}: rename or remove one.")
        self.schemas: Sequence[ToolSchema] = [tool.schema for tool in tools]

    def has_state(self, call: ToolCall) -> bool:
        """Then calls run one after another, and a replay runs them again."""
        tool = self._tools.get(call["function"]["name"])
        return tool is not None and tool.has_state

    async def call(self, call: ToolCall) -> ToolResult:
        """What the model got wrong, a tool's exception and a timeout are results.

        It raises only where no call could have done better, as when a sandbox does not start.
        """
        result = await self._run(call["function"]["name"], call["function"]["arguments"])
        text = without_middle(result.text, self._settings.max_tool_result_chars)
        return replace(result, text=storable(text))

    async def close(self) -> None:
        """Ends what was started for this episode."""

    async def _run(self, name: str, text: str) -> ToolResult:
        if (tool := self._tools.get(name)) is None:
            fault = f"there is no tool {shortened(name, _NAME_CHARS)!r}"
            if not name:
                fault = "the tool call is malformed: it needs a name, and arguments in valid JSON"
            return ToolResult.error(f"{fault}. Tools: {', '.join(self._tools) or 'none'}.")
        try:
            arguments = json.loads(text) if text and text.strip() else {}
        except json.JSONDecodeError as error:
            # Not the parser's words, which differ between versions of Python.
            where = f"at character {error.pos + 1}"
            return ToolResult.error(f"the arguments for {name} are not valid JSON, {where}.")
        except (ValueError, RecursionError):
            return ToolResult.error(f"the arguments for {name} are too large.")
        if not isinstance(arguments, dict):
            return ToolResult.error(f"the arguments for {name} must be a JSON object.")
        if limits.is_deeper(arguments, limits.ROW_NESTING):
            return ToolResult.error(f"the arguments for {name} are too large.")
        return await tool.run(arguments, self._settings.tool_timeout_s)


class RecipeTools:
    """Those in `env.tools`, loaded once for all episodes."""

    def __init__(self, settings: EnvSettings) -> None:
        self._settings = settings

    def check(self) -> None:
        """Raises InputError if one cannot be described, or cannot run on this machine."""
        Toolbox(self._functions, self._settings)

    async def toolbox(self, own: Sequence[Callable[..., Any]], *, has_state: bool) -> Toolbox:
        """With an episode's own tools, which have no state if the episode says so."""
        tools = [FunctionTool(function, has_state=has_state, is_own=True) for function in own]
        return Toolbox([*tools, *self._functions], self._settings)

    def close(self) -> None:
        """Ends the processes that episodes share."""

    @cached_property
    def _functions(self) -> list[Tool]:
        return [FunctionTool(user_code.load(reference)) for reference in self._settings.tools]


def without_middle(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    note = "\n[... {:,} characters cut ...]\n".format
    kept = limit - len(note(len(text)))
    return text[: kept - kept // 2] + note(len(text) - kept) + text[-(kept // 2) :]
