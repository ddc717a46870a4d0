"""Reads token ids as a conversation, with the tokenizer and template of their model."""

import re

from rollmill.pipeline.datasets.importer.conversations import Exchange, exchange_of, marked_turns
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.models.chat_format import ChatFormat
from rollmill.pipeline.models.identity import resolve_model
from rollmill.pipeline.recipe.engine import EngineSettings
from rollmill.schemas.records import Message

_PROBE = "PROBE"
_WORD = re.compile(r"\w{4,}")
_ENOUGH_WORDS = 8
_MOST_WORDS = 200  # each is sought in the whole text


class Decoder:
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
        elif not self._has_agreed and len(words := _WORD.findall(reply or "")) >= _ENOUGH_WORDS:
            text, words = self._text(tokens), words[:: len(words) // _MOST_WORDS + 1]
            self._has_agreed = 2 * sum(word in text for word in words) >= len(words)
            fault = None if self._has_agreed else "they do not decode to the text of `messages`"
        if fault:
            raise InputError(
                f"{where}: the tokens are not those of {self.model.name}: {fault}. Give the model "
                "that sampled them, or no --model; `train --algo sft` or `dpo` takes any model."
            )

    def exchange(self, prompt: list[int], reply: list[int]) -> Exchange:
        text = self._text(prompt + reply)
        found = exchange_of(marked_turns(text) or self._own_turns(text))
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
