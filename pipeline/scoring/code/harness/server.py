"""The program's end of the connection. It keeps the objects that cannot be copied to the tests.

The program could replace all of this, so nothing that the tests conclude may rest on it.
"""

import builtins
import operator
from collections import namedtuple
from collections.abc import Callable, Iterator
from enum import Enum
from functools import cache
from itertools import islice
from types import WrapperDescriptorType
from typing import Any, BinaryIO

from . import plain_data
from .connection import Connection, attributes

_IMMUTABLE = (int, float, str, bytes, tuple, frozenset)


class ObjectServer(Connection):
    def __init__(self, requests: BinaryIO, replies: BinaryIO, names: dict[str, Any]) -> None:
        super().__init__(requests, replies)
        self._names = names
        self._objects: dict[int, Any] = {}

    def serve(self) -> None:
        """Answers until the tests hang up."""
        self.send(
            {
                name: _lineage(kind)
                for name, kind in self._names.items()
                if isinstance(kind, type) and issubclass(kind, Exception)
            }
        )
        while True:
            try:
                operation, arguments, keywords = self.receive()
            except EOFError:
                return
            try:
                result = _operation(operation)(*arguments, **keywords)
            except Exception as error:
                self.send(("raised", _lineage(type(error)), str(error), self.twins_received))
            else:
                # A function that returns nothing does its work in its arguments.
                changed = arguments if result is None and operation == "call" else ()
                self.send(("returned", result, changed, self.twins_received))

    def encode_other(self, value: Any) -> Any:
        kind: type = type(value)
        base, copy = plain_data.plain_base(kind), None
        if base is not kind and base in _IMMUTABLE and not plain_data.is_numpy_scalar(value):
            copy = super().encode_other(value)  # A named tuple's fields, say, stay here.
        elif base is None or not _has_methods_beyond(kind, base):
            try:
                return super().encode_other(value)
            except plain_data.NotPlainError:
                pass
        self._objects[id(value)] = value
        member = value.name if isinstance(value, Enum) else None
        return ["object", id(value), id(kind), copy, member]

    def decode_other(self, encoded: Any) -> Any:
        match encoded:
            case ["object", number]:
                return self._objects[number]
            case ["name", expression]:
                return eval(expression, self._names)
            case ["twin", number, name]:
                return self.add_twin(object.__new__(self._names.get(name) or _class(name)), number)
            case ["iterator", *items]:
                return iter([self.decode(item) for item in items])
            case ["namedtuple", name, fields, *items]:
                kind = self._names.get(name)
                if getattr(kind, "_fields", None) != tuple(fields):
                    kind = _class(name, *fields)
                return tuple.__new__(kind, map(self.decode, items))  # type: ignore[arg-type]
        return super().decode_other(encoded)


@cache
def _class(name: str, *fields: str) -> type:
    return namedtuple(name, fields, rename=True) if fields else type(name, (), {})


def _lineage(kind: type) -> list[str]:
    return [plain_data.qualified(base) for base in kind.__mro__]


def _describe(instance: Any) -> tuple[list[str], list[str]]:
    """Its classes, and the special methods in which it differs from any object."""
    kind = type(instance)
    own = {name for base in kind.__mro__[:-1] for name in vars(base) if name.startswith("__")}
    return _lineage(kind), sorted(name for name in own if callable(getattr(kind, name, None)))


@cache
def _has_methods_beyond(kind: type, base: type) -> bool:
    """A copy of such a container would not see what its methods do to it."""
    added = (name for name in set(dir(kind)) - set(dir(base)) if not name.startswith("_"))
    return kind.__module__ == "solution" and any(added)


def _operation(name: str) -> Callable[..., Any]:
    return _OPERATIONS.get(name) or getattr(operator, name, None) or getattr(builtins, name)


def _method(instance: Any, name: str, *arguments: Any) -> Any:
    return getattr(type(instance), name)(instance, *arguments)


def _attribute(instance: Any, name: str) -> Any:
    """An object that claims every attribute has only its real ones."""
    if hasattr(instance, "an_attribute_that_nothing_has"):
        return object.__getattribute__(instance, name)
    return getattr(instance, name)


def _equal(one: Any, other: Any) -> bool:
    """Not if `one` also equals an object of the other's class that shares no value with it."""
    if not one == other:  # noqa: SIM201
        return False
    if isinstance(type(one).__eq__, WrapperDescriptorType):  # A built-in type's.
        return True
    kind: type = type(other)
    base: Any = plain_data.plain_base(kind) or object
    try:
        decoy = base.__new__(kind)
        for name in attributes(other):
            object.__setattr__(decoy, name, object())
        return not one == decoy  # noqa: SIM201
    except Exception:
        return True


def _take(iterator: Iterator[Any], count: int) -> tuple[list[Any], tuple[list[str], str] | None]:
    """The next items, and any exception that followed them."""
    items: list[Any] = []
    try:
        items.extend(islice(iterator, count))
    except Exception as error:
        return items, (_lineage(type(error)), str(error))
    return items, None


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "attribute": _attribute,
    "describe": _describe,
    "equal": _equal,
    "method": _method,
    "take": _take,
}
