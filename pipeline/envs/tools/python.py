"""The built-in tool `python`: an interpreter in the sandbox, which lasts for an episode."""

import asyncio
import json
import socket
import threading
from contextlib import ExitStack, suppress
from typing import Any

from pydantic import ValidationError

from rollmill.pipeline.envs.tools.functions import signature_of, wrong_arguments
from rollmill.pipeline.envs.tools.tool import (
    ProcessSlot,
    Tool,
    ToolResult,
    ToolSource,
    tool_schema,
    without_addresses,
)
from rollmill.pipeline.event_loop import DaemonThreadPool
from rollmill.pipeline.recipe.section import EnvSettings
from rollmill.pipeline.sandbox.inside import notebook
from rollmill.pipeline.sandbox.launcher import CPUS, Launcher, SandboxError
from rollmill.pipeline.sandbox.process import JobResult, Sandbox, wait_for_results

_IMPORTS_TIME_S = 60
_SEND_TIMEOUT_S = 60
_DESCRIPTION = (
    "Runs Python code, and gives what it prints and the value of its last expression. Variables "
    "are kept between calls. It can import {packages}, and has no network."
)


def python(code: str) -> None:
    """Its parameters are the tool's.

    Args:
        code: The code to run.
    """


class PythonSource(ToolSource):
    def __init__(self, settings: EnvSettings) -> None:
        """Raises InputError if no interpreter can run here."""
        packages = tuple(settings.packages)
        self.launcher = Launcher(
            notebook, settings.limits, packages, not settings.unsafe_no_sandbox
        )
        # These threads never retire, since bubblewrap ends with the thread that started it.
        self.threads = DaemonThreadPool("python", most_threads=max(4, 2 * CPUS), idle_s=None)
        self.signature = signature_of(python)
        self.schema = tool_schema(
            "python",
            _DESCRIPTION.format(packages=", ".join(["the standard library", *packages])),
            self.signature.schema["function"]["parameters"],
        )
        self.open: set[_Interpreter] = set()
        if problem := self._problem():
            raise self.launcher.refusal("The tool python needs", problem)

    def tools(self, slot: ProcessSlot) -> list[Tool]:
        return [_PythonTool(self, slot)]

    def close(self) -> None:
        for interpreter in self.open.copy():
            interpreter.close()
        self.threads.shutdown()

    def _problem(self) -> str | None:
        interpreter = _Interpreter(self.launcher)
        imports = "".join(f"import {name}\n" for name in self.launcher.packages)
        try:
            result = interpreter.run(imports, _IMPORTS_TIME_S)
            return result.text.removeprefix("Error: ").split("\n")[0] if result.is_error else None
        except (SandboxError, OSError) as error:
            return str(error)
        finally:
            interpreter.close()


class _PythonTool(Tool):
    has_state = True

    def __init__(self, source: PythonSource, slot: ProcessSlot) -> None:
        self._source, self._slot = source, slot
        self._interpreter = _Interpreter(source.launcher)
        self.schema = source.schema

    async def run(self, arguments: dict[str, Any], timeout_s: float) -> ToolResult:
        try:
            code = self._source.signature.bind(python, arguments).keywords["code"]
        except ValidationError as error:
            return wrong_arguments(self.name, error)
        await self._slot.take()
        self._source.open.add(self._interpreter)
        running = self._source.threads.submit(self._interpreter.run, code, timeout_s)
        return await asyncio.wrap_future(running)

    async def close(self) -> None:
        if self._interpreter in self._source.open:
            self._interpreter.hang_up()
            await asyncio.to_thread(self._interpreter.close)
            self._source.open.discard(self._interpreter)


class _Interpreter:
    """It starts at its first call, and again after one that ended it."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._lock = threading.Lock()
        self._resources = ExitStack()
        self._sandbox: Sandbox | None = None
        self._is_closed = False

    def run(self, code: str, timeout_s: float) -> ToolResult:
        with self._lock:
            ran = JobResult()
            try:
                ran = self._run(code, timeout_s)
            finally:
                if not ran.is_paused:
                    self._stop()
        output = without_addresses(ran.stdout).rstrip("\n")
        if ran.is_paused and not ran.stderr:
            return ToolResult(output or "(no output)", seconds=ran.seconds)
        cause = without_addresses(ran.stderr) if ran.is_paused else _why_it_ended(ran, timeout_s)
        return ToolResult.error(
            cause + f"\nOutput before that:\n{output}" * bool(output), ran.seconds
        )

    def hang_up(self) -> None:
        """Any thread may call it, and a call in progress then fails."""
        self._is_closed = True
        if sandbox := self._sandbox:
            sandbox.hang_up()

    def close(self) -> None:
        self.hang_up()
        with self._lock:
            self._stop()

    def _run(self, code: str, timeout_s: float) -> JobResult:
        if self._sandbox is not None:
            self._sandbox.resume()
        else:
            self._sandbox = Sandbox(self._launcher)
            self._resources.callback(self._sandbox.close)
            self._cells, theirs = socket.socketpair()
            self._resources.enter_context(self._cells).settimeout(_SEND_TIMEOUT_S)
            with theirs:
                self._sandbox.submit({"pauses": True}, pipes=(theirs.fileno(),))
        if self._is_closed:
            raise SandboxError("the episode has ended")
        with suppress(OSError):  # an earlier cell broke the interpreter, as the result will say
            self._cells.sendall(json.dumps(code).encode() + b"\n")
        return wait_for_results([self._sandbox], timeout_s)[0]

    def _stop(self) -> None:
        self._sandbox = None
        self._resources.close()


def _why_it_ended(ran: JobResult, timeout_s: float) -> str:
    cause = "ended the interpreter"
    if ran.exceeded == "time":
        cause = f"was stopped after {timeout_s:g} s"
    elif ran.exceeded:
        cause = f"went over the {ran.exceeded} limit"
    return f"the code {cause}. All variables, imports and files are lost."
