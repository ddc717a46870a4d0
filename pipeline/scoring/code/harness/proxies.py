"""Proxies, in the tests' process, of objects that stay in the program's.

A proxy passes on what asks an object about itself: attributes, calls, items, its length. It never
passes on a value that the test compares the object with, which would be the expected result.
Instead the object is converted to that value's type, and compared here.
"""

import operator
from collections.abc import Callable, Generator, Iterable
from numbers import Number
from typing import Any

_FORWARDED = {
    **{f"__{name}__": name for name in ("call", "getitem", "setitem", "delitem", "len", "iter")},
    **{f"__{name}__": name for name in ("reversed", "int", "float", "complex", "index", "round")},
    **{f"__{name}__": name for name in ("neg", "pos", "abs", "invert", "hash", "format")},
    "__bool__": "truth",
}
_ORDERINGS = ("lt", "le", "gt", "ge")
_ARITHMETIC = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow")
_BITWISE = ("and", "or", "xor", "lshift", "rshift")
# Libraries trust other special attributes: numpy reads memory at `__array_interface__`.
_SPECIAL_ATTRIBUTES = ("__name__", "__doc__", "__dict__")


class RemoteObject:
    """Has the attributes of an object in the program. A copy of a named tuple is one."""

    __slots__ = ()
    __program__: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in _SPECIAL_ATTRIBUTES:
            raise AttributeError(name)
        return self.__program__.ask("attribute", self, name)

    def __repr__(self) -> str:
        return self.__program__.ask("repr", self)  # type: ignore[no-any-return]

    def __str__(self) -> str:
        return self.__program__.ask("str", self)  # type: ignore[no-any-return]


class Proxy(RemoteObject):
    __slots__ = ()

    def __setattr__(self, name: str, value: Any) -> None:
        self.__program__.ask("setattr", self, name, value)

    def __instancecheck__(self, instance: Any) -> bool:
        return is_remote(instance) and self.__program__.ask("isinstance", instance, self)


def is_remote(value: Any) -> bool:
    return issubclass(type(value), RemoteObject)


def proxy_class(program: Any, name: str, methods: Iterable[str], poses_as: type | None) -> type:
    """With those special methods that the program's class has. `isinstance` sees `poses_as`."""
    members = {method: _METHODS[method] for method in methods if method in _METHODS}
    if poses_as:
        members["__class__"] = property(lambda _: poses_as)
    return type(name, (Proxy,), {"__slots__": (), "__program__": program, **members})


def as_generator(proxy: Any) -> Generator[Any, Any, None]:
    sent = None
    while True:
        try:
            item = next(proxy) if sent is None else proxy.send(sent)
        except StopIteration:
            return
        sent = yield item


def _forwarded(operation: str) -> Callable[..., Any]:
    def method(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return self.__program__.ask(operation, self, *arguments, **keywords)

    return method


def _converted(proxy: Any, like: Any) -> Any:
    """As a value of the same type as `like`, or NotImplemented."""
    kind = type(like)
    try:
        if isinstance(like, int | float):
            return proxy.__program__.number_of(proxy)
        if kind in (complex, str, list, tuple, set, frozenset):
            return kind(proxy)
        if isinstance(like, dict):
            return dict(proxy)
        if isinstance(like, Number):  # A Fraction or a Decimal.
            return kind(str(proxy))
    except (TypeError, ValueError, ArithmeticError):
        pass
    return NotImplemented


def _equals(self: Any, other: Any) -> Any:
    if issubclass(type(other), Proxy):
        return self is other or self.__program__.ask("equal", self, other) is True
    if (own := _converted(self, other)) is NotImplemented:
        return NotImplemented  # A class of the tests may know how.
    # That a thing can be listed does not make it equal to a list.
    return own == other and self.__program__.ask("eq", self, own) is True


def _binary(name: str, *, reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        # A factor is no expected result, as what is subtracted or compared may be.
        if issubclass(type(other), Proxy) or (name == "mul" and isinstance(other, Number)):
            pair = (other, self) if reflected else (self, other)
            return self.__program__.ask(f"__{name}__", *pair)
        if (own := _converted(self, other)) is NotImplemented:
            return NotImplemented
        return getattr(operator, f"__{name}__")(*((other, own) if reflected else (own, other)))

    return method


def _exit(self: Any, *_: Any) -> None:
    """It cannot swallow a failed assertion."""
    self.__program__.ask("method", self, "__exit__", None, None, None)


_METHODS: dict[str, Any] = {
    **{method: _forwarded(operation) for method, operation in _FORWARDED.items()},
    **{f"__{name}__": _binary(name) for name in (*_ORDERINGS, *_ARITHMETIC, *_BITWISE)},
    **{f"__r{name}__": _binary(name, reflected=True) for name in (*_ARITHMETIC, *_BITWISE)},
    "__eq__": _equals,
    "__next__": lambda self: self.__program__.next_of(self),
    "__enter__": lambda self: self.__program__.ask("method", self, "__enter__"),
    "__exit__": _exit,
}
