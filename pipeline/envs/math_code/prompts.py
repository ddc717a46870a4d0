"""Reads a row's prompt as messages."""

import re

from rollmill.pipeline.envs.math_code.cells import as_text, nested
from rollmill.pipeline.inputs.rows import BadRowError, Row
from rollmill.pipeline.text import storable
from rollmill.schemas.records import Message

PROMPT_COLUMNS = ("prompt", "question", "problem", "text", "messages")

# AReaL's published prompts are already in DeepSeek's or Qwen's chat template.
_TURN = re.compile(r"<｜(User|Assistant)｜>|<\|im_start\|>(system|user|assistant)\n")
_OTHER_MARK = re.compile(r"<｜(?:begin|end)▁of▁sentence｜>|<\|im_end\|>")


def read_prompt(row: Row) -> list[Message]:
    """It ends with a user's turn."""
    if (value := row.get(*PROMPT_COLUMNS)) is None:
        raise BadRowError("it has no `prompt`, `question`, `problem` or `text`")
    turns = nested(value)
    if isinstance(turns, list) and turns and all(isinstance(turn, dict) for turn in turns):
        if not all(isinstance(turn.get(key), str) for turn in turns for key in ("role", "content")):
            raise BadRowError("each message of the prompt needs a `role` and a text `content`")
        messages: list[Message] = [
            {"role": storable(t["role"]), "content": storable(t["content"])} for t in turns
        ]
    elif isinstance(value, list | dict):
        raise BadRowError("the prompt is neither text nor a list of messages")
    else:
        messages = _without_template(as_text(value))
    while messages and messages[-1]["role"] != "user":
        messages.pop()
    if not messages or not messages[-1]["content"].strip():
        raise BadRowError("the prompt has no message from the user")
    return messages


def mentions(prompt: list[Message], *phrases: str) -> bool:
    return any(phrase in message["content"] for message in prompt for phrase in phrases)


def followed_by(prompt: list[Message], *paragraphs: str) -> list[Message]:
    content = "\n\n".join(filter(None, (prompt[-1]["content"], *paragraphs)))
    return [*prompt[:-1], {"role": "user", "content": content}]


def _without_template(text: str) -> list[Message]:
    opening, *parts = _TURN.split(text)
    if not parts or not (text.startswith("<") and "assistant" in (parts[-3] or parts[-2]).lower()):
        return [{"role": "user", "content": text.replace("\r\n", "\n").strip()}]
    roles = [(one or other).lower() for one, other in zip(parts[::3], parts[1::3], strict=True)]
    turns = zip(["system", *roles], [opening, *parts[2::3]], strict=True)
    cleaned = ((role, _OTHER_MARK.sub("", content).strip()) for role, content in turns)
    return [{"role": role, "content": content} for role, content in cleaned if content]
