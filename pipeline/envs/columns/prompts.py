"""Puts a row's prompt together, from whichever columns hold its parts."""

import re
from dataclasses import dataclass
from typing import Any

from rollmill.pipeline.envs.columns.cells import as_text, nested
from rollmill.pipeline.envs.columns.conversations import cut_at_user, turns_in
from rollmill.pipeline.envs.columns.options import Choices, read_choices
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.column_names import column_key
from rollmill.pipeline.inputs.rows import BadRowError, Row
from rollmill.pipeline.scoring.math.extraction import gold_answer
from rollmill.pipeline.text import storable
from rollmill.schemas.records import Message

_TURN_COLUMNS = ("messages", "conversation", "conversations")
_QUESTION_COLUMNS = ("prompt", "question", "problem")
_TEXT_COLUMNS = (*_QUESTION_COLUMNS, "instruction", "input", "query", "text")
_STEM_COLUMNS = ("question_stem", "goal", "sentence", "ctx")  # of well-known multiple-choice sets
_MAIN_COLUMNS = (*_TEXT_COLUMNS, *_TURN_COLUMNS, *_STEM_COLUMNS)
_WHOLE_COLUMNS = (*_QUESTION_COLUMNS, *_TURN_COLUMNS, "query", "text")
_SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")
PROMPT_COLUMNS = (*_MAIN_COLUMNS, *_SYSTEM_COLUMNS)

_CONTEXT_COLUMNS = (
    *("context", "body", "passage", "paragraph", "article", "story", "document", "premise"),
    *("flores_passage", "table"),
)
_NOT_TEXT_COLUMNS = ("image", "images", "audio", "video", "tools", "functions")
_SOLUTION_COLUMNS = ("solution", "canonical_solution", "rationale", "explanation", "reasoning")
_LEAST_TELLING_CHARS = 20  # a shorter text may be inside another by chance

# AReaL's published prompts are already in DeepSeek's or Qwen's chat template.
_TURN = re.compile(r"<｜(User|Assistant)｜>|<\|im_start\|>(system|user|assistant)\n")
_OTHER_MARK = re.compile(r"<｜(?:begin|end)▁of▁sentence｜>|<\|im_end\|>")

ASK_FOR_A_LETTER = "Answer with the letter of the right option."


@dataclass(frozen=True)
class Prompt:
    turns: list[Message]
    """They end with the user's, and lack the options unless the row's own text has them."""
    response: str | None = None
    """The assistant's answer, where the row's conversation has one."""

    def with_options(self, choices: Choices | None, *paragraphs: str) -> list[Message]:
        if choices is None or choices.are_lettered_in(self.turns[-1]["content"]):
            return self.turns
        return followed_by(self.turns, choices.as_lines(), *paragraphs)


def read_prompt(
    row: Row, *, question: str | None = None, judged: bool = False, keep_line_ends: bool = False
) -> Prompt:
    """`question` stands in for the row's own. For `judged` tasks a conversation comes first."""
    if row.prompt is not None:  # the template alone says what is sent
        return Prompt([{"role": "user", "content": question or row.prompt}])
    if question is None:
        column, prompt = read_question(row, judged=judged, keep_line_ends=keep_line_ends)
    else:
        column, prompt = "prompt", Prompt([{"role": "user", "content": question}])
    for name in _NOT_TEXT_COLUMNS:
        if (other := _part(row, name)) and nested(row.fields[other]) not in ([], {}):
            raise BadRowError(
                f"its {other!r} cannot reach the model, which is sent text alone "
                f"(to go on without it, set `ignore_columns: [{other}]`)"
            )
    asked = prompt.turns[-1]["content"]
    if question is None and not _is_conversation(row, column):
        whole = _with_parts(row, column, asked)
    else:
        whole = asked
        _refuse_missing_parts(row, column, prompt.turns, is_code=question is not None)
    turns = [*prompt.turns[:-1], {"role": "user", "content": whole}]
    return Prompt(_with_system(row, turns), prompt.response)


def read_conversation(row: Row) -> tuple[list[Message], str | None]:
    """A judged task's whole prompt, and the assistant's answer if the row has one."""
    prompt = read_prompt(row, judged=True)
    return prompt.with_options(read_choices(row)), prompt.response


def read_question(
    row: Row, *, judged: bool = False, keep_line_ends: bool = False
) -> tuple[str, Prompt]:
    """The row's main column, and what that alone asks."""
    names = (*_TURN_COLUMNS, *_MAIN_COLUMNS) if judged else _MAIN_COLUMNS
    if row.is_mapped(*_WHOLE_COLUMNS):
        column = row.column(*_WHOLE_COLUMNS)
    else:
        column = next(filter(None, (_part(row, name) for name in names)), None)
    if column is None:
        raise BadRowError("it has no prompt: no `prompt`, `question`, `instruction` or `messages`")
    value, is_turn_column = row.take(column), column_key(column) in _TURN_COLUMNS
    if column_key(column) == "question" and _has_stem(stemmed := nested(value)):
        value = stemmed["stem"]  # ARC and CommonsenseQA, as released
    is_texts = isinstance(value, list) and not any(isinstance(turn, dict) for turn in value)
    if isinstance(value, dict) or (is_texts and not (judged or is_turn_column)):
        raise BadRowError(f"its {column} is not text, nor a list of messages")
    if (turns := turns_in(value, tidy=judged)) is None:
        text = storable(as_text(value))
        if is_turn_column and text.lstrip().startswith(("[", "{")):
            raise BadRowError(f"its {column} is not a readable list of turns")
        turns = _without_template(text if keep_line_ends else text.replace("\r\n", "\n"))
    return column, Prompt(*cut_at_user(turns))


def mentions(prompt: list[Message], *phrases: str) -> bool:
    return any(phrase in message["content"] for message in prompt for phrase in phrases)


def followed_by(prompt: list[Message], *paragraphs: str) -> list[Message]:
    content = "\n\n".join(filter(None, (prompt[-1]["content"], *paragraphs)))
    return [*prompt[:-1], {"role": "user", "content": content}]


def _has_stem(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("stem"), str)


def _is_conversation(row: Row, column: str) -> bool:
    value = row.fields[column]
    return isinstance(value, list) or (isinstance(value, str) and turns_in(value) is not None)


def _with_parts(row: Row, column: str, asked: str) -> str:
    """In this order: the instruction, the context, the question, the input."""
    key = column_key(column)
    is_whole = key == "prompt"  # often made from the row's other columns

    def part(name: str) -> str | None:
        other = _part(row, name)
        if other is None or other == column:
            return None
        text = _text(row, other)
        if (is_whole or len(text) >= _LEAST_TELLING_CHARS) and _holds(asked, text):
            return text if (key, name) == ("instruction", "input") else None
        if not row.is_mapped(name):
            _refuse_solution(row, other, text, "context" if name in _CONTEXT_COLUMNS else name)
        return text

    if key == "text" and not row.is_mapped(*_WHOLE_COLUMNS):
        _refuse_solution(row, column, asked, "prompt")
    context = list(dict.fromkeys(map(part, _CONTEXT_COLUMNS)))
    instruction = part("instruction") if not is_whole or row.is_mapped("instruction") else None
    if key == "instruction":
        parts = [asked, *context, part("input")]
    else:
        parts = [instruction, *context, asked, part("input")]
    whole = "\n\n".join(filter(None, parts))
    if not row.is_mapped(*_WHOLE_COLUMNS):
        _refuse_rivals(row, column, asked, whole)
    return whole


def _part(row: Row, name: str) -> str | None:
    """Never a column that `columns` gives another use, such as the answer."""
    column = row.column(name)
    is_free = column is not None and (row.is_mapped(name) or column in row.unmapped_columns())
    return column if is_free else None


def _text(row: Row, column: str) -> str:
    value = row.take(column)
    if isinstance(value, str) and value.lstrip().startswith(('["', "['")) and _is_context(column):
        value = nested(value, column)
    if isinstance(value, list) and _is_context(column) and all(isinstance(p, str) for p in value):
        value = "\n\n".join(value)
    if isinstance(value, list | dict):
        raise BadRowError(
            f"its {column!r} is not text (to go on without it, set `ignore_columns: [{column}]`)"
        )
    return storable(as_text(value)).replace("\r\n", "\n").strip()


def _is_context(column: str) -> bool:
    return column_key(column) in _CONTEXT_COLUMNS


def _holds(text: str, part: str) -> bool:
    """As whole words, whatever the spacing."""
    text, part = " ".join(text.split()), " ".join(part.split())
    start = text.find(part)
    while start >= 0:
        end = start + len(part)
        if not (text[max(start - 1, 0) : start].isalnum() or text[end : end + 1].isalnum()):
            return True
        start = text.find(part, start + 1)
    return False


def _refuse_rivals(row: Row, column: str, asked: str, whole: str) -> None:
    for name in (*_QUESTION_COLUMNS, "instruction", "text"):
        other = _part(row, name)
        if other is None or other in row.used or not isinstance(text := row.fields[other], str):
            continue
        # One that holds the question is another rendering of it, as Alpaca's `text` is.
        if not _holds(whole, text) and not _holds(text, asked):
            free = "input" if row.column("context") else "context"
            raise InputError(
                f"{row.where}: both {column!r} and {other!r} could be the prompt. In the file's "
                f"`columns`, set `prompt` to the one that is; or set `context` or `input` to "
                f"{other!r} to send it before or after {column!r}, as in "
                f"--set env.tasks.columns.{free}={other}."
            )


def _refuse_missing_parts(row: Row, column: str, turns: list[Message], *, is_code: bool) -> None:
    """A conversation is complete as a rule, and may lack a passage on purpose."""
    said = "\n".join(turn["content"] for turn in turns)
    for name in (*_CONTEXT_COLUMNS, "input"):
        if (other := _part(row, name)) is None or other == column:
            continue
        value = row.fields[other]
        if value in ([], {}) or (isinstance(value, str) and _holds(said, value)):
            row.take(other)
        elif not is_code:
            raise InputError(
                f"{row.where}: {other!r} looks like a part of the task, but the conversation in "
                f"{column!r} lacks it. Put it there, or set the file's `ignore_columns`, as in "
                f"--set 'env.tasks.ignore_columns=[{other}]'."
            )


def _refuse_solution(row: Row, column: str, text: str, use: str) -> None:
    solutions = [row.fields[own] for name in _SOLUTION_COLUMNS if (own := row.column(name))]
    if (answer := row.column("answer")) and column != answer:
        stated = as_text(row.fields[answer]).strip()
        gold = gold_answer(stated)
        ends_in_gold = gold_answer(text) != text and gold_answer(text) == gold
        solutions += [stated] * (stated != gold)
    else:
        ends_in_gold = False
    worked = (own for own in solutions if isinstance(own, str) and len(own) >= _LEAST_TELLING_CHARS)
    if ends_in_gold or any(_holds(text, own) for own in worked):
        raise InputError(
            f"{row.where}: {column!r} would be sent to the model, but it holds the solution. "
            f"Leave it out with the file's `ignore_columns`, as in --set "
            f"'env.tasks.ignore_columns=[{column}]', or set `columns.{use}` to it to send it."
        )


def _with_system(row: Row, turns: list[Message]) -> list[Message]:
    if (column := row.column(*_SYSTEM_COLUMNS)) is None:
        return turns
    system = _text(row, column)
    if turns[0]["role"] not in ("system", "developer"):
        return [{"role": "system", "content": system}, *turns]
    if not _holds(turns[0]["content"], system):
        raise BadRowError(
            f"its {column!r} differs from the system turn of its conversation "
            f"(to keep the turn, set `ignore_columns: [{column}]`)"
        )
    return turns


def _without_template(text: str) -> list[Message]:
    opening, *parts = _TURN.split(text)
    if not parts or not (text.startswith("<") and "assistant" in (parts[-3] or parts[-2]).lower()):
        return [{"role": "user", "content": text.strip()}]
    roles = [(one or other).lower() for one, other in zip(parts[::3], parts[1::3], strict=True)]
    turns = zip(["system", *roles], [opening, *parts[2::3]], strict=True)
    cleaned = ((role, _OTHER_MARK.sub("", content).strip()) for role, content in turns)
    return [{"role": role, "content": content} for role, content in cleaned if content]
