"""Reads values that a CSV file or a workbook has turned into text or numbers."""

import ast
import contextlib
import io
import json
import tokenize
import warnings
from decimal import Decimal
from itertools import pairwise
from typing import Any

from rollmill.pipeline import limits
from rollmill.pipeline.inputs.rows import BadRowError


def as_text(value: object) -> str:
    """18.0 is "18", and 1e-07 has no exponent."""
    if isinstance(value, float):
        return format(Decimal(repr(value)), "f").removesuffix(".0")
    return str(value)


def nested(value: Any, column: str | None = None) -> Any:
    """The list or object that a text spells, in JSON or as pandas writes it; else the value.

    Too deep a one is refused in a named `column`. Elsewhere it is text: a prompt may be brackets.
    """
    if not isinstance(value, str) or value.lstrip()[:1] not in ("[", "{"):
        return value
    with contextlib.suppress(RecursionError):
        if not limits.is_deeper(spelled := _spelled(value), limits.ROW_NESTING):
            return spelled
    if column is None:
        return value
    raise BadRowError(limits.row_too_deep(f"`{column}`"))


def _spelled(value: str) -> Any:
    with contextlib.suppress(ValueError):
        return json.loads(value)
    try:
        with warnings.catch_warnings(action="ignore"):
            literal = ast.literal_eval(value.strip())
        spelled = json.loads(json.dumps(literal))
    except (ValueError, SyntaxError, TypeError, OverflowError, RecursionError, MemoryError):
        return value
    # numpy prints ['a' 'b'], which Python would read as ['ab'].
    tokens = tokenize.generate_tokens(io.StringIO(value.strip()).readline)
    kinds = (token.type for token in tokens if token.type != tokenize.NL)
    if (tokenize.STRING, tokenize.STRING) in pairwise(kinds):
        raise BadRowError("a list has no commas between its items; save it as JSON")
    return spelled


def as_list(value: Any, column: str) -> list[Any]:
    """A lone value is a list of one."""
    items = nested(value, column)
    if isinstance(items, str) and items.lstrip().startswith(('["', "['")):
        raise BadRowError(f"`{column}` starts like a list but is not valid JSON")
    if isinstance(items, list):
        return [item for item in items if item is not None and as_text(item).strip()]
    return [] if value is None else [value]


def as_object(value: Any, column: str) -> dict[str, Any]:
    fields = {} if value is None else nested(value, column)
    if not isinstance(fields, dict):
        raise BadRowError(f"`{column}` is not a valid JSON object")
    return fields
