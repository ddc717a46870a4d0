"""Reads a math task from a row of AReaL, GSM8K, MATH or verl, or from plain columns."""

import re
from typing import Any

from rollmill.pipeline.envs.columns.cells import as_list, as_object, as_text, nested
from rollmill.pipeline.envs.columns.options import Choices, read_answer, read_choices
from rollmill.pipeline.envs.columns.prompts import (
    ASK_FOR_A_LETTER,
    followed_by,
    mentions,
    read_prompt,
)
from rollmill.pipeline.envs.task import Task
from rollmill.pipeline.inputs.rows import BadRowError, Row
from rollmill.pipeline.scoring.math.extraction import gold_answer, is_placeholder
from rollmill.pipeline.scoring.multiple_choice import right_letters

_ANSWER_COLUMNS = ("answer", "final_answer", "expected_answer", "ground_truth")
MATH_COLUMNS = (*_ANSWER_COLUMNS, "solutions", "solution", "reward_model")

_WORD = re.compile(r"(?<![\\{\w])[^\W\d_]{2,}")
_MOST_WORDS_IN_ANSWER, _MOST_WORDS_IN_BARE_SOLUTION = 12, 2
_GSM8K_MARKUP = re.compile(r"<<[^<>\n]*>>|^####.*", re.MULTILINE)
_DATE = re.compile(r"\d{4}-\d\d-\d\d(T[\d:.]+)?")
_DAY_AND_MONTH = re.compile(r"\d\d?(-|\. )(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)")
_ACCOUNTANTS_MINUS = re.compile(r"\(\$?\d+(\.\d+)?\)|\d+(\.\d+)?-")


def math_task(row: Row, instruction: str) -> Task:
    asked, choices = read_prompt(row), read_choices(row)
    prompt = asked.with_options(choices, ASK_FOR_A_LETTER)
    option = choices and _right_option(row, choices, is_listed=prompt == asked.turns)
    if not mentions(prompt, "\\boxed", "####"):
        prompt = followed_by(prompt, instruction)
    stated, most_words = ([option], _MOST_WORDS_IN_ANSWER) if option else _stated_answers(row)
    golds = list(dict.fromkeys(_gold(text, most_words) for text in stated))
    payload: dict[str, Any] = {}
    if not choices:  # options are compared as typed
        if row.delimiter is not None:
            _refuse_spreadsheet_forms(golds)
        typed, golds = golds, list(map(row.with_decimal_points, golds))
        if golds != typed:
            stated = [text for text in stated if text.strip() not in typed]
            payload["decimal"] = ","
    if len(golds) > 1:
        payload["golds"] = golds
    if solution := _worked_solution(row, stated, golds):
        payload["solution"] = solution
    return Task(prompt, golds[0], payload=payload or None)


def _refuse_spreadsheet_forms(golds: list[str]) -> None:
    for gold in golds:
        if _ACCOUNTANTS_MINUS.fullmatch(gold):
            raise BadRowError(f"the answer {gold} may be negative: write it with a leading minus")
        if _DAY_AND_MONTH.fullmatch(gold):
            raise BadRowError(f"the answer is {gold}, perhaps a spreadsheet's idea of a fraction")


def _right_option(row: Row, choices: Choices, *, is_listed: bool) -> str | None:
    """Its letter. None where the row's own answer needs no translation, or there is none."""
    letters = read_answer(row, choices)
    if len(letters) > 1:
        raise BadRowError(f"options {', '.join(letters)} are all right, and a reply picks one")
    own = row.get(*_ANSWER_COLUMNS) if is_listed else None
    if own is not None and letters == right_letters(gold_answer(as_text(own)), choices.options):
        return None
    return letters[0] if letters else None


def _stated_answers(row: Row) -> tuple[list[str], int]:
    """The texts that each hold a right answer, and how many words a bare one may have."""
    if listed := as_list(row.get("solutions"), "solutions"):
        return [_answer_text(item) for item in listed], _MOST_WORDS_IN_ANSWER
    extra = nested(row.get("extra_info"))  # `rollmill export` puts further golds there
    payload = nested(extra.get("payload")) if isinstance(extra, dict) else None
    if isinstance(payload, dict) and (listed := as_list(payload.get("golds"), "golds")):
        return [_answer_text(item) for item in listed], _MOST_WORDS_IN_ANSWER
    answer = row.get(*_ANSWER_COLUMNS)
    if answer is None:
        answer = as_object(row.get("reward_model"), "reward_model").get("ground_truth")
    if answer is None and row.column("solution") is None:
        answer = row.get("target", "correct_answer")
    # Texts in a list are alternatives, but [1, 2] is an interval.
    items = nested(answer)
    if isinstance(items, list) and all(isinstance(item, str) for item in items):
        if listed := as_list(items, "answer"):
            return listed, _MOST_WORDS_IN_ANSWER
    elif answer is not None:
        return [_answer_text(answer)], _MOST_WORDS_IN_ANSWER
    if (solution := row.get("solution")) is None:
        raise BadRowError("it has no `answer`, `solution` or `solutions`")
    return [_answer_text(solution)], _MOST_WORDS_IN_BARE_SOLUTION


def _answer_text(value: object) -> str:
    if isinstance(value, dict):
        raise BadRowError("the answer is an object, not text or a number")
    return as_text(value)


def _gold(text: str, most_words: int) -> str:
    if "\b" in text or "\f" in text:
        raise BadRowError("the answer has a control character: in JSON, write \\\\boxed, \\\\frac")
    gold = gold_answer(text)
    is_bare = gold == text.strip()
    is_unfinished = is_bare and ("####" in gold or "\\boxed" in gold)
    if not gold or is_unfinished or (is_bare and len(_WORD.findall(gold)) > most_words):
        raise BadRowError("its solution has no final answer, in \\boxed{} or after ####")
    if is_placeholder(gold):
        raise BadRowError(
            f"the answer is `{gold}`, which marks a missing value; "
            f"if it is the answer, write \\text{{{gold}}}"
        )
    if _DATE.fullmatch(gold):
        raise BadRowError(
            f"the answer is the date {gold}, perhaps a spreadsheet's idea of a fraction"
        )
    return gold


def _worked_solution(row: Row, stated: list[str], golds: list[str]) -> str | None:
    """As a reply that ends with a right answer in a box."""
    extra = nested(row.get("extra_info"))
    texts = [row.get("solution"), *stated, extra.get("answer") if isinstance(extra, dict) else None]
    for text in texts:
        if not isinstance(text, str) or text.strip() in golds:
            continue
        working = _GSM8K_MARKUP.sub("", text.replace("\r\n", "\n")).strip()
        if "\\boxed" in working and gold_answer(working) in golds:
            if not (working.startswith("\\boxed") and working.endswith("}")):
                return working
        elif working:
            return f"{working}\nThe answer is \\boxed{{{golds[0]}}}."
    return None
