"""Reads a row of an SFT or preference dataset, in TRL's, ShareGPT's, Alpaca's or OpenAI's shape."""

import re
from dataclasses import dataclass, replace
from typing import Any

from rollmill.pipeline.datasets.importer.conversations import parse_chat_text
from rollmill.pipeline.datasets.importer.episodes import ImportedConversation, read_conversation
from rollmill.pipeline.envs.columns.conversations import written_value
from rollmill.pipeline.inputs.column_names import KnownColumns, list_names
from rollmill.pipeline.inputs.records import is_blank
from rollmill.pipeline.inputs.rows import BadRowError, Row
from rollmill.pipeline.models.chat_format import shared_length

_TURNS = ("messages", "conversations", "conversation")
_TOOLS = ("tools", "functions")
_SYSTEM = ("system", "system_prompt")
_PROMPT = ("prompt", "instruction", "question", "query", "problem")
_INPUT = ("input", "context")
_REPLY = ("completion", "output", "response", "solution", "answer")
_CHOSEN = ("chosen", "preferred_output", "chosen_response")
_REJECTED = ("rejected", "non_preferred_output", "rejected_response")
EXAMPLE_COLUMNS = (
    *(*_TURNS, *_TOOLS, *_SYSTEM, *_PROMPT, *_INPUT, *_REPLY, *_CHOSEN, *_REJECTED),
    *("history", "text"),
)

_WRITTEN_MESSAGES = re.compile(r"""\s*(\[\s*)?\{.*?["'](role|from)["']\s*:""", re.DOTALL)
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")  # as in Anthropic's HH-RLHF
_LAST_WORD = re.compile(r"\s+\S*\Z")
_ANY_REPLY = {"role": "assistant", "content": "."}
_OPENERS = ("system", "user", "human")


@dataclass(frozen=True)
class PlainText:
    """Trained on as it is, with no chat template."""

    prompt: str
    text: str
    """With the prompt."""

    original_prompt = None

    def columns(self) -> dict[str, Any]:
        return {"task_prompt": [], "prefill": self.prompt, "completion": self.text}


Example = ImportedConversation | PlainText


def is_example(row: Row) -> bool:
    return bool(row.column(*_TURNS, *_PROMPT, *_INPUT, *_REPLY, *_CHOSEN, *_REJECTED, "text"))


def read_examples(row: Row, *, plain_text: bool) -> list[Example]:
    """One, or the chosen and the rejected one. With `plain_text`, texts are not made messages."""
    if any(isinstance(row.fields[own], str | list | dict) for own in _sides(row)):
        return _pair(row, plain_text)
    if turns := row.column(*_TURNS):
        if not (_is_unanswered(row.fields[turns]) and row.column(*_REPLY)):
            return [_conversation(row, row.take(turns))]
    elif row.is_mapped("text") or not row.column(*_PROMPT, "input"):
        if not row.is_mapped("text") and (reply := row.column(*_REPLY)):
            raise BadRowError(f"it has `{reply}`, but no `prompt`. {_how_to_map(row, 'prompt')}")
        return [_whole_text(row, _text(row.get("text"), "text"), plain_text)]
    return [_answered(row, _prompt(row), _reply(row, _REPLY), plain_text)]


def _sides(row: Row) -> list[str]:
    return list(filter(None, [row.column(*_CHOSEN), row.column(*_REJECTED)]))


def _pair(row: Row, plain_text: bool) -> list[Example]:
    prompt, sides = _prompt(row), [_reply(row, _CHOSEN), _reply(row, _REJECTED)]
    are_whole = all(isinstance(own, list) and _role(own[0]) in _OPENERS for own in sides)
    if are_whole and isinstance(prompt, str):  # it only repeats their first message
        prompt = None
    if prompt is not None:
        chosen, rejected = (_answered(row, prompt, side, plain_text) for side in sides)
    else:
        chosen, rejected = (
            _whole_text(row, own, plain_text) if isinstance(own, str) else _conversation(row, own)
            for own in sides
        )
    if chosen == rejected:
        raise BadRowError("its `chosen` and `rejected` are the same")
    if isinstance(chosen, PlainText) and isinstance(rejected, PlainText):
        if prompt is None:
            prompt = _shared_words(row, chosen.text, rejected.text)
        return [replace(own, prompt=prompt) for own in (chosen, rejected)]
    if isinstance(chosen, PlainText) or isinstance(rejected, PlainText):
        raise BadRowError("only one of its `chosen` and `rejected` is a conversation")
    length = shared_length(chosen.messages, rejected.messages)
    if prompt is not None and not (are_whole or row.column("history")):
        length = min(length, chosen.context or chosen.prompt_length)
    if any(_role_at(own, length) != "assistant" for own in (chosen, rejected)):
        raise BadRowError(
            f"its `chosen` and `rejected` first differ in message {length + 1}, which is not a "
            "reply in both"
        )
    return [_filled(own.after(length)) for own in (chosen, rejected)]


def _shared_words(row: Row, chosen: str, rejected: str) -> str:
    """Without the last space, with which the next word's token begins."""
    shared = chosen[: shared_length(chosen, rejected)]
    if last_word := _LAST_WORD.search(shared[-100:]):
        shared = shared.removesuffix(last_word[0])
    if not shared or KnownColumns(_PROMPT).count_in(row.fields):
        raise BadRowError(f"it has no `prompt`. {_how_to_map(row, 'prompt')}")
    return shared


def _answered(row: Row, prompt: Any, reply: Any, plain_text: bool) -> Example:
    """The assistant's turns in a prompt are context. Those in Alpaca's `history` are trained on."""
    if isinstance(prompt, str) and isinstance(reply, str):
        if plain_text:
            return PlainText(prompt, prompt + reply)
        written = _turns_in_text(prompt, is_prompt=True)
        if written and written[-1] == {"role": "assistant", "content": ""}:
            prompt, reply = written[:-1], _turns_in_text(prompt + reply)[len(written) - 1 :]
    history = [own for exchange in _history(row) for own in _exchange(exchange)]
    asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    later = [{"role": "assistant", "content": reply}] if isinstance(reply, str) else reply
    repeated = next(n for n in range(len(asked), -1, -1) if asked[len(asked) - n :] == later[:n])
    found = _conversation(row, [*history, *asked, *later[repeated:]])
    if len(asked) == 1 and (history or len(later) == 1):
        return _filled(found)
    length = len(_conversation(row, [*history, *asked, _ANY_REPLY]).messages) - 1
    if _role_at(found, length) != "assistant":
        raise BadRowError("what follows its prompt does not begin with the assistant's reply")
    return _filled(found.after(length))


def _whole_text(row: Row, text: str, plain_text: bool) -> Example:
    turns = [] if plain_text else _turns_in_text(text)
    return _conversation(row, turns) if turns else PlainText("", text)


def _conversation(row: Row, turns: Any) -> ImportedConversation:
    request = row.fields.get("input")
    tools = request.get("tools") if isinstance(request, dict) else row.get(*_TOOLS)
    return read_conversation(turns, tools, row.get(*_SYSTEM))


def _prompt(row: Row) -> Any:
    """Text, messages or None."""
    if (turns := row.column(*_TURNS)) and _is_unanswered(row.fields[turns]):
        return _text_or_messages(row.take(turns), turns)
    prompt, more = row.get(*_PROMPT), row.get(*_INPUT)
    if prompt is None:
        prompt, more = more.get("messages") if isinstance(more, dict) else more, None
    if prompt is None:
        return None
    prompt = _text_or_messages(prompt, "prompt")
    if not isinstance(prompt, str) or more is None:
        return prompt
    is_in_it = _text(more, "input") in prompt and row.column(*_PROMPT) == row.column("prompt")
    return prompt if is_in_it else f"{prompt}\n\n{more}"


def _reply(row: Row, names: tuple[str, ...]) -> Any:
    """An empty one is not made up for by another column, such as a bare `answer`."""
    if row.is_mapped(*names):
        name, value = names[0], row.get(*names)
    elif found := next((own for own in names if KnownColumns([own]).count_in(row.fields)), None):
        name, value = found, row.get(found)
    else:
        raise BadRowError(f"it has no `{names[0]}`. {_how_to_map(row, names[0])}")
    if value is None or value == []:
        raise BadRowError(f"its `{name}` is empty")
    return _text_or_messages(value, name)


def _text_or_messages(value: Any, name: str) -> Any:
    if isinstance(value, str) and _WRITTEN_MESSAGES.match(value):  # a table's cell
        written = written_value(value)
        value = written if written and all(map(_is_message, _as_list(written))) else value
    if not isinstance(value, dict | list):
        return _text(value, name)
    listed = [written_value(own) if isinstance(own, str) else own for own in _as_list(value)]
    if not (listed and all(map(_is_message, listed))):
        raise BadRowError(f"its `{name}` is neither text nor a list of messages")
    return listed


def _text(value: Any, name: str) -> str:
    """Numbers count, since a workbook stores the answer 42 as one."""
    if not isinstance(value, str | int | float):
        raise BadRowError(f"its `{name}` is not text")
    return str(value)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _role(turn: Any) -> str | None:
    role = isinstance(turn, dict) and (turn.get("role") or turn.get("from"))
    return str(role).casefold() if role else None


def _is_message(turn: Any) -> bool:
    """A reply may be JSON of its own, such as a person's `name` and `role`."""
    return bool(_role(turn) and turn.keys() & {"content", "value", "tool_calls"})


def _role_at(found: ImportedConversation, place: int) -> str | None:
    return _role(found.messages[place]) if place < len(found.messages) else None


def _is_unanswered(turns: Any) -> bool:
    listed = written_value(turns) if isinstance(turns, str) else turns
    last = listed[-1] if isinstance(listed, list) and listed else None
    return _role(last) in ("user", "human", "tool", "observation")


def _filled(found: ImportedConversation) -> ImportedConversation:
    last = next(own for own in reversed(found.messages) if own["role"] == "assistant")
    if is_blank(last["content"]) and not last.get("tool_calls"):
        raise BadRowError("its reply is empty")
    return found


def _history(row: Row) -> list[Any]:
    given = row.get("history") or []
    if not isinstance(listed := written_value(given) if isinstance(given, str) else given, list):
        raise BadRowError("its `history` is not a list")
    return listed


def _exchange(given: Any) -> list[Any]:
    if isinstance(given, dict):
        return [given]
    if not (isinstance(given, list) and len(given) == 2):
        raise BadRowError("its `history` is not a list of [question, reply] pairs")
    return [{"role": "user", "content": given[0]}, {"role": "assistant", "content": given[1]}]


def _turns_in_text(text: str, *, is_prompt: bool = False) -> list[dict[str, Any]]:
    """Empty unless it is a conversation, in a common chat template or as a transcript."""
    if (opening := _SPEAKER.match(text)) and opening[1] == "Human":
        pieces = _SPEAKER.split(text)[1:]
        pairs = zip(pieces[::2], pieces[1::2], strict=True)
        return [{"role": role.lower(), "content": content} for role, content in pairs]
    # Another text may well quote a template.
    return parse_chat_text(text, is_prompt=is_prompt) if text.lstrip().startswith("<") else []


def _how_to_map(row: Row, name: str) -> str:
    return f"Its columns are {list_names(row.fields)}: name one with --columns {name}=NAME"
