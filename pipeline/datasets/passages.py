"""A conversation as people read it: one passage for each thought, text, tool call and result."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from rollmill.pipeline.scoring.verdict import after_thinking
from rollmill.pipeline.text import shortened, storable
from rollmill.schemas.records import Message, ToolCall

_THINK_TAG = re.compile("</?think>", re.IGNORECASE)
_NAME_CHARS = 64


@dataclass(frozen=True)
class Passage:
    kind: Literal["message", "thinking", "reply", "call", "result", "error"]
    turn: int
    """The model's turns so far, with the one that this is part of."""
    label: str
    text: str


def passages(messages: Sequence[Message]) -> Iterator[Passage]:
    """Of the messages after a prompt."""
    turn, names = 0, dict[str | None, str]()
    for message in messages:
        role, content = message["role"], message["content"] or ""
        if role == "assistant":
            turn += 1
            calls = message.get("tool_calls") or ()
            names = {call["id"]: _name(call) for call in calls}
            thinking, reply = split_thinking(content)
            if thinking:
                yield Passage("thinking", turn, "thinking", thinking)
            if reply or not (thinking or calls):
                yield Passage("reply", turn, role, reply)
            for call in calls:
                label = f"call of {name}" if (name := _name(call)) else "malformed call"
                yield Passage("call", turn, label, _arguments(call))
        elif role == "tool":
            kind: Literal["error", "result"] = "error" if content.startswith("Error:") else "result"
            name = names.get(message.get("tool_call_id"), "")
            yield Passage(kind, turn, f"{kind} of {name}" if name else kind, content)
        else:
            yield Passage("message", turn, role, content)


def split_thinking(reply: str) -> tuple[str, str]:
    """The reasoning without its tags, and what follows it."""
    visible = after_thinking(reply) or ""
    return _THINK_TAG.sub("", reply[: len(reply) - len(visible)]).strip(), visible.strip()


def tool_lines(tools: str | None) -> list[str]:
    """Each tool of the column `tools`, as `name(parameter: type): description`."""
    lines = []
    for schema in json.loads(tools or "[]"):
        function = schema.get("function", schema)
        parameters = ", ".join(
            f"{name}: {about['type']}" if isinstance(about, dict) and "type" in about else name
            for name, about in ((function.get("parameters") or {}).get("properties") or {}).items()
        )
        description = " ".join(str(function.get("description") or "").split())
        line = f"{function.get('name')}({parameters}): {description}"
        lines.append(storable(line.removesuffix(": ")))
    return lines


def _name(call: ToolCall) -> str:
    """The model chose it, so it may be anything."""
    return shortened(" ".join((call["function"]["name"] or "").split()), _NAME_CHARS)


def _arguments(call: ToolCall) -> str:
    """One a line, and a text of several lines, such as a program, as those lines."""
    text: str = call["function"]["arguments"] or ""
    try:
        arguments = json.loads(text)
    except (ValueError, RecursionError):
        return text
    if not (call["function"]["name"] and isinstance(arguments, dict)):
        return text
    lines = [
        f"{name}:\n  " + value.replace("\n", "\n  ")
        if isinstance(value, str) and "\n" in value
        else f"{name}: {json.dumps(value, ensure_ascii=False)}"
        for name, value in arguments.items()
    ]
    return storable("\n".join(lines))
