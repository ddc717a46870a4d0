"""Messages to token ids and back, the same for every engine and for the trainer. No torch."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.hashing import stable_hash
from rollmill.pipeline.models.identity import PinnedModel
from rollmill.pipeline.recipe.engine import EngineSettings
from rollmill.pipeline.text import storable
from rollmill.schemas.records import Message

_OPEN_THINK = re.compile(r"<think>\s*\Z", re.IGNORECASE)
_GREETING = [{"role": "user", "content": "Hello"}]


@dataclass(frozen=True)
class EncodedPrompt:
    token_ids: list[int]
    opening: str
    """The start of the reply that the prompt holds: a think tag of the template's, and prefill."""


class ChatFormat:
    def __init__(self, model: PinnedModel, settings: EngineSettings) -> None:
        from transformers import AutoTokenizer

        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(
                model.name, **model.loading_options
            )
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot load the tokenizer of {model.name}: {error}") from error
        self.own_template = settings.chat_template
        if settings.chat_template:
            self._tokenizer.chat_template = settings.chat_template
        if not self._tokenizer.chat_template:
            raise InputError(
                f"{model.name} has no chat template. Use an instruction-tuned model, or give a "
                "template in the recipe's chat_template."
            )
        self._kwargs = settings.chat_template_kwargs
        self._render(_GREETING)
        self.tokenizer_hash = stable_hash(self._tokenizer.get_vocab())[:16]
        self.vocabulary_size = len(self._tokenizer)
        self.template_hash = stable_hash(self._tokenizer.chat_template)[:16]
        self.end_of_turn = self._find_end_of_turn()
        self.stop_ids = frozenset({self.end_of_turn, *self._declared_stop_ids(model)})

    def prompt(self, messages: list[Message], prefill: str) -> EncodedPrompt:
        """The prefill is left open for the model to continue; it is never a closed turn."""
        text, opened = self._render_prompt(messages)
        opening = prefill if prefill.lower().startswith("<think>") else opened + prefill
        if opened.lower().startswith(prefill.lower()):
            opening = opened
        return EncodedPrompt(self._encode(text + opening), opening)

    def example(
        self, messages: list[Message], completion: str, prefill: str
    ) -> tuple[list[int], list[int]]:
        """Prompt and reply tokens, cut where sampling with this prefill would cut them."""
        text, opened = self._render_prompt(messages)
        opening = next(start for start in (prefill or opened, "") if completion.startswith(start))
        reply = self._encode(completion.removeprefix(opening))
        return self._encode(text + opening), [*reply, self.end_of_turn]

    def without_template(self, text: str) -> list[int]:
        """With the token that begins a text, if the model has one."""
        token_ids: list[int] = self._tokenizer.encode(text, verbose=False)
        return token_ids

    def text_of(self, token_ids: list[int]) -> str:
        """Only the stop token is left out, since some models' think tags are special tokens."""
        if token_ids and token_ids[-1] in self.stop_ids:
            token_ids = token_ids[:-1]
        return storable(self._tokenizer.decode(token_ids, clean_up_tokenization_spaces=False))

    def save_tokenizer(self, folder: Path) -> None:
        self._tokenizer.save_pretrained(folder)

    def _encode(self, text: str) -> list[int]:
        token_ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return token_ids

    def _render(self, messages: list[Message], *, open_reply: bool = True) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=open_reply, **self._kwargs
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(f"The chat template refused a prompt: {error}") from error
        return text

    def _render_prompt(self, messages: list[Message]) -> tuple[str, str]:
        """The rendered prompt, and apart from it any think tag that the template opens."""
        text = self._render(messages)
        opened = _OPEN_THINK.search(text)
        return (text[: opened.start()], opened[0]) if opened else (text, "")

    def _find_end_of_turn(self) -> int:
        """Some templates close a turn with another token than the tokenizer's end of text."""
        turn = self._render([*_GREETING, {"role": "assistant", "content": "END"}], open_reply=False)
        added = self._tokenizer.added_tokens_decoder
        closing = self._encode(turn.rpartition("END")[2])
        special = [token for token in closing if token in added and added[token].special]
        end: int | None = special[0] if special else self._tokenizer.eos_token_id
        if end is None:
            raise InputError("The tokenizer has no token that ends a reply.")
        return end

    def _declared_stop_ids(self, model: PinnedModel) -> list[int]:
        from transformers import GenerationConfig

        declared: Any = None
        with contextlib.suppress(OSError):  # the file is optional
            config = GenerationConfig.from_pretrained(
                model.name, revision=model.hub_revision or "main"
            )
            declared = config.eos_token_id
        listed = declared if isinstance(declared, list) else [declared]
        return [token for token in (*listed, self._tokenizer.eos_token_id) if token is not None]
