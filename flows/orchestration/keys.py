"""Keeps keys out of what Prefect stores: parameters, logs, artifacts and state messages."""

import os
import re
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.recipe.secrets import VARIABLE, secrets_replaced

HIDDEN = "[hidden-key]"

_SHORTEST_KEY = 12  # a shorter value may be a plain word, such as a folder's name
_VARIABLE = re.compile(r"(^|_)(API_?)?(KEY|TOKEN|SECRET|PASSWORD|AUTH_STRING)$", re.IGNORECASE)
_NAME = r"(?:(?:api|access)[-_]?key|secret(?:[-_]key)?|password|authorization|(?<![a-z])token)"
_FIELD = re.compile(rf"{_NAME}$", re.IGNORECASE)
_VALUE = re.compile(r"(\w+ )?[\w.~+/=@!#$%&*-]{6,}")  # and not a special token, such as <|end|>
_IN_TEXT = re.compile(
    r"\b(?:sk-[\w*.-]{16,}|hf_[A-Za-z0-9]{20,})"
    r"|(?<=://)[^\s/]+(?=@)"
    rf"|(?P<before>\bhttps?://[^\s?]{{1,2000}}\?|\bBearer |--[\w-]{{0,30}}?{_NAME}=)[^\s'\"]{{8,}}"
)


def without_keys(text: str) -> str:
    """Those in this process's environment, those of a known shape, and those in an address."""
    keys = [value.strip() for name, value in os.environ.items() if _VARIABLE.search(name)]
    for key in sorted(keys, key=len, reverse=True):
        if len(key) >= _SHORTEST_KEY:
            text = text.replace(key, HIDDEN)
    return _IN_TEXT.sub(rf"\g<before>{HIDDEN}", text)


def parameters_without_keys(content: Any, name: str = "") -> Any:
    if isinstance(content, Mapping):
        if re.search(r"(^|\.)headers$", name):  # each value names a variable
            return {field: _if_variable(own) for field, own in content.items()}
        if "extra_body" in name:
            content = secrets_replaced(content, HIDDEN, tuple(name.split(".")))
        return {field: parameters_without_keys(own, str(field)) for field, own in content.items()}
    if isinstance(content, list):
        flags = [own if str(own).startswith("--") else name for own in ["", *content]]
        return list(map(parameters_without_keys, content, flags))
    if not isinstance(content, str):
        return content
    if name.endswith("api_key_env") or re.search(r"(^|\.)headers\.", name):
        return _if_variable(content)
    if "extra_body." in name:
        content = secrets_replaced(content, HIDDEN, tuple(name.split(".")))
    return HIDDEN if _FIELD.search(name) and _VALUE.fullmatch(content) else without_keys(content)


def _if_variable(content: Any) -> str:
    return content if isinstance(content, str) and VARIABLE.fullmatch(content) else HIDDEN


@contextmanager
def failures_without_keys() -> Iterator[None]:
    """Prefect logs a failure with all its causes, which may quote a server or a user's code."""
    try:
        yield
    except RollmillError as error:
        error.args = (without_keys(str(error)),)
        error.summary = without_keys(error.summary)
        raise error from None
    except Exception as error:
        whole = "".join(traceback.format_exception(error))
        if without_keys(whole) == whole and without_keys(repr(error)) == repr(error):
            raise
        failure = RollmillError(without_keys(f"{type(error).__name__}: {error}"))
        failure.add_note(without_keys(whole))
        raise failure from None
