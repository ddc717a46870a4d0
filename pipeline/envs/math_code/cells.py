"""Reads values that a CSV file or a workbook has turned into text or numbers."""

import ast
import io
import json
import tokenize
import warnings
from decimal import Decimal
from itertools import pairwise
from typing import Any

from rollmill.pipeline.inputs.rows import BadRowError


def as_text(value: object) -> str:
    """18.0 is "18", and 1e-07 has no exponent."""
    if isinstance(value, float):
        return format(Decimal(repr(value)), "f").removesuffix(".0")
    return str(value)


def nested(value: Any) -> Any:
    """The list or object that a text spells, in JSON or as pandas writes it; else the value."""
    if not isinstance(value, str) or value.lstrip()[:1] not in ("[", "{"):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            literal = ast.literal_eval(value.strip())
        spelled = json.loads(json.dumps(literal))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value
    # numpy prints ['a' 'b'], which Python would read as ['ab'].
    tokens = tokenize.generate_tokens(io.StringIO(value.strip()).readline)
    kinds = (token.type for token in tokens if token.type != tokenize.NL)
    if (tokenize.STRING, tokenize.STRING) in pairwise(kinds):
        raise BadRowError("a list has no commas between its items; save it as JSON")
    return spelled


def as_list(value: Any, column: str) -> list[Any]:
    """A lone value is a list of one."""
    items = nested(value)
    if isinstance(items, str) and items.lstrip().startswith(('["', "['")):
        raise BadRowError(f"`{column}` starts like a list but is not valid JSON")
    if isinstance(items, list):
        return [item for item in items if item is not None and as_text(item).strip()]
    return [] if value is None else [value]


def as_object(value: Any, column: str) -> dict[str, Any]:
    fields = {} if value is None else nested(value)
    if not isinstance(fields, dict):
        raise BadRowError(f"`{column}` is not a valid JSON object")
    return fields
