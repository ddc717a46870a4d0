"""How a model is told of tools, calls them and gets their results, as its template shows."""

import contextlib
import json
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from os.path import commonprefix
from typing import Any

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.models.chat_template import GREETING, MARK, OPEN_THINK, ChatTemplate
from rollmill.pipeline.models.tool_formats import TOOL_CALL_FIELDS, ToolParser, arguments_of
from rollmill.schemas.records import Message, ToolCall, ToolSchema

log = logging.getLogger(__name__)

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
                "pages": {"type": "array", "items": {"type": "integer"}, "description": "Where."},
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
        "arguments": {"text": 'a "b"\n  c', "year": "1999", "most": 2, "pages": [3, 4]},
    },
}


@dataclass(frozen=True)
class ToolUse:
    template: ChatTemplate
    format: str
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
        return self.format != _PLAIN

    def first_prompt(self, messages: list[Message], tools: Sequence[ToolSchema]) -> list[int]:
        if self.is_native:
            return self.template.tokens(messages, tools=list(tools))
        first, *rest = messages
        instructions = _plain_instructions(tools)
        if first["role"] == "system":
            messages = [first | {"content": f"{first['content']}\n\n{instructions}"}, *rest]
        elif self.template.has_system_role:
            messages = [{"role": "system", "content": instructions}, *messages]
        else:
            messages = [first | {"content": f"{instructions}\n\n{first['content']}"}, *rest]
        return self.template.tokens(messages)

    def tokens_after(self, earlier: list[Message], reply: Message, new: list[Message]) -> list[int]:
        """The results, in the template's own role."""
        names = {call.get("id"): call["function"]["name"] for call in reply.get("tool_calls") or ()}
        named = [
            m | {"name": names.get(m.get("tool_call_id")) or "unknown"}
            if m["role"] == "tool"
            else m
            for m in new
        ]
        return self.template.tokens_after(earlier, self.stand_in(reply, MARK), named)

    def stand_in(self, reply: Message, mark: str) -> Message:
        """It has the reply's calls, by which a template may order and name the results."""
        *others, last = reply.get("tool_calls") or [_PROBE_CALL]
        calls = [] if self.one_call_a_reply else [_for_template(call, {}) for call in others]
        calls.append(_for_template(last, {"text": mark}))
        return {"role": "assistant", "content": "", "tool_calls": calls}

    def reply_text(self, reply: Message) -> str:
        """As the model would write it. A template would drop or rewrite its reasoning."""
        content: str = reply["content"] or ""
        gap = self.after_content if content and not content[-1].isspace() else ""
        if content.endswith("</think>"):
            gap = self.after_reasoning
        return content + gap + self.between_calls.join(map(self._call_text, reply["tool_calls"]))

    def _call_text(self, call: ToolCall) -> str:
        if (arguments := arguments_of(call)) is None:
            return str(call["function"]["arguments"])
        if not self.is_native:
            return _plain_call(call["function"]["name"], arguments)
        text = _rendered(self.template, [_for_template(call, arguments)])
        spans = list(self.parser.spans(text)) or [(0, len(text))]
        return text[spans[0][0] : spans[-1][1]].strip()


def find_tool_use(template: ChatTemplate) -> ToolUse:
    """The first format that reads back what the template writes, or else the plain one."""
    formats = {name: {"tool_calls": field} for name, field in TOOL_CALL_FIELDS.items()}
    own = (template.tokenizer.response_template or {}).get("fields", {})
    if "tool_calls" in own:
        formats = {_OWN_FORMAT: own} | formats
    about = _PROBE_TOOL["function"]["description"]
    if template.shows(partial(template.tokens, GREETING, tools=[_PROBE_TOOL]), about):
        for name, fields in formats.items():
            guess = ToolUse(
                template, name, ToolParser(template.tokenizer, fields), template.end_of_turn
            )
            with contextlib.suppress(InputError):
                if use := _verified(guess):
                    return use
        log.warning(
            "The chat template's tool calls are in no format that rollmill can parse, so the "
            "model is asked for a plain one. To use its own, give the tokenizer a "
            "response_template, or use --engine openai."
        )
    parser = ToolParser(template.tokenizer, formats["Hermes"])
    return ToolUse(template, _PLAIN, parser, template.end_of_turn)


def as_text(message: Message) -> str:
    """For a user message to hold, where a template has no place for this one."""
    text: str = message["content"]
    return f"<tool_response>\n{text}\n</tool_response>" if message["role"] == "tool" else text


def outline(messages: list[Message], use: ToolUse | None) -> list[Message]:
    """The turns without their text, for a template that counts them."""
    turns: list[Message] = []
    for message in messages:
        if use and message.get("tool_calls"):
            turns.append(use.stand_in(message, "-"))
        elif use and message["role"] == "tool":
            turns.append(message | {"name": "unknown", "content": "-"})
        elif message["role"] == "assistant":
            turns.append({"role": "assistant", "content": "-"})
        elif not turns or turns[-1]["role"] != "user":
            turns.append({"role": "user", "content": "-"})
    return turns


def _verified(use: ToolUse) -> ToolUse | None:
    """None unless a call comes back as it was given, and its results reach the model."""
    template, parser = use.template, use.parser
    alone = _rendered(template, [_PROBE_CALL])
    content, calls = parser.parse(alone, [_PROBE_TOOL])
    read = [{"name": call["function"]["name"], "arguments": arguments_of(call)} for call in calls]
    has_markup = use.format != _OWN_FORMAT and re.sub(r"</?think>|\s", "", content)
    if read != [_PROBE_CALL["function"]] or has_markup:
        return None

    both = [_PROBE_CALL, _PROBE_CALL | {"id": "probe0002"}]
    try:
        two = _rendered(template, both)
    except InputError:
        use = replace(use, one_call_a_reply=True)
    else:
        if len(spans := list(parser.spans(two))) == len(both):
            between = two[len(two[: spans[0][1]].rstrip()) : spans[1][0]]
            use = replace(use, between_calls=between + _leading_space(two[spans[1][0] :]))
    reply = {"role": "assistant", "content": "", "tool_calls": both}
    results = [{"role": "tool", "content": f"Of {c['id']}", "tool_call_id": c["id"]} for c in both]
    first = partial(use.tokens_after, GREETING, reply, results)
    if not template.shows(first, *(result["content"] for result in results)):
        return None

    second = use.tokens_after(outline([*GREETING, reply, *results], use), reply, results)
    spoken = _rendered(template, [_PROBE_CALL], MARK)
    return replace(
        use,
        stop=second[0],
        after_reasoning=_leading_space(alone.partition("</think>")[2]) or "\n",
        after_content=_leading_space(spoken.partition(MARK)[2]) if MARK in spoken else "\n",
        numbers_results=first() != second,
    )


def _rendered(template: ChatTemplate, calls: list[ToolCall], content: str = "") -> str:
    """The template's text for a reply, without its stop token."""
    reply = {"role": "assistant", "content": content, "tool_calls": calls}
    texts = (
        OPEN_THINK.sub("", template.text(GREETING, tools=[_PROBE_TOOL])),
        template.text([*GREETING, reply], open_reply=False, tools=[_PROBE_TOOL]),
    )
    # What comes before the question may hold the time.
    asked, answered = (text.partition(GREETING[0]["content"])[2] for text in texts)
    text = answered[len(commonprefix([asked, answered])) :]  # noqa: RUF071
    ends = (text.rfind(template.decode([token])) for token in template.stop_ids)
    return text[: max((end for end in ends if end >= 0), default=len(text))]


def _leading_space(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]


def _for_template(call: ToolCall, arguments: dict[str, Any]) -> ToolCall:
    """Templates take the arguments as a mapping."""
    function = {"name": call["function"]["name"] or "unknown", "arguments": arguments}
    return {"id": call.get("id"), "type": "function", "function": function}


def _plain_instructions(tools: Sequence[ToolSchema]) -> str:
    """They ask for Hermes's format, which most models have seen."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return (
        f"You can use these tools:\n{listed}\n\nTo use one, write\n"
        f"{_plain_call('TOOL', {'ARGUMENT': 'VALUE'})}\n"
        "and end your reply. Its result comes in the next message."
    )


def _plain_call(name: str, arguments: dict[str, Any]) -> str:
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"
