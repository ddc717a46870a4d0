"""Finds a prompt and a reply in a list of messages, or in text with a chat template's marks."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from rollmill.pipeline.inputs.rows import BadRowError
from rollmill.schemas.records import Message

_ROLES = {"agent": "assistant", "model": "assistant", "environment": "user"}
# Llama 3, ChatML (Qwen, SmolLM), Gemma and DeepSeek.
_OPENING = re.compile(
    r"(?:<\|start_header_id\|>|<\|im_start\|>|<start_of_turn>|<｜(?=User｜|Assistant｜))(\w+)"
    r"(?:<\|end_header_id\|>\n{0,2}|｜>|\n)"
)
_ENDS = r"<\|(?:eot_id|eom_id|end_of_text|im_end|endoftext)\|>|<end_of_turn>|<｜end▁of▁sentence｜>"
_END_MARKS = re.compile(rf"(?:(?:{_ENDS})\s*+)++")
_BEGINNING = re.compile(r"<\|begin_of_text\|>|<bos>|<｜begin▁of▁sentence｜>")


@dataclass(frozen=True)
class Exchange:
    prompt: list[Message] = field(default_factory=list)
    reply: str | None = None
    later: list[Message] = field(default_factory=list)
    """The turns after the reply."""


def exchange_of(turns: list[Message]) -> Exchange:
    """The reply is the assistant's last turn, and the prompt all that precedes it."""
    for place in range(len(turns) - 1, 0, -1):
        if turns[place]["role"] == "assistant":
            return Exchange(turns[:place], turns[place]["content"], turns[place + 1 :])
    if turns and turns[0]["role"] == "assistant":
        return Exchange(later=turns)
    return Exchange(turns)


def read_turns(value: Any, name: str, also_kept: Collection[str] = ()) -> list[Message]:
    """A run stores a message's role and text, so one that has more is refused."""
    if not isinstance(value, list):
        raise BadRowError(f"{name} is not a list of messages")
    turns = []
    for turn in value:
        if not (isinstance(turn, dict) and isinstance(turn.get("role"), str)):
            raise BadRowError(f"{name} has a message without a `role`")
        if extra := _extra_key(turn, ("role", "content", *also_kept)):
            raise BadRowError(
                f"{name} has a message with `{extra:.40}`, and only a message's `role` and text "
                "`content` can be stored"
            )
        turns.append(_turn(turn["role"], _text(turn.get("content"), name)))
    return turns


def marked_turns(text: str) -> list[Message]:
    """Empty unless the text is in one of the common templates."""
    before, *pieces = _OPENING.split(text)
    if not pieces:
        return []
    system = _BEGINNING.sub("", before).strip()
    contents = map(_without_end_marks, pieces[1::2])
    turns = [_turn(role, content) for role, content in zip(pieces[::2], contents, strict=True)]
    if turns[-1] == _turn("assistant", "") and any(t["role"] == "assistant" for t in turns[:-1]):
        turns.pop()  # the opening of a reply that never came
    return [_turn("system", system), *turns] if system else turns


def _without_end_marks(content: str) -> str:
    """A pattern that is tied to the end would be tried again from each mark of a long run."""
    for run in _END_MARKS.finditer(content):
        if run.end() == len(content):
            return content[: run.start()]
    return content


def _turn(role: str, content: str) -> Message:
    name = role.strip().lower()
    return {"role": _ROLES.get(name, name), "content": content}


def _extra_key(fields: dict[str, Any], kept: Collection[str]) -> str | None:
    """Clients write every key of their schema, so an empty one does not count."""
    filled = (key for key, value in fields.items() if value not in (None, "", [], {}))
    return next((key for key in filled if key not in kept), None)


def _text(content: Any, name: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        return "".join(part["text"] for part in content)
    if isinstance(content, list) and any(map(_is_part, content)):
        raise BadRowError(
            f"{name} has a message with a part that is not plain text, such as a tool call or an "
            "image, which cannot be stored"
        )
    return json.dumps(content, ensure_ascii=False)


def _is_part(part: Any) -> bool:
    return isinstance(part, dict) and ("type" in part or "text" in part)


def _is_text_part(part: Any) -> bool:
    is_text = isinstance(part, dict) and isinstance(part.get("text"), str)
    return is_text and not _extra_key(part, ("type", "text"))
