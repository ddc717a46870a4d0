"""Reads a row's prompt, whether it is plain text or a conversation in one of the usual shapes."""

import ast
import json
import re
from typing import Any

from rollmill.pipeline import limits
from rollmill.pipeline.inputs.column_names import column_key
from rollmill.pipeline.inputs.rows import BadRowError, Row
from rollmill.pipeline.text import storable
from rollmill.schemas.records import Message

_TURN_COLUMNS = ("messages", "conversation", "conversations")
_TEXT_COLUMNS = ("prompt", "question", "instruction", "input", "query", "text")
_SYSTEM_COLUMNS = ("system", "system_prompt")
PROMPT_COLUMNS = (*_TURN_COLUMNS, *_TEXT_COLUMNS, *_SYSTEM_COLUMNS)

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "bard", "bing"), "assistant"),
}
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_ROLE_KEY = re.compile(r"""["'](role|from)["']\s*:""", re.IGNORECASE)


def read_conversation(row: Row) -> tuple[list[Message], str | None]:
    """The turns up to the user's last, and the assistant's answer to it if the row has one."""
    column = row.column(*_TURN_COLUMNS, *_TEXT_COLUMNS)
    if column is None:
        raise BadRowError("it has no prompt or conversation")
    turns = turns_in(row.fields[column])
    if turns is None:
        text = text_of(row.fields[column], column)
        if column_key(column) in _TURN_COLUMNS and text.startswith(("[", "{")):
            raise BadRowError(f"its {column} is not a readable list of turns")
        # In Alpaca's rows, `input` is what the instruction is about.
        if column_key(column) == "instruction" and (subject := row.get("input")) is not None:
            text += "\n\n" + text_of(subject, "input")
        turns = [{"role": "user", "content": text}]
    prompt, answer = cut_at_user(turns)
    if (system := row.get(*_SYSTEM_COLUMNS)) is not None and prompt[0]["role"] != "system":
        prompt.insert(0, {"role": "system", "content": text_of(system, "system prompt")})
    return prompt, answer


def cut_at_user(turns: list[Message]) -> tuple[list[Message], str | None]:
    asked = [n for n, turn in enumerate(turns, 1) if turn["role"] == "user" and turn["content"]]
    if not asked:
        raise BadRowError("its conversation has no user turn with any text")
    rest = turns[asked[-1] :]
    answer = rest[0]["content"] if rest and rest[0]["role"] == "assistant" else None
    return turns[: asked[-1]], answer or None


def turns_in(value: Any) -> list[Message] | None:
    """None if the value is no list of turns, nor one written out in a table's cell."""
    if isinstance(value, str) and _LIST_OF_OBJECTS.match(value) and _ROLE_KEY.search(value):
        value = _written_list(value)
        if limits.is_deeper(value, limits.ROW_NESTING):
            raise BadRowError(limits.row_too_deep("its conversation"))
    if not isinstance(value, list):
        return None
    if value and all(isinstance(turn, str) for turn in value):  # UltraChat: speakers alternate.
        value = [
            {"role": "assistant" if place % 2 else "user", "content": text}
            for place, text in enumerate(value)
        ]
    turns = [_turn(turn, number) for number, turn in enumerate(value, 1)]
    return [turn for turn in turns if turn["content"] or turn["role"] != "system"]


def text_of(value: Any, what: str) -> str:
    """Numbers count, since a workbook stores the answer 42 as one."""
    if not isinstance(value, str | int | float):
        raise BadRowError(f"its {what} is not text")
    return storable(str(value)).replace("\r\n", "\n").strip()


def _written_list(text: str) -> Any:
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


def _turn(turn: Any, number: int) -> Message:
    if not isinstance(turn, dict):
        raise BadRowError(f"turn {number} is not an object with a role and content")
    fields = {column_key(str(key)): value for key, value in turn.items() if value is not None}
    speaker = fields.get("role", fields.get("from"))
    if (role := _ROLES.get(str(speaker).strip().casefold())) is None:
        raise BadRowError(
            f"the role of turn {number} is {speaker!r:.40}, not system, user or assistant"
        )
    content = fields.get("content", fields.get("value", fields.get("text")))
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in content]
        content = "\n".join(text_of(part, f"turn {number}") for part in parts)
    return {"role": role, "content": text_of(content, f"turn {number}")}
