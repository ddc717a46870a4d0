"""Carries values between the program and its tests, without any of the program's behaviour.

A subclass arrives as its built-in base, so an `__eq__` of its own is lost on the way.
"""

import json
from collections import deque
from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping, ValuesView
from typing import Any, BinaryIO

_LAZY = (Iterator, KeysView, ValuesView, ItemsView)
_COLLECTIONS: dict[str, Any] = {
    kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)
}


class NotPlainError(Exception):
    pass


def send(pipe: BinaryIO, value: object) -> None:
    pipe.write(json.dumps(_encode(value)).encode() + b"\n")
    pipe.flush()


def receive(pipe: BinaryIO) -> Any:
    if not (line := pipe.readline()):
        raise EOFError
    return _decode(json.loads(line))


def as_json(value: object) -> str:
    """For comparison with a JSON value, which has no tuples and only text keys."""

    def simplified(item: Any) -> Any:
        if isinstance(item, (*_LAZY, deque, range)):
            return list(item)
        return _from_numpy(item)

    return json.dumps(value, default=simplified)


def _from_numpy(value: Any) -> Any:
    if type(value).__module__ != "numpy":
        raise NotPlainError(f"a {type(value).__name__} is not plain data")
    return value.tolist()


def _encode(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return [name, *map(_encode, value)]
    if isinstance(value, Mapping):
        return ["dict", *map(_encode, value.items())]
    if isinstance(value, bytes | bytearray):
        return ["bytes", value.hex()]
    if isinstance(value, complex):
        return ["complex", value.real, value.imag]
    if isinstance(value, range):
        return ["range", value.start, value.stop, value.step]
    if isinstance(value, _LAZY):
        return ["iterator", *map(_encode, value)]
    if type(value).__module__ in ("decimal", "fractions"):
        return [type(value).__name__, str(value)]
    return _encode(_from_numpy(value))


def _decode(encoded: Any) -> Any:
    if encoded is None or isinstance(encoded, str | int | float):
        return encoded
    name, *parts = encoded
    items = [_decode(part) for part in parts]
    if name in ("Decimal", "Fraction"):
        from decimal import Decimal
        from fractions import Fraction

        return Decimal(*items) if name == "Decimal" else Fraction(*items)
    return _FROM_ARGUMENTS[name](*items) if name in _FROM_ARGUMENTS else _FROM_ITEMS[name](items)


_FROM_ITEMS: dict[str, Any] = _COLLECTIONS | {"dict": dict, "iterator": iter}
_FROM_ARGUMENTS: dict[str, Callable[..., Any]] = {
    "bytes": bytes.fromhex,
    "complex": complex,
    "range": range,
}
