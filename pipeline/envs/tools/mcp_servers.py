"""The tools of an MCP server, which is started here and spoken to on its standard input."""

import asyncio
import json
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, TypeVar

from mcp import Client, StdioServerParameters, stdio_client, types
from mcp.shared.exceptions import ConnectionClosedError, MCPError

from rollmill.pipeline.envs.tools.tool import (
    ProcessSlot,
    Tool,
    ToolResult,
    ToolSource,
    took_too_long,
    tool_schema,
)
from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.event_loop import EventLoop
from rollmill.pipeline.recipe.secrets import with_variables
from rollmill.pipeline.recipe.section import McpServer
from rollmill.pipeline.sandbox.launcher import CPUS
from rollmill.pipeline.text import printable

_T = TypeVar("_T")
_START_S = 120
_RECOVERY_S = 30
_SAID_BYTES = 600
_SECRET_CHARS = 8
# The SDK gives the server a process group, but cannot end it after `kill -9`. This does.
_WATCHED = (
    "(while kill -0 $PPID && kill -0 $$; do sleep 1; done; kill -s KILL -- -$$) >/dev/null 2>&1 & "
    'exec "$@"'
)


class ServerError(Exception):
    """The server failed, which says nothing about the model's call."""


class McpSource(ToolSource):
    def __init__(self, settings: McpServer) -> None:
        """Starts the server, to list its tools. Raises InputError."""
        self.settings = settings
        self.parameters = _parameters(settings)
        self.loop = EventLoop()
        self.connections: set[_ServerSession] = set()
        self.starts = asyncio.Semaphore(CPUS)
        self._shared = _ServerSession(self)
        try:
            self._listed = self.loop.run(self._list_tools())
        except BaseException as error:
            self.close()
            if isinstance(error, ServerError | MCPError):
                raise InputError(f"In env.tools: {error}") from None
            raise

    def tools(self, slot: ProcessSlot) -> list[Tool]:
        if not self.settings.per_episode:
            return [_McpTool(own, self._shared, None) for own in self._listed]
        connection = _ServerSession(self)
        return [_McpTool(own, connection, slot) for own in self._listed]

    def close(self) -> None:
        async def close_all() -> None:
            await asyncio.gather(*(own.stop() for own in self.connections.copy()))

        self.loop.run(close_all())
        self.loop.close()

    def without_variables(self, text: str) -> str:
        """An error may quote a key, and is stored."""
        for name, value in (self.parameters.env or {}).items():
            if len(value) >= _SECRET_CHARS:
                text = text.replace(value, f"${{{name}}}")
        return text

    async def _list_tools(self) -> list[types.Tool]:
        found: dict[str, types.Tool] = {}
        client, cursor = await self._shared.client(), None
        while True:
            page = await client.list_tools(cursor=cursor)
            found |= {tool.name: tool for tool in page.tools}
            if not (cursor := page.next_cursor):
                break
        if self.settings.per_episode:
            await self._shared.stop()
        wanted = self.settings.only or sorted(found)
        if not found or (missing := set(wanted) - found.keys()):
            lacks = f"no tool {min(missing)}. It has: {', '.join(found)}" if found else "no tools"
            raise ServerError(f"the MCP server {self.settings.name} has {lacks}.")
        return [found[name] for name in wanted]


class _McpTool(Tool):
    def __init__(
        self, listed: types.Tool, connection: "_ServerSession", slot: ProcessSlot | None
    ) -> None:
        self._listed, self._connection, self._slot = listed, connection, slot
        name = re.sub(r"[^A-Za-z0-9_-]", "_", listed.name)[:64]  # the providers' APIs take no other
        self.schema = tool_schema(name, listed.description or "", listed.input_schema)
        self.has_state = slot is not None

    async def run(self, arguments: dict[str, Any], timeout_s: float) -> ToolResult:
        try:
            json.dumps(arguments, ensure_ascii=False).encode()
        except UnicodeError:  # it would end the connection, for all who share it
            return ToolResult.error(f"the arguments for {self.name} are not valid Unicode.")
        if self._slot is not None:
            await self._slot.take()
        return await self._there(self._connection.call(self._listed.name, arguments, timeout_s))

    async def close(self) -> None:
        if self._slot is not None and self._slot.is_taken:
            await self._there(self._connection.stop())

    async def _there(self, work: Coroutine[Any, Any, _T]) -> _T:
        return await asyncio.wrap_future(self._connection.source.loop.submit(work))


class _ServerSession:
    """One process of the server at a time. It is used on its source's loop only."""

    def __init__(self, source: McpSource) -> None:
        self.source = source
        self._name = f"the MCP server {source.settings.name}"
        self._calls = asyncio.Semaphore(source.settings.concurrency)
        self._changing = asyncio.Lock()
        self._process: _Process | None = None

    async def client(self) -> Client:
        async with self._changing:
            if self._process is None:
                async with self.source.starts:
                    self._process = _Process(self.source)
                    self.source.connections.add(self)
                    await asyncio.wait([self._process.client], timeout=_START_S)
            if not self._process.client.done() or self._process.client.result() is None:
                said = await self._stop_now()
                raise ServerError(f"{self._name} did not start.{said}")
            client = self._process.client.result()
            assert client is not None
            return client

    async def call(self, name: str, arguments: dict[str, Any], timeout_s: float) -> ToolResult:
        async with self._calls:
            try:
                client = await self.client()
            except ServerError as error:
                if self.source.settings.per_episode:
                    raise
                raise RollmillError(f"After a failure, {error}") from None
            process, began = self._process, time.monotonic()
            try:
                async with asyncio.timeout(timeout_s):
                    result = await client.call_tool(name, arguments)
            except TimeoutError:
                if await _answers(client):
                    return ToolResult.error(took_too_long(name, timeout_s), timeout_s)
                raise await self._failure(process, "stopped answering") from None
            except ConnectionClosedError:
                raise await self._failure(process, "ended") from None
            except MCPError as error:
                text, is_error = error.message, True
            else:
                text, is_error = _as_text(result), result.is_error
        seconds = time.monotonic() - began
        if is_error:
            return ToolResult.error(self.source.without_variables(text), seconds)
        return ToolResult(text, seconds=seconds)

    async def stop(self) -> None:
        async with self._changing:
            await self._stop_now()

    async def _failure(self, process: "_Process | None", what: str) -> ServerError:
        """The next call starts another process."""
        async with self._changing:
            said = await self._stop_now() if process is self._process else ""
        return ServerError(f"{self._name} {what}.{said}")

    async def _stop_now(self) -> str:
        if (process := self._process) is None:
            return ""
        process.stopping.set()
        if not process.client.done():
            process.task.cancel()
        await asyncio.wait([process.task])
        self._process = None
        self.source.connections.discard(self)
        return f" It said: {process.said}" if process.said else ""


class _Process:
    """A task of its own, since the SDK's client must be left in the task that entered it."""

    def __init__(self, source: McpSource) -> None:
        self.client: asyncio.Future[Client | None] = asyncio.Future()
        """None if it did not start."""
        self.stopping = asyncio.Event()
        self.said = ""
        self.task = asyncio.create_task(self._run(source))

    async def _run(self, source: McpSource) -> None:
        try:
            async with (
                self._transport(source) as transport,
                Client(transport, cache=None, validate_tool_results=False) as client,
            ):
                self.client.set_result(client)
                await self.stopping.wait()
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            self.said = self.said or str(error)
        finally:
            if not self.client.done():
                self.client.set_result(None)

    @asynccontextmanager
    async def _transport(self, source: McpSource) -> AsyncIterator[Any]:
        with tempfile.TemporaryFile("a+", errors="replace") as errors:
            try:
                yield stdio_client(source.parameters, errors)
            finally:
                start = max(0, os.fstat(errors.fileno()).st_size - 8 * _SAID_BYTES)
                tail = os.pread(errors.fileno(), 8 * _SAID_BYTES, start).decode(errors="replace")
                last_lines = source.without_variables(tail).strip().splitlines()[-3:]
                self.said = printable(" ".join(" ".join(last_lines).split())[-_SAID_BYTES:])


async def _answers(client: Client) -> bool:
    try:
        async with asyncio.timeout(_RECOVERY_S):
            await client.list_tools()
    except (TimeoutError, MCPError):
        return False
    return True


def _parameters(settings: McpServer) -> StdioServerParameters:
    if unset := [name for name in settings.variables if not os.environ.get(name, "").strip()]:
        raise InputError(f"env.tools names the environment variable {unset[0]}, which is unset.")
    if settings.cwd is not None and not Path(settings.cwd).is_dir():
        raise InputError(f"env.tools names the folder {settings.cwd}, which does not exist.")
    command = sys.executable if settings.command == "python" else settings.command
    if not shutil.which(
        Path(settings.cwd or "", command).absolute() if "/" in command else command
    ):
        raise InputError(f"env.tools names the command {command}, which is not found.")
    return StdioServerParameters(
        command="/bin/sh",
        args=["-c", _WATCHED, "sh", command, *with_variables({"args": settings.args})["args"]],
        env={name: os.environ[name] for name in settings.variables},
        cwd=settings.cwd,
    )


def _as_text(result: types.CallToolResult) -> str:
    if not result.content and result.structured_content is not None:
        return json.dumps(result.structured_content, ensure_ascii=False)
    parts = []
    for part in result.content:
        text = getattr(getattr(part, "resource", part), "text", None)
        parts.append(text if text is not None else f"[{part.type} left out]")
    return "\n".join(parts)
