"""Reads a whole conversation with its tool calls, in OpenAI's, ShareGPT's or Hermes's shape."""

import itertools
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from rollmill.pipeline import limits
from rollmill.pipeline.envs.columns.conversations import ROLES, written_value
from rollmill.pipeline.inputs.column_names import column_key
from rollmill.pipeline.inputs.records import is_blank, json_value
from rollmill.pipeline.inputs.rows import BadRowError
from rollmill.schemas.records import Message, ToolCall, ToolSchema

_CALL = "function_call"
"""ShareGPT's role for a turn whose text is a call."""
_ROLES = {
    **ROLES,
    "agent": "assistant",
    "environment": "user",
    **dict.fromkeys((_CALL, "tool_call"), _CALL),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
    **dict.fromkeys(("tool_response", "function_response"), "tool"),
}
_REASONING = ("reasoningcontent", "reasoning", "thinking")
# What chat templates and APIs read. Other keys, such as WildChat's `language`, are notes on a turn.
_UNSTORABLE = ("images", "audio", "refusal", "tools", "functions")
_TEXT_PARTS = (None, "text", "input_text", "output_text")

_QWEN_OPENING = "# Tools\n\nYou may call one or more functions to assist with the user query."
_SENTENCE_END = re.compile(r"\n|[.!?] ")


@dataclass(frozen=True)
class ImportedConversation:
    messages: list[Message]
    tools: list[ToolSchema]
    prompt_length: int
    original_prompt: list[Message] | None
    """Where the tools were taken out of its system message."""
    context: int = 0
    """If a prompt has tool calls, which `task_prompt` cannot hold: its length in messages."""

    def after(self, length: int) -> Self:
        """With so many messages as its prompt, whose replies are not trained on."""
        if any("tool_calls" in own for own in self.messages[:length]):
            return replace(self, context=length)
        added = self.messages[self.prompt_length : length]
        original = self.original_prompt and [*self.original_prompt, *added]
        return replace(self, prompt_length=length, original_prompt=original, context=0)

    def columns(self) -> dict[str, Any]:
        prompt, later = self.messages[: self.prompt_length], self.messages[self.prompt_length :]
        replies = [own for own in later if own["role"] == "assistant"]
        in_prompt = self.messages[self.prompt_length : self.context]
        results = [own["content"] for own in later if own["role"] == "tool"]
        return {
            "task_prompt": prompt,
            "completion": replies[-1]["content"],
            "messages": self.messages,
            "tools": _as_json(self.tools) if self.tools else None,
            "turns": len(replies) - sum(own["role"] == "assistant" for own in in_prompt),
            "stop_reason": "done",
            "tool_call_count": sum(len(own.get("tool_calls", ())) for own in replies),
            "tool_error_count": sum(result.startswith("Error:") for result in results),
        }


def read_conversation(turns: Any, tools: Any = None, system: Any = None) -> ImportedConversation:
    """The prompt is all before the first reply to the user."""
    declared = read_tools(tools)
    messages = [_message(turn, number) for number, turn in enumerate(_listed(turns), 1)]
    if not is_blank(system):
        opening = {"role": "system", "content": _text(system, "`system`")}
        if messages[0]["role"] != "system":
            messages.insert(0, opening | {"number": 0})
        elif messages[0]["content"].strip() != opening["content"].strip():
            raise BadRowError("its `system` differs from its conversation's system message")
    given_system = messages[0]["content"]
    if not any(own.get("tool_calls") for own in messages):
        in_system = _take_tools(messages[0]) if messages[0]["role"] == "system" else []
        declared = declared or in_system
        if declared or any(own["role"] == "tool" or _results_in(own) for own in messages):
            messages = [own for message in messages for own in _without_markup(message)]
    has_moved = messages[0]["content"] != given_system and messages[0]["role"] == "system"
    if has_moved and not messages[0]["content"]:
        del messages[0]
    messages = _linked(messages, declared)
    length = _prompt_length(messages)
    rest = [own for own in messages[:length] if own is not messages[0] or own["role"] != "system"]
    original = [{"role": "system", "content": given_system}, *rest] if has_moved else None
    return ImportedConversation(messages, declared, length, original)


def has_tool_calls(turns: Any) -> bool:
    keys = ("tool_calls", "function_call")
    listed = turns if isinstance(turns, list) else []
    return any(own.get(key) for own in listed if isinstance(own, dict) for key in keys)


def read_tools(value: Any) -> list[ToolSchema]:
    """A list or its text. A bare function, as in ShareGPT and OpenAI's `functions`, is wrapped."""
    if is_blank(value):
        return []
    listed = _parsed(value, "`tools`") if isinstance(value, str) else _without_nulls(value)
    tools = []
    for number, item in enumerate(listed if isinstance(listed, list) else [listed], 1):
        tool = _parsed(item, f"tool {number}") if isinstance(item, str) else item
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise BadRowError(f"tool {number} is not a function with a `name`")
        function = {key: own for key, own in function.items() if key != "type"}
        if isinstance(written := function.get("parameters"), str):
            function["parameters"] = _parsed(written, f"the `parameters` of tool {number}")
        tools.append({"type": "function", "function": function})
    return tools


def _without_nulls(value: Any) -> Any:
    """Arrow gives each tool the parameters of all the others, as nulls."""
    if isinstance(value, dict):
        stated = (key for key, own in value.items() if own is not None or key == "default")
        return {key: _without_nulls(value[key]) for key in stated}
    return [_without_nulls(own) for own in value] if isinstance(value, list) else value


def _parsed(text: str, name: str) -> Any:
    """JSON, or Python's syntax, which pandas and the first Hermes datasets wrote."""
    if not isinstance(value := written_value(text.strip()), dict | list):
        raise BadRowError(f"{name} is not a JSON object or list, but {text.strip()!r:.60}")
    if limits.is_deeper(value, limits.ROW_NESTING - 1):
        raise BadRowError(limits.row_too_deep(name))
    return json_value(value)


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _listed(turns: Any) -> list[Any]:
    listed = _parsed(turns, "its conversation") if isinstance(turns, str) else turns
    if not (isinstance(listed, list) and listed):
        raise BadRowError("its conversation is not a list of one or more messages")
    return listed


def _message(turn: Any, number: int) -> Message:
    """With its `number`, and a result's `name`, until `_linked`."""
    name = f"message {number}"
    if isinstance(turn, str):  # a cell of Arrow's JSON type
        turn = _parsed(turn, name)
    if not isinstance(turn, dict):
        raise BadRowError(f"{name} is not an object with a role and content")
    given = {column_key(key): own for key, own in turn.items() if own not in (None, "", [], {})}
    speaker = given.get("role", given.get("from"))
    if (role := _ROLES.get(str(speaker).strip().casefold())) is None:
        raise BadRowError(
            f"the role of {name} is {speaker!r:.40}, not system, user, assistant or tool"
        )
    for key in (*_UNSTORABLE, *(["name"] if role != "tool" else [])):
        if key in given:
            raise BadRowError(f"{name} has `{key}`, which cannot be stored")
    if given.get("weight", 1) not in (1, "1"):
        raise BadRowError(f"{name} has a `weight` other than 1, and every reply is trained on")
    # By the keys, since a result may be [] or {}.
    contents = (own for key, own in turn.items() if column_key(key) in ("content", "value", "text"))
    content = _text(next((own for own in contents if own is not None), ""), name)
    calls = [*_one_or_more(given.get("toolcalls")), *_one_or_more(given.get("functioncall"))]
    if role == _CALL:
        thinking, written = _after_thinking(content)
        content, calls = thinking, _one_or_more(_parsed(written, f"the call in {name}"))
    elif calls and role != "assistant":
        raise BadRowError(f"{name} has tool calls, and is not the assistant's")
    if reasoning := next((given[key] for key in _REASONING if key in given), None):
        content = f"<think>{_text(reasoning, name)}</think>{content}"
    message: Message = {"role": role, "content": content, "number": number}
    if role == "tool":
        message |= {"tool_call_id": given.get("toolcallid"), "name": given.get("name")}
    return message | ({"tool_calls": [_call(own, name) for own in calls]} if calls else {})


def _one_or_more(value: Any) -> list[Any]:
    listed = _parsed(value, "a tool call") if isinstance(value, str) else value
    return listed if isinstance(listed, list) else [] if listed is None else [listed]


def _text(content: Any, name: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and content and all(map(_is_part, content)):
        for part in content:
            if part.get("type") not in _TEXT_PARTS or not isinstance(part.get("text"), str):
                raise BadRowError(
                    f"{name} has a part of the type {part.get('type')!r:.40}, and only text can "
                    "be stored"
                )
        return "".join(part["text"] for part in content)
    return _as_json(content)


def _is_part(part: Any) -> bool:
    """A tool's result may be a list of objects too."""
    if not isinstance(part, dict):
        return False
    keys = {key for key, value in part.items() if value is not None}
    kind = str(part.get("type"))
    is_other = kind in keys or kind in ("image", "audio", "tool_use", "tool_result", "input_image")
    return is_other or keys == {"text"} or ("type" in keys and kind in _TEXT_PARTS)


def _call(given: Any, name: str) -> ToolCall:
    """Its arguments stay as they came until `_linked`, which knows the tools."""
    given = _parsed(given, f"a call in {name}") if isinstance(given, str) else given
    function = (given.get("function") or given) if isinstance(given, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise BadRowError(f"a call in {name} has no `name`")
    stated = (function.get(key) for key in ("arguments", "parameters", "args"))
    arguments: Any = next((own for own in stated if own is not None), {})
    if not isinstance(arguments, str | dict):
        raise BadRowError(f"the arguments of a call in {name} are neither an object nor its text")
    function = {"name": function["name"], "arguments": arguments}
    return {"id": given.get("id"), "type": "function", "function": function}


def _after_thinking(content: str) -> tuple[str, str]:
    thinking, end, rest = content.rpartition("</think>")
    return thinking + end, rest


def _blocks(text: str, tag: str) -> tuple[list[str], list[str]]:
    """What stands around the blocks, and in each. The last may lack its closing tag."""
    before, *pieces = text.split(f"<{tag}>")
    parted = [piece.partition(f"</{tag}>") for piece in pieces]
    return [before, *(after for _, _, after in parted)], [inside for inside, _, _ in parted]


def _take_tools(system: Message) -> list[ToolSchema]:
    """With the instructions around them, which each model's template words in its own way."""
    text = system["content"]
    blocks = [own.strip() for own in _blocks(text, "tools")[1]]
    if "</tools>" not in text or not (lists := [own for own in blocks if own[:1] in ("[", "{")]):
        return []
    whole = written_value(lists[-1])
    tools = read_tools(lists[-1] if whole is not None else lists[-1].splitlines())
    before = text[: text.index("<tools>")]
    start = max((found.end() for found in _SENTENCE_END.finditer(before)), default=0)
    end = max(text.rfind(tag) + len(tag) for tag in ("</tools>", "</tool_call>") if tag in text)
    kept = (text[:start].rstrip().removesuffix(_QWEN_OPENING).rstrip(), text[end:].strip())
    system["content"] = "\n\n".join(filter(None, kept))
    return tools


def _results_in(message: Message) -> list[str]:
    """Only of a message that is nothing but <tool_response> blocks."""
    around, results = _blocks(message["content"], "tool_response")
    if message["role"] not in ("tool", "user") or "".join(around).strip():
        return []
    return [own.removeprefix("\n").removesuffix("\n") for own in results]


def _without_markup(message: Message) -> Iterator[Message]:
    name = f"message {message['number']}"
    if results := _results_in(message):
        yield from (message | {"role": "tool", "content": result} for result in results)
        return
    thinking, rest = _after_thinking(message["content"])
    around, written = _blocks(rest, "tool_call")
    if message["role"] != "assistant" or not written:
        yield message
        return
    calls = [own for text in written for own in _one_or_more(_parsed(text, f"a call in {name}"))]
    content = (thinking + "".join(around)).rstrip()
    yield message | {"content": content, "tool_calls": [_call(own, name) for own in calls]}


def _linked(messages: list[Message], tools: list[ToolSchema]) -> list[Message]:
    """Gives each call an id, and each result that of its call."""
    given_ids = {str(call["id"]) for own in messages for call in own.get("tool_calls", ())}
    new_ids = (own for n in itertools.count() if (own := f"call_{n}") not in given_ids)
    linked: list[Message] = []
    waiting: list[ToolCall] = []
    for place, message in enumerate(messages):
        role, content, name = message["role"], message["content"], f"message {message['number']}"
        calls = [_stored(own, new_ids, tools) for own in message.get("tool_calls", ())]
        last = linked[-1] if linked else {}
        if role == "tool":
            following = messages[place + 1]["role"] if place + 1 < len(messages) else None
            is_alone = last.get("role") == "assistant" and following != "tool"
            linked += _answers(message, waiting, given_ids, is_alone=is_alone)
        elif role == _CALL and last.get("role") == "assistant":
            last["content"] += content
            last.setdefault("tool_calls", []).extend(calls)
            waiting += calls
        elif last.get("tool_calls"):
            raise BadRowError(f"{name} follows a tool call, in the place of its result")
        else:
            linked.append({"role": "assistant" if role == _CALL else role, "content": content})
            linked[-1] |= {"tool_calls": calls} if calls else {}
            waiting = calls.copy()
    return linked


def _stored(call: ToolCall, new_ids: Iterator[str], tools: list[ToolSchema]) -> ToolCall:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    if isinstance(arguments, dict):
        # Arrow gives each call the arguments of all the others, as nulls.
        named = (own["function"] for own in tools if own["function"]["name"] == name)
        parameters = next((own.get("parameters") for own in named), None)
        if isinstance(parameters, dict) and isinstance(known := parameters.get("properties"), dict):
            arguments = {k: own for k, own in arguments.items() if own is not None or k in known}
        arguments = _as_json(arguments)
    own_id = next(new_ids) if is_blank(call["id"]) else str(call["id"])
    return call | {"id": own_id, "function": {"name": name, "arguments": arguments}}


def _answers(
    result: Message, waiting: list[ToolCall], given_ids: set[str], *, is_alone: bool
) -> Iterator[Message]:
    """Takes the calls that it answers out of `waiting`: by id, else by name, else in order."""
    name, contents = f"message {result['number']}", [result["content"]]
    if not waiting:
        raise BadRowError(f"{name} is a tool's result, and no call before it waits for one")
    wanted, tool = result.get("tool_call_id"), result.get("name")
    by_id = [call for call in waiting if call["id"] == str(wanted)]
    by_name = [call for call in waiting if call["function"]["name"] == tool]
    if wanted is not None and not by_id and waiting[0]["id"] in given_ids:
        raise BadRowError(f"{name} answers the call {wanted!r:.40}, which is not one before it")
    if is_alone and len(waiting) > 1 and not (by_id or by_name):
        # ShareGPT has one observation for all of a turn's calls.
        with suppress(BadRowError):
            several = _parsed(contents[0], name)
            if isinstance(several, list) and len(several) == len(waiting):
                contents = [_text(own, name) for own in several]
    for content in contents:
        call = (by_id or by_name or waiting)[0]
        waiting.remove(call)
        yield {"role": "tool", "content": content, "tool_call_id": call["id"]}


def _prompt_length(messages: list[Message]) -> int:
    """A greeting, before the user has spoken, is part of the prompt."""
    has_asked = False
    for place, message in enumerate(messages):
        if message["role"] == "assistant" and (has_asked or "tool_calls" in message):
            if not place:
                raise BadRowError("its conversation begins with a tool call, and has no prompt")
            return place
        has_asked |= message["role"] == "user"
    raise BadRowError(
        "its conversation has no reply to a user's message (`rollmill generate` samples replies)"
    )
