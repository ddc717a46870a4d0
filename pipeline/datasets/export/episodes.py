"""Episodes in an export: which runs have them, and their messages as chat templates take them.

With tools, each message is JSON of its own. In a struct it would get every other message's keys,
and each call every other tool's arguments, as nulls, which templates then print.
"""

import json
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import polars as pl

from rollmill.pipeline.datasets.parts import TablePart, parts_of
from rollmill.pipeline.store.sources import RunSource
from rollmill.pipeline.training import selection
from rollmill.schemas.records import Message, plain_messages

COLUMNS = ("prompt", "task_prompt", "completion", "messages", "tools", "turns", "tool_call_count")
TOOLS = pl.col("tools").fill_null("[]")
"""Never null, since `datasets` takes a column's type from a JSON file's first rows."""
UP_TO_THE_ANSWER = r"(?is)\A.*</think>\s*"

_KINDS = {
    "has_tools": pl.col("tools").is_not_null() | (pl.col("tool_call_count") > 0),
    "has_turns": pl.col("turns") > 1,
}
_PLAIN_MESSAGES = pl.List(pl.Struct({"role": pl.String, "content": pl.String}))


@dataclass(frozen=True)
class ExportedRuns:
    """Their rollouts at one moment, so that no row arrives which the file has no columns for."""

    sources: Sequence[RunSource]
    by_source: Sequence[Sequence[TablePart]]
    has_tools: bool
    has_turns: bool
    """Some episode has more than one reply."""

    @classmethod
    def of(cls, sources: Sequence[RunSource]) -> Self:
        by_source = [parts_of([source], "rollouts") for source in sources]
        found = dict.fromkeys(_KINDS, False)
        tests = (*_KINDS.values(), *selection.USABLE.values())
        columns = {name for test in tests for name in test.meta.root_names()}
        for rows in (rows for own in by_source for part in own for rows in part.frames(columns)):
            for kind in rows.filter(*selection.USABLE.values()).select(**_KINDS):
                found[kind.name] |= bool(kind.any())
        return cls(sources, by_source, **found)

    @property
    def parts(self) -> list[TablePart]:
        return [part for own in self.by_source for part in own]

    @property
    def has_episodes(self) -> bool:
        return self.has_tools or self.has_turns

    def column(self, conversations: Iterable[Sequence[Message] | None]) -> pl.Series:
        if not self.has_tools:
            return pl.Series(list(conversations), dtype=_PLAIN_MESSAGES)
        texts = [None if own is None else list(map(_as_json, own)) for own in conversations]
        return pl.Series(texts, dtype=pl.List(pl.String))


def replies_of(rows: pl.DataFrame) -> list[list[Message]]:
    """Each row's messages after its prompt, up to its last reply. The model saw no later ones."""
    later = pl.col("messages").list.slice(pl.col("prompt").list.len())
    found = []
    for completion, messages in rows.select(
        "completion", pl.when(selection.IS_EPISODE).then(later)
    ).iter_rows():
        own = plain_messages(messages or [{"role": "assistant", "content": completion}])
        while own and own[-1]["role"] != "assistant":
            own.pop()
        found.append(own)
    return found


def strip_replies(messages: list[Message]) -> str | None:
    """Takes the thinking out of each reply. Gives the reason if that leaves no whole answers."""
    replies = [own for own in messages if own["role"] == "assistant"]
    for reply in replies:
        reply["content"] = re.sub(UP_TO_THE_ANSWER, "", reply["content"] or "")
    if any("<think>" in own["content"].lower() for own in replies):
        return "unfinished_thinking"
    is_empty = any(not (own["content"].strip() or own.get("tool_calls")) for own in replies)
    return "only_thinking" if is_empty else None


def parse_arguments(messages: list[Message]) -> str | None:
    """Makes objects of them, as templates would quote text. Gives the reason if one cannot be."""
    for function in (call["function"] for own in messages for call in own.get("tool_calls", ())):
        try:
            arguments = json.loads(
                function["arguments"], parse_int=_int, parse_float=_float, parse_constant=_float
            )
            _as_json(arguments).encode()
        except OverflowError:
            return "huge_number"
        except (ValueError, RecursionError):
            return "malformed_call"
        if not (function["name"] and isinstance(arguments, dict)):
            return "malformed_call"
        function["arguments"] = arguments
    return None


def _int(text: str) -> int:
    """`datasets` fails on a whole file for one number that is beyond 64 bits."""
    if len(text) > 20 or not -(2**63) <= int(text) < 2**64:
        raise OverflowError
    return int(text)


def _float(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise OverflowError
    return value


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
