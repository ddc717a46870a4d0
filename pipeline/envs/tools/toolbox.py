"""An episode's tools: their schemas, and running the model's calls."""

import asyncio
import json
import os
import resource
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import AsyncExitStack, ExitStack, closing, suppress
from dataclasses import replace
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rollmill.pipeline import limits
from rollmill.pipeline.envs import user_code
from rollmill.pipeline.envs.tools.functions import FunctionSource, FunctionTool
from rollmill.pipeline.envs.tools.tool import ProcessSlot, Tool, ToolResult, ToolSource
from rollmill.pipeline.errors import InputError, as_input_error
from rollmill.pipeline.hashing import file_sha256
from rollmill.pipeline.recipe.section import EnvSettings, McpServer
from rollmill.pipeline.text import shortened, storable
from rollmill.schemas.records import ToolCall, ToolSchema

__all__ = ["RecipeTools", "ToolResult", "Toolbox", "tool_hash"]

PYTHON = "python"
_NAME_CHARS = 80
_BYTES_A_PROCESS, _FILES_A_PROCESS = 128 << 20, 8


class Toolbox:
    """The tools of one episode."""

    def __init__(self, tools: Sequence[Tool], settings: EnvSettings, slot: ProcessSlot) -> None:
        self._settings, self._slot = settings, slot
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
        async with AsyncExitStack() as stack:
            stack.callback(self._slot.give_back)
            for tool in self._tools.values():
                stack.push_async_callback(tool.close)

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
        self._entries = settings.tools
        self._sources: list[ToolSource] | None = None
        self._lock = threading.Lock()
        self._cleanup = ExitStack()
        self._slots = asyncio.Semaphore(settings.max_tool_processes or _room_for_processes())

    def use_stored_results(self) -> None:
        """For a stored run, which may be anyone's: only the sandbox runs any of its calls again."""
        self._entries = [entry for entry in self._entries if entry == PYTHON]

    def check(self) -> None:
        """Loads them. Raises InputError if one cannot be described, or cannot run here."""
        with self._lock, ExitStack() as cleanup:
            if self._sources is None:
                sources = [cleanup.enter_context(closing(self._load(own))) for own in self._entries]
                self._toolbox([], sources)
                self._sources, self._cleanup = sources, cleanup.pop_all()

    async def toolbox(self, own: Sequence[Callable[..., Any]], *, has_state: bool) -> Toolbox:
        """With an episode's own tools, which have no state if the episode says so."""
        if not isinstance(own, Iterable) or not all(map(callable, own := list(own))):
            raise InputError(
                "Episode.tools must be a list of functions or bound methods, such as "
                "[self.search]. Names, such as `python`, go in the recipe's env.tools."
            )
        if self._sources is None and self._entries:
            await asyncio.to_thread(self.check)
        tools = [FunctionTool(function, has_state=has_state, is_own=True) for function in own]
        return self._toolbox(tools, self._sources or [])

    def has_no_free_process(self) -> bool:
        return self._slots.locked()

    def close(self) -> None:
        """Ends every process that is left."""
        with self._lock:
            self._cleanup.close()

    def _toolbox(self, own: Sequence[Tool], sources: list[ToolSource]) -> Toolbox:
        slot = ProcessSlot(self._slots)
        tools = [*own, *(tool for source in sources for tool in source.tools(slot))]
        return Toolbox(tools, self._settings, slot)

    def _load(self, entry: str | McpServer) -> ToolSource:
        if isinstance(entry, McpServer):
            if find_spec("mcp") is None:
                raise InputError("An MCP server in env.tools needs: pip install 'rollmill[mcp]'")
            from rollmill.pipeline.envs.tools.mcp_servers import McpSource

            return McpSource(entry)
        if entry == PYTHON:
            from rollmill.pipeline.envs.tools.python import PythonSource

            return PythonSource(self._settings)
        if user_code.split_reference(entry)[1] is None:
            raise InputError(
                f"env.tools names '{entry}'. Give `python`, FILE.py:NAME, package.module:NAME or "
                "an MCP server's `command`."
            )
        return FunctionSource(user_code.load(entry))


def tool_hash(entry: str | McpServer) -> str:
    """By content, so that a run can tell an edited tool from a moved one."""
    if isinstance(entry, str):
        with as_input_error(f"Cannot read the tool {entry}"):
            return user_code.code_hash(entry)
    settings = entry.model_dump_json(exclude={"cwd", "concurrency", "variables"})
    return sha256(" ".join([settings, *map(file_sha256, entry.scripts)]).encode()).hexdigest()


def _room_for_processes() -> int:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # a container's limit, if there is one
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return max(1, min(memory // _BYTES_A_PROCESS, files // _FILES_A_PROCESS))


def without_middle(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    note = "\n[... {:,} characters cut ...]\n".format
    kept = limit - len(note(len(text)))
    return text[: kept - kept // 2] + note(len(text) - kept) + text[-(kept // 2) :]
