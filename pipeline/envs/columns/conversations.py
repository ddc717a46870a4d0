"""Reads a conversation in any of the usual shapes."""

import ast
import json
import re
from typing import Any

from rollmill.pipeline import limits
from rollmill.pipeline.inputs.column_names import column_key
from rollmill.pipeline.inputs.rows import BadRowError
from rollmill.pipeline.text import storable
from rollmill.schemas.records import Message

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "bard", "bing"), "assistant"),
}
_OPENAI_ROLES = ("system", "developer", "user", "assistant", "tool")
# What chat templates and APIs read. Other keys, such as WildChat's `language`, are notes on a turn.
_CALL_KEYS = ("tool_calls", "tool_call_id", "function_call")
_OTHER_KEYS = ("name", "reasoning_content", "reasoning", "thinking", "tools", "functions", "images")
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_ROLE_KEY = re.compile(r"""["'](role|from)["']\s*:""", re.IGNORECASE)


def cut_at_user(turns: list[Message]) -> tuple[list[Message], str | None]:
    asked = [n for n, t in enumerate(turns, 1) if t["role"] == "user" and t["content"].strip()]
    if not asked:
        raise BadRowError("its conversation has no user turn with any text")
    rest = turns[asked[-1] :]
    answer = rest[0]["content"] if rest and rest[0]["role"] == "assistant" else None
    return turns[: asked[-1]], answer or None


def turns_in(value: Any, *, tidy: bool = True) -> list[Message] | None:
    """None if the value is no list of turns, nor one written out in a table's cell.

    Unless `tidy`, turns in OpenAI's shape stay exactly as they are.
    """
    if isinstance(value, str) and _LIST_OF_OBJECTS.match(value) and _ROLE_KEY.search(value):
        value = written_value(value)
        if limits.is_deeper(value, limits.ROW_NESTING):
            raise BadRowError(limits.row_too_deep("its conversation"))
    if not isinstance(value, list):
        return None
    if value and all(isinstance(turn, str) for turn in value):  # UltraChat: speakers alternate.
        value = [
            {"role": "assistant" if place % 2 else "user", "content": text}
            for place, text in enumerate(value)
        ]
    turns = [_turn(turn, number, tidy) for number, turn in enumerate(value, 1)]
    asked = max((n for n, turn in enumerate(turns, 1) if turn["role"] == "user"), default=0)
    for number, turn in enumerate(value[:asked], 1):
        _refuse_keys(turn, number, _OTHER_KEYS)
    return [turn for turn in turns if turn["content"] or turn["role"] != "system" or not tidy]


def text_of(value: Any, what: str) -> str:
    """Numbers count, since a workbook stores the answer 42 as one."""
    if not isinstance(value, str | int | float):
        raise BadRowError(f"its {what} is not text")
    return storable(str(value)).replace("\r\n", "\n").strip()


def written_value(text: str) -> Any:
    """None if the text is neither JSON nor a Python literal."""
    try:
        return json.loads(text, strict=False)
    except RecursionError:
        raise BadRowError(limits.row_too_deep("its conversation")) from None
    except ValueError:
        pass
    try:
        # pandas writes Python's syntax, and NumPy leaves out the commas between items.
        return ast.literal_eval(re.sub(r"\}\r?\n \{", "}, {", text.strip()))
    except (ValueError, SyntaxError, TypeError, OverflowError, RecursionError, MemoryError):
        return None


def _refuse_keys(turn: dict[str, Any], number: int, keys: tuple[str, ...]) -> None:
    for key in keys:
        if turn.get(key):
            raise BadRowError(
                f"turn {number} has `{key}`, and only a turn's role and text can be sent and stored"
            )


def _turn(turn: Any, number: int, tidy: bool) -> Message:
    if not isinstance(turn, dict):
        raise BadRowError(f"turn {number} is not an object with a role and content")
    _refuse_keys(turn, number, _CALL_KEYS)
    if not tidy and turn.get("role") in _OPENAI_ROLES and isinstance(turn.get("content"), str):
        return {"role": turn["role"], "content": storable(turn["content"])}
    fields = {column_key(str(key)): value for key, value in turn.items() if value is not None}
    speaker = fields.get("role", fields.get("from"))
    if (role := ROLES.get(str(speaker).strip().casefold())) is None:
        raise BadRowError(
            f"the role of turn {number} is {speaker!r:.40}, not system, user or assistant"
        )
    content = fields.get("content", fields.get("value", fields.get("text")))
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in content]
        content = "\n".join(text_of(part, f"turn {number}") for part in parts)
    return {"role": role, "content": text_of(content, f"turn {number}")}
