"""A tokenizer and its chat template: what they give for messages, and what probes show of them."""

import contextlib
import json
import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.models.identity import PinnedModel
from rollmill.pipeline.recipe.engine import EngineSettings
from rollmill.schemas.records import Message

OPEN_THINK = re.compile(r"<think>\s*\Z", re.IGNORECASE)
GREETING: list[Message] = [{"role": "user", "content": "Hello"}]
MARK = "EndOfReply"
MARKED_REPLY: Message = {"role": "assistant", "content": MARK}
_QUERY: Message = {"role": "user", "content": "Query"}


class ChatTemplate:
    def __init__(self, model: PinnedModel, settings: EngineSettings) -> None:
        from transformers import AutoTokenizer

        try:
            self.tokenizer: Any = AutoTokenizer.from_pretrained(model.name, **model.loading_options)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot load the tokenizer of {model.name}: {error}") from error
        if settings.chat_template:
            self.tokenizer.chat_template = settings.chat_template
        if not self.tokenizer.chat_template:
            raise InputError(
                f"{model.name} has no chat template. Use an instruction-tuned model, or give a "
                "template in the recipe's chat_template."
            )
        self._kwargs = settings.chat_template_kwargs
        self._added = self.tokenizer.added_tokens_decoder
        self.text(GREETING)
        self.end_of_turn = self._find_end_of_turn()
        declared = self._declared_stop_ids(model)
        self.stop_ids = frozenset({self.end_of_turn, *declared})
        # A base model may come with a template whose end of turn it has never learnt.
        is_learnt = self.end_of_turn in declared or not declared
        self.usual_stop = self.end_of_turn if is_learnt else declared[0]

    def encode(self, text: str) -> list[int]:
        token_ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return token_ids

    def encode_continued(self, text: str) -> list[int]:
        """Without the space that SentencePiece puts before a text."""
        newline, token_ids = self.encode("\n"), self.encode("\n" + text)
        is_apart = token_ids[: len(newline)] == newline
        return token_ids[len(newline) :] if is_apart else self.encode(text)

    def decode(self, token_ids: list[int], *, skip_special: bool = False) -> str:
        text: str = self.tokenizer.decode(
            token_ids, skip_special_tokens=skip_special, clean_up_tokenization_spaces=False
        )
        return text

    def text(self, messages: list[Message], *, open_reply: bool = True, **options: Any) -> str:
        text: str = self._apply(
            messages, tokenize=False, add_generation_prompt=open_reply, **options
        )
        return text

    def tokens(self, messages: list[Message], **options: Any) -> list[int]:
        """To the start of the next reply. Text that spells a control token stays text."""
        # Sanitising takes tens of milliseconds with thousands of added tokens, as Gemma has.
        given = json.dumps([messages, options.get("tools")], ensure_ascii=False)
        token_ids: list[int] = self._apply(
            messages,
            add_generation_prompt=True,
            sanitize_control_tokens=bool(self._added_in_json.search(given)),
            return_dict=False,
            tokenizer_kwargs={"verbose": False},
            **options,
        )
        return token_ids

    def tokens_after(self, earlier: list[Message], reply: Message, new: list[Message]) -> list[int]:
        """From the stop token of `reply`, whose text or last call ends with MARK, to the next."""
        has_calls = "tool_calls" in reply
        # A tokenizer may have a second template, for tools. Their schemas need not come again.
        template = self.tokenizer.get_chat_template(tools=[] if has_calls else None)
        token_ids = self.tokens([*earlier, reply, *new], chat_template=template)
        positions = range(len(token_ids) + 1)
        cut = bisect_left(positions, True, key=lambda n: MARK in self.decode(token_ids[:n]))
        stop = next((i for i in positions[cut:-1] if token_ids[i] in self.stop_ids), None)
        if cut == len(positions) or (has_calls and stop is None):
            raise InputError("The chat template does not show where a reply ends.")
        if stop is not None:
            # What closes a call, or a reply, is the model's to write. Other text is not.
            between = [token for token in token_ids[cut:stop] if token not in self._added]
            cut = stop if has_calls or not self.decode(between).strip() else cut
        return token_ids[cut:]

    def shows(self, render: Callable[[], list[int]], *texts: str) -> bool:
        """A template may refuse a role, or leave its message out without a word."""
        try:
            shown = self.decode(render())
        except InputError:
            return False
        return all(shown.count(text) == 1 for text in texts)

    @cached_property
    def has_system_role(self) -> bool:
        messages = [{"role": "system", "content": MARK}, *GREETING]
        return self.shows(partial(self.tokens, messages), MARK)

    @cached_property
    def has_later_system_role(self) -> bool:
        new = [{"role": "system", "content": "Rule"}, _QUERY]
        return self.shows(partial(self.tokens_after, GREETING, MARKED_REPLY, new), "Rule", "Query")

    @cached_property
    def numbers_turns(self) -> bool:
        second = partial(self.tokens_after, GREETING, MARKED_REPLY, [_QUERY])
        if not self.shows(second, "Query"):
            raise RollmillError(
                "The chat template does not render a conversation of several turns. Give one "
                "that does in the recipe's chat_template."
            )
        earlier = [*GREETING, {"role": "assistant", "content": "Hi"}, *GREETING]
        return second() != self.tokens_after(earlier, MARKED_REPLY, [_QUERY])

    @cached_property
    def _added_in_json(self) -> re.Pattern[str]:
        texts = (own.content for own in self._added.values() if own.special or own.content.strip())
        escaped = (json.dumps(text, ensure_ascii=False)[1:-1] for text in texts)
        return re.compile("|".join(map(re.escape, escaped)))

    def _apply(self, messages: list[Message], **options: Any) -> Any:
        try:
            return self.tokenizer.apply_chat_template(messages, **(self._kwargs | options))
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(f"The chat template refused a prompt: {error}") from error

    def _find_end_of_turn(self) -> int:
        """Some templates close a turn with another token than the tokenizer's end of text."""
        reply = "Good morning"  # with a space, so that it is part of no token's name
        turn = self.text([*GREETING, {"role": "assistant", "content": reply}], open_reply=False)
        closing = self.encode(turn.rpartition(reply)[2])
        special = [t for t in closing if t in self._added and self._added[t].special]
        end: int | None = special[0] if special else self.tokenizer.eos_token_id
        if end is None:
            raise InputError("The tokenizer has no token that ends a reply.")
        return end

    def _declared_stop_ids(self, model: PinnedModel) -> Sequence[int]:
        from transformers import GenerationConfig

        declared: Any = None
        with contextlib.suppress(OSError):  # the file is optional
            config = GenerationConfig.from_pretrained(
                model.name, revision=model.hub_revision or "main"
            )
            declared = config.eos_token_id
        listed = declared if isinstance(declared, list) else [declared]
        return [token for token in (*listed, self.tokenizer.eos_token_id) if token is not None]
