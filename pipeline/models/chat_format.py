"""Messages to token ids and back, the same for every engine and for the trainer. No torch."""

import contextlib
import logging
import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import takewhile
from os.path import commonprefix
from pathlib import Path
from typing import Any

from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.hashing import stable_hash
from rollmill.pipeline.models.identity import PinnedModel
from rollmill.pipeline.models.tool_formats import (
    TOOL_CALL_FIELDS,
    ToolParser,
    arguments_of,
    plain_call,
    plain_instructions,
    plain_result,
)
from rollmill.pipeline.recipe.engine import EngineSettings
from rollmill.pipeline.text import storable
from rollmill.schemas.records import Message, ToolCall, ToolSchema

log = logging.getLogger(__name__)

_OPEN_THINK = re.compile(r"<think>\s*\Z", re.IGNORECASE)
_THINK_TAG_TOKENS = 16
_GREETING: list[Message] = [{"role": "user", "content": "Hello"}]
_MARK = "EndOfReply"
_MARKED_REPLY: Message = {"role": "assistant", "content": _MARK}
_OWN_FORMAT, _PLAIN = "response_template", "plain"
_PROBE_TOOL: ToolSchema = {
    "type": "function",
    "function": {
        "name": "look_up",
        "description": "Finds a passage.",
        "parameters": {
            "type": "object",
            "properties": {
                "text": {"type": "string", "description": "Its words."},
                "year": {"type": "string", "description": "Its year."},
                "most": {"type": "integer", "description": "How many."},
                "tags": {"type": "array", "items": {"type": "string"}, "description": "Its tags."},
            },
            "required": ["text"],
        },
    },
}
_PROBE_CALL: ToolCall = {
    "id": "probe0001",
    "type": "function",
    "function": {
        "name": "look_up",
        "arguments": {"text": 'a "b"\n  c', "year": "1999", "most": 2, "tags": ["x", "y"]},
    },
}


@dataclass(frozen=True)
class EncodedPrompt:
    token_ids: list[int]
    opening: str
    """The start of the reply that the prompt holds: a think tag of the template's, and prefill."""


@dataclass(frozen=True)
class _TurnStart:
    """What comes before a reply."""

    opened: str
    """Any think tag that the template opens."""
    encode: Callable[[str], list[int]]
    """Its tokens, with this opening in place of that tag."""


@dataclass(frozen=True)
class _ToolUse:
    """How a model calls tools, as far as its template shows."""

    name: str
    parser: ToolParser
    stop: int
    """The token that ends a reply with calls."""
    after_reasoning: str = "\n"
    after_content: str = "\n"
    between_calls: str = "\n"
    one_call_a_reply: bool = False
    numbers_results: bool = False

    @property
    def is_native(self) -> bool:
        return self.name != _PLAIN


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
            start, rest, _ = self.conversation(messages[:first], messages[first:], tools)
            history = start + rest
        if history:
            start = self._turn_start(self._after_reply(messages, self._tool_use_in(messages)))
        else:
            start = self._first_turn_start(messages, tools)
        opened = start.opened
        opening = prefill if prefill.lower().startswith("<think>") else opened + prefill
        if opened.lower().startswith(prefill.lower()):
            opening = opened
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

        They are what sampling these replies would give, and the mask is true on what is sampled.
        """
        messages = [*prompt, *later]
        token_ids: list[int] = []
        mask: list[bool] = []
        prompt_length = 0
        stop = None
        for index, message in enumerate(later, len(prompt)):
            if message["role"] != "assistant":
                continue
            seen = messages[:index]
            if stop is None:
                start = self._first_turn_start(seen, tools)
            else:
                start = self._turn_start(self._after_reply(seen, self._tool_use_in(seen)))
            reply = self._reply_text(message, tools)
            opening = next(text for text in (prefill or start.opened, "") if reply.startswith(text))
            given = start.encode(opening)
            if stop is None:
                prompt_length = len(given)
            else:
                # Some models end a reply with the token that starts the next message.
                token_ids[-1] = given[0] if given and given[0] in self.stop_ids else stop
                given = self._without_second_stop(token_ids[-1], given)
            stop = self._tool_use.stop if message.get("tool_calls") else self.end_of_turn
            sampled = [*self._encode(reply.removeprefix(opening)), stop]
            token_ids += given + sampled
            mask += [False] * len(given) + [True] * len(sampled)
        return token_ids[:prompt_length], token_ids[prompt_length:], mask[prompt_length:]

    def tool_calls(self, reply: str, tools: Sequence[ToolSchema]) -> tuple[str, list[ToolCall]]:
        """The reply without its calls, and those."""
        return self._tool_use.parser.parse(reply, tools)

    @property
    def tool_format(self) -> str:
        return self._tool_use.name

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
        return storable(self._decode(token_ids))

    def save_tokenizer(self, folder: Path) -> None:
        self._tokenizer.save_pretrained(folder)

    def _encode(self, text: str) -> list[int]:
        token_ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return token_ids

    def _encode_continued(self, text: str) -> list[int]:
        """Without the space that SentencePiece puts before a text."""
        newline, token_ids = self._encode("\n"), self._encode("\n" + text)
        is_apart = token_ids[: len(newline)] == newline
        return token_ids[len(newline) :] if is_apart else self._encode(text)

    def _decode(self, token_ids: list[int]) -> str:
        text: str = self._tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)
        return text

    def _apply_template(self, messages: list[Message], **options: Any) -> Any:
        try:
            return self._tokenizer.apply_chat_template(messages, **(self._kwargs | options))
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(f"The chat template refused a prompt: {error}") from error

    def _render(self, messages: list[Message], *, open_reply: bool = True, **options: Any) -> str:
        text: str = self._apply_template(
            messages, tokenize=False, add_generation_prompt=open_reply, **options
        )
        return text

    def _render_tokens(self, messages: list[Message], **options: Any) -> list[int]:
        """Text that spells a control token stays text."""
        token_ids: list[int] = self._apply_template(
            messages,
            add_generation_prompt=True,
            sanitize_control_tokens=True,
            return_dict=False,
            tokenizer_kwargs={"verbose": False},
            **options,
        )
        return token_ids

    def _first_turn_start(self, messages: list[Message], tools: Sequence[ToolSchema]) -> _TurnStart:
        if not tools:
            text, opened = self._render_prompt(messages)
            return _TurnStart(opened, lambda opening: self._encode(text + opening))
        if self._tool_use.is_native:
            return self._turn_start(self._render_tokens(messages, tools=list(tools)))
        first, *rest = messages
        instructions = plain_instructions(tools)
        if first["role"] == "system":
            messages = [first | {"content": f"{first['content']}\n\n{instructions}"}, *rest]
        elif self._has_system_role:
            messages = [{"role": "system", "content": instructions}, *messages]
        else:
            messages = [first | {"content": f"{instructions}\n\n{first['content']}"}, *rest]
        return self._turn_start(self._render_tokens(messages))

    def _turn_start(self, token_ids: list[int]) -> _TurnStart:
        cut, text, opened = len(token_ids), "", ""
        if _OPEN_THINK.search(self._decode(token_ids[-_THINK_TAG_TOKENS:])):
            while not (found := _OPEN_THINK.search(self._decode(token_ids[cut:]))):
                cut -= 1
            text, opened = found.string[: found.start()], found[0]

        def encode(opening: str) -> list[int]:
            if opening == opened:
                return token_ids
            return token_ids[:cut] + self._encode_continued(text + opening)

        return _TurnStart(opened, encode)

    def _without_second_stop(self, last: int, token_ids: list[int]) -> list[int]:
        """A reply that ended with another stop token than the template's is not closed again."""
        is_closed = last in self.stop_ids and token_ids[:1] in ([last], [self.end_of_turn])
        return token_ids[1:] if is_closed else token_ids

    def _tool_use_in(self, messages: list[Message]) -> _ToolUse | None:
        """The model's own way to use tools, if the last reply was answered by any."""
        new = takewhile(lambda message: message["role"] != "assistant", reversed(messages))
        has_results = any(message["role"] == "tool" for message in new)
        return self._tool_use if has_results and self._tool_use.is_native else None

    def _after_reply(self, messages: list[Message], use: _ToolUse | None) -> list[int]:
        """The tokens from the last reply's stop token to the start of the next reply.

        A template renders a message by its neighbours, so the new ones follow a short stand-in.
        """
        last = next(i for i in reversed(range(len(messages))) if messages[i]["role"] == "assistant")
        reply, new = messages[last], messages[last + 1 :]
        earlier = _GREETING
        if use.numbers_results if use else self._numbers_turns:
            earlier = _outline(messages[:last], use)
        if not self._has_later_system_role:
            new = [m | {"role": "user"} if m["role"] == "system" else m for m in new]
        # Many templates want the roles to alternate.
        as_one = [{"role": "user", "content": "\n\n".join(map(_as_text, new))}]
        if use:
            with contextlib.suppress(InputError):
                return self._after_stand_in(earlier, _stand_in(reply, use), _named(new, reply))
            earlier = _GREETING
        if all(message["role"] != "tool" for message in new):
            with contextlib.suppress(InputError):
                return self._after_stand_in(earlier, _MARKED_REPLY, new)
        return self._after_stand_in(earlier, _MARKED_REPLY, as_one)

    def _after_stand_in(
        self, earlier: list[Message], reply: Message, new: list[Message]
    ) -> list[int]:
        # A tokenizer may have a template of its own for tools. The schemas are in the history.
        tools = [_PROBE_TOOL] if "tool_calls" in reply else None
        template = self._tokenizer.get_chat_template(tools=tools)
        token_ids = self._render_tokens([*earlier, reply, *new], chat_template=template)
        positions = range(len(token_ids) + 1)
        cut = bisect_left(positions, True, key=lambda n: _MARK in self._decode(token_ids[:n]))
        stop = next((i for i in positions[cut:-1] if token_ids[i] in self.stop_ids), None)
        if cut == len(positions) or (tools and stop is None):
            raise InputError("The chat template does not show where a reply ends.")
        if stop is not None and (tools or not self._decode(token_ids[cut:stop]).strip()):
            cut = stop
        return token_ids[cut:]

    def _reply_text(self, message: Message, tools: Sequence[ToolSchema]) -> str:
        """As the model would write it. A template would drop or rewrite its reasoning."""
        content: str = message["content"] or ""
        if not (calls := message.get("tool_calls")):
            return content
        use = self._tool_use
        written = []
        for call in calls:
            name, arguments = call["function"]["name"], arguments_of(call)
            if arguments is None:
                written.append(call["function"]["arguments"])
            elif use.is_native:
                text = self._rendered_calls([_for_template(call, arguments)], tools)
                spans = list(use.parser.spans(text)) or [(0, len(text))]
                written.append(text[spans[0][0] : spans[-1][1]])
            else:
                written.append(plain_call(name, arguments))
        gap = use.after_content if content and not content[-1].isspace() else ""
        if content.endswith("</think>"):
            gap = use.after_reasoning
        return content + gap + use.between_calls.join(written)

    def _rendered_calls(
        self, calls: list[ToolCall], tools: Sequence[ToolSchema], content: str = ""
    ) -> str:
        """The template's text for a reply, without its stop token."""
        options = {"tools": list(tools) or [_PROBE_TOOL]}
        reply = {"role": "assistant", "content": content, "tool_calls": calls}
        asked = self._render(_GREETING, **options).rpartition(_GREETING[0]["content"])[2]
        whole = self._render([*_GREETING, reply], open_reply=False, **options)
        turn = whole[len(self._render(_GREETING, **options)) - len(asked) :]
        text = turn[len(commonprefix([_OPEN_THINK.sub("", asked), turn])) :]  # noqa: RUF071
        stops = [text.rfind(self._decode([token])) for token in self.stop_ids]
        return text[: min((at for at in stops if at >= 0), default=len(text))]

    def _shows(self, render: Callable[[], list[int]], *texts: str) -> bool:
        try:
            shown = self._decode(render())
        except InputError:
            return False
        return all(shown.count(text) == 1 for text in texts)

    @cached_property
    def _has_system_role(self) -> bool:
        messages = [{"role": "system", "content": _MARK}, *_GREETING]
        return self._shows(lambda: self._render_tokens(messages), _MARK)

    @cached_property
    def _has_later_system_role(self) -> bool:
        new = [{"role": "system", "content": "Rule"}, {"role": "user", "content": "Query"}]
        return self._shows(
            lambda: self._after_stand_in(_GREETING, _MARKED_REPLY, new), "Rule", "Query"
        )

    @cached_property
    def _numbers_turns(self) -> bool:
        new = [{"role": "user", "content": "Query"}]
        second = partial(self._after_stand_in, _GREETING, _MARKED_REPLY, new)
        if not self._shows(second, "Query"):
            raise RollmillError(
                "The chat template does not render a conversation of several turns. Give one "
                "that does in the recipe's chat_template."
            )
        earlier = [*_GREETING, {"role": "assistant", "content": "Hi"}, *_GREETING]
        return second() != self._after_stand_in(earlier, _MARKED_REPLY, new)

    @cached_property
    def _tool_use(self) -> _ToolUse:
        """The first format that reads back what the template writes, or else the plain one."""
        formats = {name: {"tool_calls": field} for name, field in TOOL_CALL_FIELDS.items()}
        own = (self._tokenizer.response_template or {}).get("fields", {})
        if "tool_calls" in own:
            formats = {_OWN_FORMAT: own} | formats
        about = _PROBE_TOOL["function"]["description"]
        if self._shows(lambda: self._render_tokens(_GREETING, tools=[_PROBE_TOOL]), about):
            for name, fields in formats.items():
                with contextlib.suppress(InputError):
                    if use := self._try_format(name, ToolParser(self._tokenizer, fields)):
                        return use
            log.warning(
                "The chat template's tool calls are in no format that rollmill can parse, so the "
                "model is asked for a plain one. To use its own, give the tokenizer a "
                "response_template, or use --engine openai."
            )
        return _ToolUse(_PLAIN, ToolParser(self._tokenizer, formats["Hermes"]), self.end_of_turn)

    def _try_format(self, name: str, parser: ToolParser) -> _ToolUse | None:
        text = self._rendered_calls([_PROBE_CALL], ())
        content, calls = parser.parse(text, [_PROBE_TOOL])
        read = [{"name": c["function"]["name"], "arguments": arguments_of(c)} for c in calls]
        has_markup = name != _OWN_FORMAT and re.sub(r"</?think>|\s", "", content)
        if read != [_PROBE_CALL["function"]] or has_markup:
            return None
        both = [_PROBE_CALL, _PROBE_CALL | {"id": "probe0002"}]
        try:
            two = self._rendered_calls(both, ())
            (_, end), (start, _) = parser.spans(two)
            use = _ToolUse(name, parser, self.end_of_turn, between_calls=two[end:start])
        except (InputError, ValueError):
            use = _ToolUse(name, parser, self.end_of_turn, one_call_a_reply=True)
        reply = {"role": "assistant", "content": "", "tool_calls": both}
        results = [
            {"role": "tool", "content": f"Result{index}", "tool_call_id": call["id"]}
            for index, call in enumerate(both)
        ]
        after = partial(
            self._after_stand_in, reply=_stand_in(reply, use), new=_named(results, reply)
        )
        if not self._shows(lambda: after(_GREETING), "Result0", "Result1"):
            return None
        spoken = self._rendered_calls([_PROBE_CALL], (), _MARK)
        before = spoken[: next(parser.spans(spoken), (0, 0))[0]]
        thought = text[: next(parser.spans(text))[0]]
        token_ids = after(_GREETING)
        return replace(
            use,
            stop=token_ids[0],
            after_content=before.partition(_MARK)[2] if _MARK in before else "\n",
            after_reasoning=thought.partition("</think>")[2] if "</think>" in thought else "\n",
            numbers_results=token_ids != after(_outline([*_GREETING, reply, *results], use)),
        )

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


def _as_text(message: Message) -> str:
    text: str = message["content"]
    return plain_result(text) if message["role"] == "tool" else text


def _for_template(call: ToolCall, arguments: dict[str, Any]) -> ToolCall:
    """Templates take the arguments as a mapping."""
    function = {"name": call["function"]["name"] or "unknown", "arguments": arguments}
    return {"id": call.get("id") or _PROBE_CALL["id"], "type": "function", "function": function}


def _stand_in(reply: Message, use: _ToolUse, mark: str = _MARK) -> Message:
    """It has the reply's calls, by which a template may order and name the results."""
    *others, last = reply.get("tool_calls") or [_PROBE_CALL]
    calls = [] if use.one_call_a_reply else [_for_template(call, {}) for call in others]
    calls.append(_for_template(last, {"text": mark}))
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _named(new: list[Message], reply: Message) -> list[Message]:
    names = {call.get("id"): call["function"]["name"] for call in reply.get("tool_calls") or ()}
    return [
        {"name": names.get(m.get("tool_call_id")) or "unknown"} | m if m["role"] == "tool" else m
        for m in new
    ]


def _outline(messages: list[Message], use: _ToolUse | None) -> list[Message]:
    """The turns without their text, for a template that counts them."""
    outline: list[Message] = []
    for message in messages:
        if use and message.get("tool_calls"):
            outline.append(_stand_in(message, use, "-"))
        elif use and message["role"] == "tool":
            outline.append({"name": "unknown"} | message | {"content": "-"})
        elif message["role"] in ("assistant", "system"):
            outline.append({"role": message["role"], "content": "-"})
        elif not outline or outline[-1]["role"] != "user":
            outline.append({"role": "user", "content": "-"})
    return outline
