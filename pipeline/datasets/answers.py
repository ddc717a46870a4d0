"""A stored reply's answer, and when two answers are the same: for votes and for comparisons."""

import json
from contextlib import suppress
from typing import Any

from rollmill.pipeline.recipe.files import lookup
from rollmill.pipeline.scoring.match import normalized
from rollmill.pipeline.scoring.math.extraction import final_answer
from rollmill.pipeline.scoring.verdict import after_thinking

ANSWER_COLUMNS = ("completion", "given_answer", "fields", "finish_reason")


def answer_of(row: dict[str, Any], part: str) -> Any:
    """`part` is `answer`, `reply`, `fields` or `fields.NAME`. None if the row has no such thing."""
    if row["finish_reason"] == "length":
        return None
    if part == "reply":
        return after_thinking(row["completion"])
    if part == "answer":
        given = row["given_answer"]
        is_whole = given and not given.endswith("…")  # a long one is stored shortened
        return given if is_whole else final_answer(row["completion"]) or given
    with suppress(ValueError, RecursionError):
        return lookup({"fields": json.loads(row["fields"] or "null")}, part)
    return None


def normalized_value(value: Any) -> Any:
    """Any JSON value, with its texts as `normalized_match` reads them."""
    if isinstance(value, dict):
        return {name: normalized_value(value[name]) for name in sorted(value)}
    if isinstance(value, list):
        return [normalized_value(item) for item in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return normalized(value) if isinstance(value, str) else value
