"""Finds a prompt and a reply in messages, in text with a chat template's marks, or in tokens."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.rows import BadRowError
from rollmill.pipeline.models.chat_format import ChatFormat
from rollmill.pipeline.models.identity import resolve_model
from rollmill.pipeline.recipe.engine import EngineSettings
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

_PROBE = "PROBE"
_WORD = re.compile(r"\w{4,}")
_MIN_WORDS = 8
_MAX_WORDS = 200  # each is sought in the whole text


@dataclass(frozen=True)
class Exchange:
    prompt: list[Message] = field(default_factory=list)
    reply: str | None = None
    later: list[Message] = field(default_factory=list)
    """The turns after the reply."""


def last_exchange(turns: list[Message]) -> Exchange:
    """The reply is the assistant's last turn, and the prompt all that precedes it."""
    for index in range(len(turns) - 1, 0, -1):
        if turns[index]["role"] == "assistant":
            return Exchange(turns[:index], turns[index]["content"], turns[index + 1 :])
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


def parse_chat_text(text: str, *, is_prompt: bool = False) -> list[Message]:
    """Empty unless the text is in one of the common templates."""
    before, *pieces = _OPENING.split(text)
    if not pieces:
        return []
    system = _BEGINNING.sub("", before).strip()
    contents = map(_without_end_marks, pieces[1::2])
    turns = [_turn(role, content) for role, content in zip(pieces[::2], contents, strict=True)]
    has_replied = not is_prompt and any(turn["role"] == "assistant" for turn in turns[:-1])
    if turns[-1] == _turn("assistant", "") and has_replied:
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


class TokenDecoder:
    """Reads token ids as a conversation, with the tokenizer and template of their model."""

    def __init__(self, name: str) -> None:
        self.model = resolve_model(name, None)
        self.chat = ChatFormat(self.model, EngineSettings(model=name))
        self._has_agreed = False
        # What the template puts before, between and after the turns.
        first, to_assistant, to_user, _ = self._marks("user", "assistant", "user")
        self._openings = [first]
        self._role_after = {to_assistant: "assistant", to_user: "user"}
        try:
            first, after_system, _ = self._marks("system", "user")
        except (InputError, ValueError):  # the template refuses or drops a system prompt
            return
        self._openings.append(first)
        self._role_after.setdefault(after_system, "user")

    def check(self, tokens: list[int], reply: str | None, where: str) -> None:
        """A wrong model would give the rows a `tokenizer_hash` that the trainer believes."""
        fault = None
        if not self._text([highest := max(tokens)] * 2):
            fault = f"it has no token {highest}"
        elif not self._has_agreed and len(words := _WORD.findall(reply or "")) >= _MIN_WORDS:
            text, words = self._text(tokens), words[:: len(words) // _MAX_WORDS + 1]
            self._has_agreed = 2 * sum(word in text for word in words) >= len(words)
            fault = None if self._has_agreed else "they do not decode to the text of `messages`"
        if fault:
            raise InputError(
                f"{where}: the tokens are not those of {self.model.name}: {fault}. Give the model "
                "that sampled them, or no --model; `train --algo sft` or `dpo` takes any model."
            )

    def exchange(self, prompt: list[int], reply: list[int]) -> Exchange:
        text = self._text(prompt + reply)
        found = last_exchange(parse_chat_text(text) or self._own_turns(text))
        if found.reply is not None or not prompt:
            return found
        return Exchange([{"role": "user", "content": self._text(prompt)}], self.chat.text_of(reply))

    def _own_turns(self, text: str) -> list[Message]:
        marks = sorted(filter(str.strip, self._role_after), key=len, reverse=True)
        if not marks:
            return []
        head, *pieces = re.split(f"({'|'.join(map(re.escape, marks))})", text)
        if not pieces:
            return []
        head = min((head.removeprefix(opening) for opening in self._openings), key=len)
        roles = [self._role_after[mark] for mark in pieces[::2]]
        roles.insert(0, "system" if roles[0] == "user" else "user")
        contents = [head, *pieces[1::2]]
        before, end, after = contents[-1].rpartition(self._text([self.chat.end_of_turn]))
        if end and not after.strip():
            contents[-1] = before
        return [{"role": r, "content": c} for r, c in zip(roles, contents, strict=True)]

    def _marks(self, *roles: str) -> list[str]:
        probe = [{"role": role, "content": _PROBE} for role in roles]
        return self._text(self.chat.prompt(probe, "").token_ids).split(_PROBE)

    def _text(self, tokens: list[int]) -> str:
        """Of every token: `text_of` drops one stop token from the end."""
        return self.chat.text_of([*tokens, self.chat.end_of_turn])
