"""The ways in which models write tool calls, as response templates that transformers parses."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import regex

from rollmill.pipeline.text import storable
from rollmill.schemas.records import ToolCall, ToolSchema

_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_WHOLE = {"type": "function", "function": "{content}"}
_VERBATIM = {"name": "text", "args": {"strip": False}}
# An answer in JSON may well have a "name", so the key after it counts too.
_BARE_CALL = (
    r'\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"\n]*",\s*"(?:parameters|arguments)"\s*:'
)

TOOL_CALL_FIELDS: dict[str, dict[str, Any]] = {
    "Hermes": {
        "open": "<tool_call>",
        "close": "</tool_call>",
        "content": "json",
        "transform": _WHOLE,
    },
    "Qwen XML": {
        "open_pattern": r"<tool_call>\s*(?:<function=(?P<name>[^>\n]+)>)?",
        "close": "</tool_call>",
        "content": "xml-inline",
        "content_args": {
            "tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?"
            r"(?:</parameter>|(?=\n<parameter=|</function>\s*\Z)|\Z)",
            "value_parser": _VERBATIM,
        },
        "transform": _NAMED,
    },
    "Llama": {
        "open_pattern": rf"<\|python_tag\|>|(?:(?<![^\n])|;)[ ]*(?={_BARE_CALL})",
        "close_pattern": rf"(?=[;\n][ ]*{_BARE_CALL}|<\|python_tag\|>)",
        "content": "json",
        "transform": _WHOLE,
    },
    "GLM": {
        "open_pattern": r"<tool_call>\s*(?:(?P<name>[\w.-]+)\s*(?=<arg_key>|</tool_call>))?",
        "close": "</tool_call>",
        "content": "xml-inline",
        "content_args": {
            "tag_pattern": r"<arg_key>(?P<key>.*?)</arg_key>\s*"
            r"<arg_value>(?P<value>.*?)(?:</arg_value>|\Z)",
            "value_parser": _VERBATIM,
        },
        "transform": _NAMED,
    },
    "Mistral": {
        "open_pattern": r"\[TOOL_CALLS\](?:(?P<name>[\w.-]+)\[ARGS\])?",
        "close_pattern": r"(?=\[TOOL_CALLS\])",
        "content": "json",
        "transform": _NAMED,
    },
}
_THINK = {"open_pattern": "(?i)<think>", "close_pattern": "(?i)</think>"}


class ToolParser:
    """Finds each call by the template's delimiters, so that a malformed one spoils no other."""

    def __init__(self, tokenizer: Any, fields: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        calls = fields["tool_calls"] | {"repeats": True, "optional": True}
        self._template = {"start_anchor": "\0", "fields": {"tool_calls": calls}}
        reasoning = [spec for name, spec in fields.items() if regex.search("think|reason", name)]
        self._regions = [
            (opening, _delimiter(spec, "close"), spec is calls)
            for spec in (_THINK, *reasoning, calls)
            if (opening := _delimiter(spec, "open"))
        ]

    def parse(self, reply: str, tools: Sequence[ToolSchema]) -> tuple[str, list[ToolCall]]:
        """The reply without its calls, and those. They have an id only if the model wrote one."""
        kept, calls, position = [], [], 0
        for start, end in self.spans(reply):
            kept.append(reply[position:start])
            calls += self._calls_in(reply[start:end], tools)
            position = end
        return "".join([*kept, reply[position:]]).rstrip(), calls

    def spans(self, reply: str) -> Iterator[tuple[int, int]]:
        """Where the calls are. What is written while reasoning is no call."""
        found = {region: region[0].search(reply) for region in self._regions}
        while ahead := {region: match for region, match in found.items() if match}:
            (_, closing, is_call), opened = min(ahead.items(), key=lambda pair: pair[1].start())
            closed = closing and closing.search(reply, max(opened.end(), opened.start() + 1))
            end = closed.end() if closed else len(reply)
            if is_call:
                yield opened.start(), end
            if end == len(reply):
                return
            for region, match in ahead.items():
                if match.start() < end:
                    found[region] = region[0].search(reply, end)

    def _calls_in(self, text: str, tools: Sequence[ToolSchema]) -> list[ToolCall]:
        try:
            parsed = self._tokenizer.parse_response(text, self._template, prefix="", tools=tools)
            [found] = parsed["tool_calls"]
            calls = [
                _checked(function) | {"id": call.get("id")}
                for call in _listed(found)
                for function in _listed(call["function"])  # some models put a list in one tag
            ]
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
            calls = []
        return calls or [tool_call("", text)]


def tool_call(name: str, arguments: str) -> ToolCall:
    function = {"name": storable(name), "arguments": storable(arguments)}
    return {"type": "function", "function": function}


def arguments_of(call: ToolCall) -> dict[str, Any] | None:
    """None for a malformed call."""
    try:
        arguments = json.loads(call["function"]["arguments"])
    except (ValueError, RecursionError):
        return None
    return arguments if call["function"]["name"] and isinstance(arguments, dict) else None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _checked(function: dict[str, Any]) -> ToolCall:
    name, arguments = function["name"], function.get("arguments", function.get("parameters"))
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if arguments is None and function.keys() <= {"name", "type", "arguments", "parameters"}:
        arguments = {}
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("not a name and arguments")
    return tool_call(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))


def _delimiter(spec: Mapping[str, Any], side: str) -> "regex.Pattern[str] | None":
    literals = spec.get(side, [])
    literals = [literals] if isinstance(literals, str) else sorted(literals, key=len, reverse=True)
    pattern = spec.get(f"{side}_pattern") or "|".join(map(regex.escape, literals))
    return regex.compile(pattern, regex.DOTALL) if pattern else None
