"""An episode as the text that curation compares: what the model wrote, and what it was told."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import polars as pl

from rollmill.pipeline.text import storable
from rollmill.pipeline.training.selection import IS_EPISODE
from rollmill.schemas.records import Message, ToolCall

COLUMNS = ("prompt", "messages", "tools", "turns", "tool_call_count")
IS_EPISODE_SQL = "(turns > 1 OR tool_call_count > 0 OR tools IS NOT NULL)"
AFTER_PROMPT_SQL = "messages[len(prompt) + 1:]"

_EXCHANGES = pl.List(pl.Struct(dict.fromkeys(("reply", "action", "observed"), pl.String)))


def with_episode_texts(rows: pl.DataFrame) -> pl.DataFrame:
    """An episode's `completion` becomes all its replies, and `observed` all that answered them.

    `exchanges` has both turn by turn, with each reply's `action`: its calls, if it made any.
    """
    later = pl.when(IS_EPISODE).then(pl.col("messages").list.slice(pl.col("prompt").list.len()))
    exchanges = [own and _exchanges(own) for own in rows.select(later).to_series().to_list()]
    rows = rows.with_columns(exchanges=pl.Series(exchanges, dtype=_EXCHANGES))

    def joined(field: str) -> pl.Expr:
        return pl.col("exchanges").list.eval(pl.element().struct.field(field)).list.join("\n")

    whole = pl.coalesce(joined("reply"), "completion")
    return rows.with_columns(completion=whole, observed=joined("observed"))


def _exchanges(messages: list[Message]) -> list[dict[str, str]]:
    exchanges: list[dict[str, str]] = []
    for message in messages:
        content = message["content"] or ""
        if message["role"] == "assistant":
            calls = "\n".join(map(_call_text, message["tool_calls"] or ()))
            reply = "\n".join(filter(None, (content, calls)))
            exchanges.append({"reply": reply, "action": calls or content, "observed": ""})
        elif exchanges:
            exchanges[-1]["observed"] += f"{content}\n"
    return exchanges


def _call_text(call: ToolCall) -> str:
    """Decoded, since JSON's escapes join words: `a\\nb` has the word `nb`."""
    name, arguments = call["function"]["name"], call["function"]["arguments"] or ""
    with suppress(ValueError, RecursionError):
        arguments = storable(" ".join(_values(json.loads(arguments))))
    return f"{name} {arguments}"


def _values(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = [own for pair in value.items() for own in pair]
    if isinstance(value, list):
        for item in value:
            yield from _values(item)
    else:
        yield str(value)
