"""Finds keys in a recipe. A recipe is stored with its run, so keys come from the environment."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rollmill.pipeline.errors import InputError

VARIABLE = re.compile(r"[A-Z_][A-Z0-9_]*")

_Path = tuple[str, ...]
_REFERENCE = re.compile(rf"\$\{{({VARIABLE.pattern})\}}")
_NAME = re.compile(r"(api|access)[-_]?key|secret|password|(^|[-_])token$", re.IGNORECASE)
_BODY_NAME = re.compile(
    r"authorization|credential|cookie|connection[-_]?string|(^|[-_])auth$|^key$|(access|auth|api|id)Token$"
    r"|(subscription|private|license|account|auth)[-_]?key|(^|[-_])headers$",
    re.IGNORECASE,
)
_SHAPE = re.compile(
    r"^(Bearer|Basic) [\w.~+/=-]{8,}$|\b(sk-[\w.-]{16,}|hf_[A-Za-z0-9]{20,}|AIza[\w-]{30,})"
    r"|://[^\s/:@]*:[^\s/@]+@|[?&](api[-_]?key|key|token|sig)="
)
_SPECIAL_TOKEN = re.compile(r"\s*(<.*>|\[.*\])?\s*")


def refuse_secret_names(names: Iterable[str]) -> None:
    if secret := next(filter(_NAME.search, names), None):
        raise ValueError(
            f"{secret} would be stored with the run; "
            "set it as an environment variable before you start rollmill"
        )


def refuse_secrets_in_body(extra_body: dict[str, Any]) -> None:
    for path, text in _texts(extra_body, ()):
        if _is_secret(path, text) and not _REFERENCE.fullmatch(text):
            is_header = any(name.lower().endswith("headers") for name in path[:-1])
            advice = (
                f"HTTP headers go in `headers: {{{path[-1]}: NAME}}`"
                if is_header
                else "write '${NAME}' in its place"
            )
            raise ValueError(
                f"extra_body.{'.'.join(path)} would be stored with the run; {advice}, "
                "where NAME is an environment variable that holds it"
            )


def refuse_secrets_in_args(args: list[str], variables: list[str]) -> None:
    for before, text in zip(["", *args], args, strict=False):
        flag, has_value, _ = text.partition("=")
        if named := _REFERENCE.fullmatch(text):
            if named[1] not in variables:
                raise ValueError(f"add {named[1]} to `variables`")
        elif (
            _SHAPE.search(text)
            or (has_value and _NAME.search(flag))
            or (re.fullmatch(r"-[\w-]+", before) and _NAME.search(before) and text[:1] != "-")
        ):
            raise ValueError(
                "a key in `args` would be stored with the run; write '${NAME}' as an argument of "
                "its own, where NAME is one of `variables`"
            )


def with_variables(extra_body: dict[str, Any]) -> dict[str, Any]:
    """As it is sent: each `${NAME}` is that environment variable's value."""

    def value(_: _Path, text: str) -> str:
        return _value_of(named[1]) if (named := _REFERENCE.fullmatch(text)) else text

    return dict(_each_text(extra_body, (), value))


def secrets_replaced(content: Any, mark: str, path: _Path) -> Any:
    def shown(path: _Path, text: str) -> str:
        return mark if _is_secret(path, text) and not _REFERENCE.fullmatch(text) else text

    return _each_text(content, path, shown)


def values_of_variables(extra_body: dict[str, Any]) -> list[str]:
    references = (_REFERENCE.fullmatch(text) for _, text in _texts(extra_body, ()))
    return [_value_of(named[1]) for named in references if named]


def without_secrets(content: Any, path: _Path = (), *, or_variables: bool = False) -> Any:
    """A run's description, or a part of one, less the keys that an `extra_body` in it holds.

    An earlier release stored them. With `or_variables`, what stands in their place goes too.
    """
    if isinstance(content, list):
        cleaned = [without_secrets(own, path, or_variables=or_variables) for own in content]
        return [new for old, new in zip(content, cleaned, strict=True) if not _is_gone(old, new)]
    if isinstance(content, dict):
        kept = {}
        is_change = content.keys() >= {"field", "from", "to"} and "extra_body" not in path
        for name, old in content.items():
            step = str(content["field"] if is_change and name in ("from", "to") else name)
            inner = (*path, *step.split("."))
            new = without_secrets(old, inner, or_variables=or_variables)
            if is_change or "extra_body" not in inner[:-1] or not _is_gone(old, new):
                kept[name] = new
        return kept
    if not isinstance(content, str) or "extra_body" not in path:
        return content
    if _REFERENCE.fullmatch(content):
        return None if or_variables else content
    return None if _is_secret(path[path.index("extra_body") + 1 :], content) else content


def _is_gone(old: Any, new: Any) -> bool:
    return bool(old) and not new


def _is_secret(path: _Path, text: str) -> bool:
    """Only a text's own name counts, as a JSON schema may have a property called `password`."""
    name = path[-1] if path else ""
    is_header = len(path) > 1 and path[-2].lower().endswith("headers")
    is_named = (is_header or _NAME.search(name) or _BODY_NAME.search(name)) and not (
        _SPECIAL_TOKEN.fullmatch(text)
    )
    return bool(is_named or _SHAPE.search(text))


def _texts(content: Any, path: _Path) -> Iterator[tuple[_Path, str]]:
    if isinstance(content, dict):
        for name, own in content.items():
            yield from _texts(own, (*path, name))
    elif isinstance(content, list):
        for own in content:
            yield from _texts(own, path)
    elif isinstance(content, str):
        yield path, content


def _each_text(content: Any, path: _Path, change: Callable[[_Path, str], str]) -> Any:
    if isinstance(content, dict):
        return {name: _each_text(own, (*path, str(name)), change) for name, own in content.items()}
    if isinstance(content, list):
        return [_each_text(own, path, change) for own in content]
    return change(path, content) if isinstance(content, str) else content


def _value_of(variable: str) -> str:
    if not (value := os.environ.get(variable, "").strip()):
        raise InputError(f"`extra_body` names the environment variable {variable}, which is unset.")
    return value
