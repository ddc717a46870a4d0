"""Finds the JSON in a reply, which may have reasoning, prose or a code fence around it."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rollmill.pipeline.scoring.verdict import after_thinking

# Also what only looks like JSON, so that an object inside a broken one is not taken for the answer.
_OPENING = re.compile(r"""(?:\[\s*)?\{\s*(?:["']|\w+\s*:|/[/*])|(?<=\n)\{\s*\}""")
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"?|[\[\]{}]', re.DOTALL)


class InvalidOutputError(ValueError):
    """The reply does not fit the schema. The message is fit for a row's `error`."""


def json_object(reply: str) -> dict[str, Any]:
    """The last one, as a model may draft others on the way."""
    try:
        value = _last_value(reply)
    except (json.JSONDecodeError, RecursionError) as error:
        raise InvalidOutputError(f"the reply's JSON is malformed: {error}") from None
    except ValueError as error:
        raise InvalidOutputError(str(error)) from None
    if not isinstance(value, dict):
        raise InvalidOutputError("the reply's JSON is not an object")
    return value


def _last_value(reply: str) -> object:
    # The JSON's own strings may hold the tags of reasoning.
    for text in (reply, reply.partition("</think>")[2]):
        with suppress(json.JSONDecodeError):
            return _loads(text)
    if (answer := after_thinking(reply)) is None:
        raise ValueError("the reply ends in its reasoning")
    spans = list(_spans(answer))
    if not spans:
        raise ValueError("the reply holds no JSON object")
    if len(spans) > 1 and not answer[spans[-2].stop : spans[-1].start].strip(", \t\r\n"):
        raise ValueError("the reply is a series of JSON objects, and not one")
    return _loads(answer[spans[-1]])


def _spans(text: str) -> Iterator[slice]:
    """From each outermost opening bracket to its closing one, or else to the end."""
    end = 0
    while opening := _OPENING.search(text, end):
        depth, end = 0, len(text)
        for token in _TOKEN.finditer(text, opening.start()):
            depth += (token[0] in "[{") - (token[0] in "]}")
            if not depth:
                end = token.end()
                break
        yield slice(opening.start(), end)


def _loads(text: str) -> object:
    # Not strict, as models put line breaks into strings.
    return json.loads(text, strict=False, parse_float=_finite, parse_constant=_finite)


def _finite(text: str) -> float:
    if (number := float(text)) - number != 0:
        raise ValueError(f"the reply has {text:.20}, which is no finite number")
    return number
