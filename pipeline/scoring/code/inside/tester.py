"""Runs one test written in Python. The program is in another sandbox, behind two pipes."""

import builtins
import json
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from . import plain_data

_DETAIL_CHARS = 200


def run_test(setup: str, test: str, names: list[str], replies_fd: int, requests_fd: int) -> None:
    """Writes [`passed`, `failed`, `crashed` or `broken`, a detail] to standard output."""
    program = _Program(replies_fd, requests_fd)
    module = sys.modules["tests"] = ModuleType("tests")
    scope = vars(module)
    try:
        exec(compile(setup, "setup.py", "exec"), scope)
    except Exception as error:
        program.conclude("broken", _described(error))
    program.wait_until_loaded()
    scope |= {name: program.proxy(name) for name in names}
    scope["__proxy__"] = program.proxy
    try:
        exec(compile(test, "test.py", "exec"), scope)
    except BaseException as error:
        # Whatever a function returns, it cannot cause these.
        own_fault = isinstance(error, ImportError | NameError) and error is not program.raised
        own_fault &= not isinstance(error, UnboundLocalError)
        program.conclude("broken" if own_fault else "failed", _described(error))
    program.conclude("passed")


class _Program:
    def __init__(self, replies_fd: int, requests_fd: int) -> None:
        self._replies, self._requests = os.fdopen(replies_fd, "rb"), os.fdopen(requests_fd, "wb")
        self._verdict_fd = os.dup(1)
        os.dup2(2, 1)
        self.raised: Exception | None = None

    def conclude(self, outcome: str, detail: str = "") -> NoReturn:
        """Exits at once, so that no `except` in a test can hide the outcome."""
        os.write(self._verdict_fd, json.dumps([outcome, detail[:_DETAIL_CHARS]]).encode())
        os._exit(0)

    def wait_until_loaded(self) -> None:
        try:
            plain_data.receive(self._replies)
        except Exception:
            self.conclude("crashed")

    def proxy(self, name: str) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            try:
                plain_data.send(self._requests, (name, arguments, keywords))
            except plain_data.NotPlainError as error:
                self.conclude("broken", f"an argument cannot reach the program: {error}")
            except OSError:
                self.conclude("crashed")
            try:
                outcome, result, extra = plain_data.receive(self._replies)
                if outcome == "returned":
                    for ours, theirs in zip(arguments, extra, strict=False):
                        _update_in_place(ours, theirs)
                    return result
                self.raised = _rebuilt(result, extra)
            except Exception:
                self.conclude("crashed")
            raise self.raised

        return call


def _update_in_place(ours: Any, theirs: Any) -> None:
    if isinstance(ours, list | bytearray):
        ours[:] = theirs
    elif isinstance(ours, dict | set):
        ours.clear()
        ours.update(theirs)


def _rebuilt(name: str, message: str) -> Exception:
    kind = getattr(builtins, name)
    # StopIteration would quietly end a test's loop, as if every case had passed.
    if not issubclass(kind, Exception) or issubclass(kind, StopIteration):
        return RuntimeError(f"{name}: {message}")
    error: Exception = kind.__new__(kind, message)
    return error


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")
