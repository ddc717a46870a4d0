"""Runs one test written in Python. The program is in another sandbox, behind two pipes."""

import builtins
import json
import os
import re
import sys
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from enum import Enum
from types import ModuleType
from typing import Any, NoReturn

from . import plain_data
from .connection import Connection
from .proxies import RemoteObject, as_generator, is_remote, proxy_class

_DETAIL_CHARS = 200
_ITEMS_ONE_BY_ONE = 1000
# What a proxy may be to `isinstance`. These types' `==` shows no value to the other side.
_POSED_AS = {plain_data.qualified(kind): kind for kind in (re.Match, re.Pattern, list, dict, set)}


def run_test(setup: str, test: str, names: list[str], replies_fd: int, requests_fd: int) -> None:
    """Writes [`passed`, `failed`, `crashed` or `broken`, a detail] to standard output."""
    module = sys.modules["tests"] = ModuleType("tests")
    scope = vars(module)
    program = _ProgramClient(replies_fd, requests_fd, scope)
    try:
        exec(compile(setup, "setup.py", "exec"), scope)
    except Exception as error:
        program.report_and_exit("broken", _described(error))
    program.load(names)
    try:
        exec(compile(test, "test.py", "exec"), scope)
    except BaseException as error:
        # Whatever a function returns, it cannot cause these.
        own_fault = isinstance(error, ImportError | NameError) and error not in program.raised
        own_fault &= not isinstance(error, UnboundLocalError)
        own_fault |= not program.used
        program.report_and_exit("broken" if own_fault else "failed", _described(error))
    program.report_and_exit("passed")


class _IteratorBuffer:
    """What has been read of an iterator in the program."""

    def __init__(self) -> None:
        self.count = 0
        self.ahead: deque[Any] = deque()
        self.ending: Exception | None = None


class _ProgramClient(Connection):
    """The tests' end of the connection. It trusts nothing that arrives."""

    def __init__(self, replies_fd: int, requests_fd: int, scope: dict[str, Any]) -> None:
        super().__init__(os.fdopen(replies_fd, "rb"), os.fdopen(requests_fd, "wb"))
        self._result_fd = os.dup(1)
        os.dup2(2, 1)
        self._scope = scope
        self._in_setup: set[str] = set()
        self._proxies: dict[int, Any] = {}
        self._references: dict[int, tuple[Any, list[Any]]] = {}
        self._descriptions: dict[int, list[list[str]]] = {}
        self._classes: dict[tuple[int, type], type] = {}
        self._buffers: dict[int, _IteratorBuffer] = defaultdict(_IteratorBuffer)
        self._numbers: dict[int, Any] = {}
        self.raised: list[Exception] = []
        self.used = False

    def report_and_exit(self, outcome: str, detail: str = "") -> NoReturn:
        """Exits at once, so that no `except` in a test can hide the outcome."""
        os.write(self._result_fd, json.dumps([outcome, detail[:_DETAIL_CHARS]]).encode())
        os._exit(0)

    def load(self, names: list[str]) -> None:
        """Waits for the program, and gives the tests its `names`."""
        self._in_setup = set(self._scope)
        try:
            exceptions = self.receive()
            self._scope |= {name: self._named(name) for name in names} | {"__proxy__": self._named}
            # `except` takes only a real class. Bases come before their subclasses.
            for name in sorted(exceptions.keys() & names, key=lambda name: len(exceptions[name])):
                base = self._exception_class(exceptions[name])
                kind = type(name, (base,), {"__module__": "tests"})
                self._scope[name], self.used = self._refer(kind, ["name", name]), True
        except Exception:
            self.report_and_exit("crashed")

    def ask(self, operation: str, /, *arguments: Any, **keywords: Any) -> Any:
        self.used, self._numbers = True, {}
        try:
            self.send((operation, arguments, keywords))
        except plain_data.NotPlainError as error:
            self.report_and_exit("broken", f"an argument cannot reach the program: {error}")
        except OSError:
            self.report_and_exit("crashed")
        try:
            outcome, result, extra, _ = self.receive()
            if outcome == "returned":
                for ours, theirs in zip(arguments, extra, strict=False):
                    _update_in_place(ours, theirs)
                return result
            raised = self._rebuilt(result, extra)
        except Exception:
            self.report_and_exit("crashed")
        raise raised

    def number_of(self, proxy: Any) -> Any:
        """The same until the program runs again, or it could pass `low < number < high`."""
        if id(proxy) not in self._numbers:
            kind = type(proxy)
            exact = hasattr(kind, "__index__") or not hasattr(kind, "__float__")
            number = int(proxy) if exact else float(proxy)
            self._numbers[id(proxy)] = number
        return self._numbers[id(proxy)]

    def next_of(self, iterator: Any) -> Any:
        """An iterator may be endless, so only a long one is read ahead, and by a small share."""
        buffer = self._buffers[id(iterator)]
        if not buffer.ahead and buffer.ending is None:
            count = 1 if buffer.count < _ITEMS_ONE_BY_ONE else buffer.count // 16
            items, raised = self.ask("take", iterator, count)
            buffer.ahead += items
            if raised or len(items) < count:
                buffer.ending = self._rebuilt(*raised) if raised else StopIteration()
        if buffer.ahead:
            buffer.count += 1
            return buffer.ahead.popleft()
        ending, buffer.ending = buffer.ending, None
        raise ending or StopIteration

    def encode_other(self, value: Any) -> Any:
        if known := self._references.get(id(value)):
            return known[1]
        kind: type = type(value)
        in_both = kind.__module__ == "tests" and kind.__name__ in self._in_setup
        if isinstance(value, Enum) and in_both:
            return ["name", f"{kind.__name__}({value.value!r})"]
        if isinstance(value, tuple) and (fields := getattr(value, "_fields", None)):
            return ["namedtuple", kind.__name__, fields, *map(self.encode, value)]
        if isinstance(value, defaultdict):
            try:
                self.encode(value.default_factory)
            except plain_data.NotPlainError:
                return self.encode(dict(value))
        if plain_data.plain_base(kind) is None:
            if isinstance(value, Iterator):
                return ["iterator", *map(self.encode, value)]
            if isinstance(value, Mapping):
                return self.encode(dict(value))
            if in_both or (kind.__module__ == "tests" and not _has_methods(kind)):
                return self.encode(self.add_twin(value))
        return super().encode_other(value)

    def decode_other(self, encoded: Any) -> Any:
        if encoded[0] != "object":
            return super().decode_other(encoded)
        _, number, kind, copy, member = encoded
        if kind not in self._descriptions:
            unknown = self._refer(object(), ["object", number])
            self._descriptions[kind] = self.ask("describe", unknown)
        if number not in self._proxies or (copy and not member):  # What a tuple holds may change.
            self._proxies[number] = self._proxy(number, kind, self.decode(copy), member)
        return self._proxies[number]

    def _proxy(self, number: int, kind: int, copy: Any, member: str | None) -> Any:
        lineage, methods = self._descriptions[kind]
        ours = next(filter(None, map(self._own_class, lineage)), None)
        if ours and issubclass(ours, Enum) and member and member in ours.__members__:
            return ours[member]
        if (key := (kind, type(copy))) not in self._classes:
            name = lineage[0].partition(".")[2]
            if copy is None:
                poses_as = ours or next(filter(None, map(_POSED_AS.get, lineage)), None)
                self._classes[key] = proxy_class(self, name, methods, poses_as)
            else:
                base = ours if ours and issubclass(ours, type(copy)) else type(copy)
                self._classes[key] = type(name, (RemoteObject, base), {"__program__": self})
        made = self._classes[key]
        proxy = object.__new__(made) if copy is None else type(copy).__new__(made, copy)
        self._refer(proxy, ["object", number])
        if lineage[0] == "builtins.generator":
            return self._refer(as_generator(proxy), ["object", number])
        return proxy

    def _named(self, expression: str) -> Any:
        kind = proxy_class(self, "function", ("__call__", "__getitem__", "__iter__"), None)
        return self._refer(kind(), ["name", expression])

    def _refer(self, proxy: Any, reference: list[Any]) -> Any:
        self._references[id(proxy)] = proxy, reference  # Kept alive, so that its id stays its own.
        return proxy

    def _own_class(self, qualified: str) -> type | None:
        """The tests' class with the name of one of the program's."""
        module, _, name = qualified.partition(".")
        kind = self._scope.get(name) if module == "solution" else None
        return kind if isinstance(kind, type) and kind.__module__ == "tests" else None

    def _exception_class(self, lineage: list[str]) -> type[Exception]:
        for qualified in lineage:
            kind = self._own_class(qualified) or vars(builtins).get(
                qualified.removeprefix("builtins.")
            )
            if isinstance(kind, type) and issubclass(kind, Exception):
                # StopIteration would quietly end a test's loop, as if every case had passed.
                return RuntimeError if issubclass(kind, StopIteration) else kind
        return RuntimeError

    def _rebuilt(self, lineage: list[str], message: str) -> Exception:
        kind = self._exception_class(lineage)
        self.raised.append(error := kind.__new__(kind, message))
        return error


def _has_methods(kind: type) -> bool:
    own = (name for base in kind.__mro__ if base.__module__ == "tests" for name in vars(base))
    return any(not name.startswith("_") and callable(getattr(kind, name)) for name in own)


def _update_in_place(ours: Any, theirs: Any) -> None:
    if is_remote(ours):
        return
    if isinstance(ours, list | bytearray):
        ours[:] = theirs
    elif isinstance(ours, dict | set):
        ours.clear()
        ours.update(theirs)
    elif isinstance(ours, deque):
        ours.clear()
        ours.extend(theirs)
    elif plain_data.qualified(type(ours)) == "numpy.ndarray" and ours.flags.writeable:
        ours[...] = theirs


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")
