"""The values that cross between the program and its tests as copies.

The receiver builds a copy from its own standard library, so none of the sender's behaviour comes
with it: a subclass arrives as its base, without its `__eq__`.
"""

import json
from array import array
from collections import UserString
from collections.abc import (
    Callable,
    ItemsView,
    Iterable,
    Iterator,
    KeysView,
    Mapping,
    Sequence,
    ValuesView,
)
from functools import cache
from importlib import import_module
from typing import Any

Encoder = Callable[[Any], Any]

SCALARS = (type(None), bool, int, float, str)
_DATA_TYPES = {kind.__name__: kind for kind in (*SCALARS, bytes, list, tuple, dict, set, frozenset)}
_CLOCK = ("hour", "minute", "second", "microsecond", "tzinfo")


class NotPlainError(Exception):
    pass


def _fields(*names: str) -> Callable[[Any], list[Any]]:
    return lambda value: [getattr(value, name) for name in names]


def _items(value: Any) -> Iterable[Any]:
    return value.items()  # type: ignore[no-any-return]


# Each type's parts. They are its constructor's arguments, unless `_built` says otherwise.
_PARTS: dict[str, Callable[[Any], Iterable[Any]]] = {
    **{f"builtins.{name}": iter for name in ("list", "tuple", "set", "frozenset")},
    **{f"builtins.dict_{name}": iter for name in ("keys", "values", "items")},
    **dict.fromkeys(("builtins.dict", "collections.Counter", "collections.OrderedDict"), _items),
    **dict.fromkeys(("builtins.bytes", "builtins.bytearray"), lambda value: [value.hex()]),
    **dict.fromkeys(("builtins.range", "builtins.slice"), _fields("start", "stop", "step")),
    **dict.fromkeys(
        ("decimal.Decimal", "pathlib.PosixPath", "pathlib.PurePosixPath", "uuid.UUID"),
        lambda value: [str(value)],
    ),
    "builtins.int": lambda value: [int.__int__(value)],
    "builtins.float": lambda value: [float.__float__(value)],
    "builtins.str": lambda value: [str.__str__(value)],
    "builtins.complex": _fields("real", "imag"),
    "collections.defaultdict": lambda value: [value.default_factory, dict(value)],
    "collections.deque": lambda value: [list(value), value.maxlen],
    "array.array": lambda value: [value.typecode, value.tolist()],
    "fractions.Fraction": _fields("numerator", "denominator"),
    "datetime.date": _fields("year", "month", "day"),
    "datetime.time": _fields(*_CLOCK),
    "datetime.datetime": _fields("year", "month", "day", *_CLOCK),
    "datetime.timedelta": _fields("days", "seconds", "microseconds"),
    "datetime.timezone": lambda value: [value.utcoffset(None)],
    "zoneinfo.ZoneInfo": _fields("key"),
    "types.SimpleNamespace": lambda value: vars(value).items(),
    "numpy.ndarray": lambda value: [value.ravel().tolist(), value.dtype.str, value.shape],
}


def qualified(kind: type) -> str:
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"


@cache
def plain_base(kind: type) -> type | None:
    """The type as which a copy would arrive."""
    return next((base for base in kind.__mro__ if qualified(base) in _PARTS), None)


def encode(value: Any, encode_part: Encoder) -> Any:
    """As JSON's types. `encode_part` gets each value that this one holds."""
    if type(value) in SCALARS:
        return value
    if type(value) is type and value in _DATA_TYPES.values():  # As a defaultdict holds.
        return ["type", value.__name__]
    if is_numpy_scalar(value):
        return encode_part(value.item())
    kind: type = type(value)
    if (base := plain_base(kind)) is None:
        raise NotPlainError(f"a {kind.__name__} is not plain data")
    return [qualified(base), *map(encode_part, _PARTS[qualified(base)](value))]


def decode(encoded: Any, decode_part: Encoder) -> Any:
    if type(encoded) in SCALARS:
        return encoded
    name, *parts = encoded
    if name == "type":
        return _DATA_TYPES[parts[0]]
    if name not in _PARTS:
        raise NotPlainError(f"a {name} is not plain data")
    return _built(name, [decode_part(part) for part in parts])


def _built(qualified_name: str, parts: list[Any]) -> Any:
    module, name = qualified_name.split(".")
    match name:
        case "dict_keys":
            return dict.fromkeys(parts).keys()
        case "dict_values":
            return dict(enumerate(parts)).values()
        case "dict_items":
            return dict(parts).items()
        case "ndarray":
            items, dtype, shape = parts
            return import_module(module).fromiter(items, dtype).reshape(shape)
    kind = getattr(import_module(module), name)
    match name:
        case "list" | "tuple" | "set" | "frozenset":
            return kind(parts)
        case "dict" | "Counter" | "OrderedDict":
            return kind(dict(parts))
        case "bytes" | "bytearray":
            return kind.fromhex(*parts)
        case "SimpleNamespace":
            return kind(**dict(parts))
    return kind(*parts)


def is_numpy_scalar(value: Any) -> bool:
    kind = type(value)
    return kind.__module__ == "numpy" and "numpy.generic" in map(qualified, kind.__mro__)


def as_json(value: object) -> str:
    """For comparison with a JSON value, which has no tuples, no fractions and only text keys."""

    def simplified(item: Any) -> Any:
        if type(item).__module__ == "numpy":
            return item.tolist()
        if isinstance(item, Mapping):
            return dict(item)
        if isinstance(item, UserString):
            return str(item)
        if isinstance(item, Iterator | KeysView | ValuesView | ItemsView | Sequence | array):
            if not isinstance(item, bytes | bytearray):
                return list(item)
        elif hasattr(item, "as_integer_ratio") and item.as_integer_ratio()[1] == 1:
            return int(item)  # A float would lose digits.
        elif hasattr(item, "__float__"):
            return float(item)
        raise NotPlainError(f"a {type(item).__name__} is no JSON value")

    return json.dumps(value, default=simplified)
