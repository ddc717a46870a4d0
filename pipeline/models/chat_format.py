"""Messages to token ids and back, the same for every engine and for the trainer. No torch."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.hashing import stable_hash
from rollmill.pipeline.models.chat_template import GREETING, MARKED_REPLY, OPEN_THINK, ChatTemplate
from rollmill.pipeline.models.identity import PinnedModel
from rollmill.pipeline.models.tool_use import ToolUse, as_text, find_tool_use, outline
from rollmill.pipeline.recipe.engine import EngineSettings
from rollmill.pipeline.text import storable
from rollmill.schemas.records import Message, ToolSchema

_THINK_TAG_TOKENS = 16
_EMPTY_THINKING = "<think>\n\n</think>\n\n"


@dataclass(frozen=True)
class EncodedPrompt:
    token_ids: list[int]
    opening: str
    """The start of the reply that the prompt holds: a think tag of the template's, and prefill."""


@dataclass(frozen=True)
class _TurnStart:
    """What comes before a reply: the prompt, or all since the last reply."""

    opened: str
    """Any think tag that the template opens."""
    encode: Callable[[str], list[int]]
    """Its tokens, with this opening in place of that tag."""


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Of the start that the two have in common."""
    differing = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


class ChatFormat:
    def __init__(self, model: PinnedModel, settings: EngineSettings) -> None:
        self._template = ChatTemplate(model, settings)
        self._tokenizer = self._template.tokenizer
        self.own_template = settings.chat_template
        self.tokenizer_hash = stable_hash(self._tokenizer.get_vocab())[:16]
        self.vocabulary_size = len(self._tokenizer)
        self.template_hash = stable_hash(self._tokenizer.chat_template)[:16]
        self.end_of_turn = self._template.end_of_turn
        self.stop_ids = self._template.stop_ids
        self.decode = self._template.decode

    @cached_property
    def tool_use(self) -> ToolUse:
        return find_tool_use(self._template)

    @cached_property
    def empty_thinking(self) -> str:
        """The prefill after which a model that would think first gives its answer at once."""
        prompt = self._template.text(GREETING).rstrip()
        thinks = "think>" in str(self._tokenizer.chat_template) and not prompt.endswith("</think>")
        return _EMPTY_THINKING if thinks else ""

    def prompt(
        self,
        messages: list[Message],
        prefill: str,
        tools: Sequence[ToolSchema] = (),
        history: Sequence[int] = (),
    ) -> EncodedPrompt:
        """The prefill is left open for the model to continue; it is never a closed turn.

        `history` is the tokens to the end of the last reply. Only later messages are added to it.
        """
        if not history and any(message.get("tool_calls") for message in messages):
            first = next(i for i, message in enumerate(messages) if message.get("tool_calls"))
            before, rest, _ = self.conversation(messages[:first], messages[first:], tools)
            history = before + rest
        start = self._later_turn(messages) if history else self._first_turn(messages, tools)
        opening = prefill if prefill.lower().startswith("<think>") else start.opened + prefill
        if start.opened.lower().startswith(prefill.lower()):
            opening = start.opened
        token_ids = start.encode(opening)
        if history:
            token_ids = [*history, *self._without_second_stop(history[-1], token_ids)]
        return EncodedPrompt(token_ids, opening)

    def conversation(
        self,
        prompt: list[Message],
        later: Sequence[Message],
        tools: Sequence[ToolSchema] = (),
        prefill: str = "",
    ) -> tuple[list[int], list[int], list[bool]]:
        """The prompt's tokens, those after it to the end of the last reply, and their loss mask.

        They are cut where sampling with this prefill would cut them, and the mask is true on what
        it would sample.
        """
        messages = [*prompt, *later]
        token_ids: list[int] = []
        mask: list[bool] = []
        for index, reply in enumerate(later, len(prompt)):
            if reply["role"] != "assistant":
                continue
            seen = messages[:index]
            start = self._later_turn(seen) if mask else self._first_turn(seen, tools)
            text, stop = reply["content"] or "", self.end_of_turn
            if reply.get("tool_calls"):
                text, stop = self.tool_use.reply_text(reply), self.tool_use.stop
            opening = next(part for part in (prefill or start.opened, "") if text.startswith(part))
            given = start.encode(opening)
            if mask:
                # Some models end a reply with the token that starts the next message.
                if given and given[0] in self.stop_ids:
                    token_ids[-1] = given[0]
                given = self._without_second_stop(token_ids[-1], given)
            sampled = [*self._template.encode(text.removeprefix(opening)), stop]
            token_ids += given + sampled
            mask += [False] * len(given) + [True] * len(sampled)
        cut = mask.index(True) if mask else 0
        return token_ids[:cut], token_ids[cut:], mask[cut:]

    def plain_text(self, prompt: str, text: str) -> tuple[list[int], list[int]]:
        """The tokens of a text that begins with `prompt`, cut after it, with an end of text."""
        token_ids, end = self.without_template(text), self._tokenizer.eos_token_id
        if token_ids[-1:] != [end]:
            token_ids.append(self.end_of_turn if end is None else end)
        cut = max(1, shared_length(self.without_template(prompt), token_ids[:-1]))
        return token_ids[:cut], token_ids[cut:]

    def without_template(self, text: str) -> list[int]:
        """With the token that begins a text, if the model has one."""
        token_ids: list[int] = self._tokenizer.encode(text, verbose=False)
        return token_ids

    def text_of(self, token_ids: list[int]) -> str:
        """Only the stop token is left out, since some models' think tags are special tokens."""
        if token_ids and token_ids[-1] in self.stop_ids:
            token_ids = token_ids[:-1]
        return storable(self._template.decode(token_ids))

    def token_text(self, token_id: int) -> str:
        return storable(self._template.decode([token_id]))

    def usual_stop(self, named: str | None = None) -> int:
        """The token that the model ends its turns with, unless the user names one."""
        if named is None:
            return self._template.usual_stop
        if len(token_ids := self._template.encode(named)) != 1:
            raise InputError(f"end_of_turn must be one token, and {named!r:.60} is not.")
        return token_ids[0]

    def save_tokenizer(self, folder: Path) -> None:
        self._tokenizer.save_pretrained(folder)

    def _first_turn(self, messages: list[Message], tools: Sequence[ToolSchema]) -> _TurnStart:
        roles = [message["role"] for message in messages[:2]]
        if roles == ["system", "user"] and not self._template.has_system_role:
            both = "\n\n".join(filter(None, (own["content"] for own in messages[:2])))
            messages = [{"role": "user", "content": both}, *messages[2:]]
        if tools:
            return self._turn_start(self.tool_use.first_prompt(messages, tools))
        text = self._template.text(messages)
        opened = found[0] if (found := OPEN_THINK.search(text)) else ""
        before = text.removesuffix(opened)
        return _TurnStart(opened, lambda opening: self._template.encode(before + opening))

    def _later_turn(self, messages: list[Message]) -> _TurnStart:
        """From the last reply's stop token on.

        A template renders a message by its neighbours, so the new ones follow a short stand-in
        for the conversation. Only a template that numbers them is shown every turn, without text.
        """
        template = self._template
        last = next(i for i in reversed(range(len(messages))) if messages[i]["role"] == "assistant")
        new = messages[last + 1 :]
        if not template.has_later_system_role:
            new = [m | {"role": "user"} if m["role"] == "system" else m for m in new]
        has_results = any(message["role"] == "tool" for message in new)
        if has_results and (use := self.tool_use).is_native:
            earlier = outline(messages[:last], use) if use.numbers_results else GREETING
            with contextlib.suppress(InputError):
                return self._turn_start(use.tokens_after(earlier, messages[last], new))
        earlier = outline(messages[:last], None) if template.numbers_turns else GREETING
        if not has_results:
            with contextlib.suppress(InputError):
                return self._turn_start(template.tokens_after(earlier, MARKED_REPLY, new))
        # The template has no role for results, or wants the roles to alternate.
        as_one = {"role": "user", "content": "\n\n".join(map(as_text, new))}
        return self._turn_start(template.tokens_after(earlier, MARKED_REPLY, [as_one]))

    def _turn_start(self, token_ids: list[int]) -> _TurnStart:
        template = self._template
        cut, before, opened = len(token_ids), "", ""
        if OPEN_THINK.search(template.decode(token_ids[-_THINK_TAG_TOKENS:])):
            while not (found := OPEN_THINK.search(template.decode(token_ids[cut:]))):
                cut -= 1
            before, opened = found.string[: found.start()], found[0]

        def encode(opening: str) -> list[int]:
            if opening == opened:
                return token_ids
            return token_ids[:cut] + template.encode_continued(before + opening)

        return _TurnStart(opened, encode)

    def _without_second_stop(self, last: int, token_ids: list[int]) -> list[int]:
        """A reply that ended with another stop token than the template's is not closed again."""
        is_closed = last in self.stop_ids and token_ids[:1] in ([last], [self.end_of_turn])
        return token_ids[1:] if is_closed else token_ids
