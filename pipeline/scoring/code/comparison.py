"""Compares what a program printed or returned with what was expected."""

import json
import math
import re
from decimal import Decimal
from typing import Any

_CASE = (
    r"(?:(?:any|arbitrary|either|whatever|whichever) (?:letter[ -]?)?"
    r"(?:case|register|capitali[sz]ation)\b(?! (?:where|when|in which|that|of|if)\b)"
    r"|(?:upper|lower)[ -]{0,2}(?:case )?(?:or|and) (?:in )?(?:upper|lower))"
)
_IGNORED = r"(?:case[ -]?insensitive|not case[ -]?sensitive)"
_UNIMPORTANT = r"(?:does(?: not|n.t) matter|is (?:ignored|irrelevant|not important))"
_PERMISSION = re.compile(
    "|".join(
        (
            rf"\b(?:can|may|(?<!not )(?:allowed|free) to) (?:print|output)\b.{{0,100}}?{_CASE}",
            rf"\b(?:can|may) be (?:printed|output)\b.{{0,40}}?{_CASE}",
            rf"\b(?:answers?|output) (?:can|may) be (?:\w+ )?in {_CASE}",
            rf"\b(?:print|output)\b.{{0,100}}?\b(?:yes|no|letter)\W{{1,4}}(?:in )?{_CASE}",
            rf"\b(?:print|output)\b.{{0,100}}?\b(?:yes|no)\W{{0,4}}\({_IGNORED}\)",
            r"\b(?:can|may) choose the case\b.{0,40}?\b(?:each|every) letter",
            rf"\b(?:judge|checker|grader|output|answers?) (?:is|are) {_IGNORED}",
            rf"\bcase (?:of|in) (?:\w+ ){{0,4}}(?:output|answer) {_UNIMPORTANT}",
            r"(?-i:\byEs\b).{0,80}?\b(?:accepted|recogni[sz]ed as (?:a )?positive)",
        )
    ),
    re.IGNORECASE,
)
_MARKUP = re.compile(r"</?(?:span|tt|b|i|em|strong|code|var)\b[^<>]{0,80}>|\\text\w{0,2}|[*`${}]")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s|\n\s*\n|</p>")
_YES_OR_NO = re.compile(r"\b(?:yes|no)\b", re.IGNORECASE)
_ANY_WORD = re.compile(r"[A-Za-z]+")

_INTEGER = re.compile(r"[-+]?[0-9]+")
_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


def same_output(
    given: str,
    expected: str,
    tolerance: float,
    *,
    decimals: bool = False,
    any_case: re.Pattern[str] | None = None,
) -> bool:
    """Line by line and word by word. With `decimals`, 3.0 may stand for an expected 3."""
    if any_case:
        given, expected = (any_case.sub(lambda word: word[0].lower(), t) for t in (given, expected))
    given_lines, expected_lines = _lines(given), _lines(expected)
    if given_lines == expected_lines:
        return True
    is_drawing = len({len(line) - len(line.lstrip()) for line in expected_lines if line}) > 1
    if len(given_lines) != len(expected_lines) or (is_drawing and not has_decimals(expected)):
        return False
    for given_line, expected_line in zip(given_lines, expected_lines, strict=True):
        given_words, expected_words = given_line.split(), expected_line.split()
        if len(given_words) != len(expected_words) or not all(
            ours == theirs or _same_number(theirs, ours, tolerance, decimals)
            for theirs, ours in zip(given_words, expected_words, strict=True)
        ):
            return False
    return True


def same_json(given: str, expected: str, tolerance: float) -> bool:
    try:
        # int() refuses more than 4,300 digits.
        return _same_value(
            json.loads(given, parse_int=Decimal), json.loads(expected, parse_int=Decimal), tolerance
        )
    except (ValueError, RecursionError):
        return False


def has_decimals(output: str) -> bool:
    return "." in output and any(map(_is_decimal, output.split()))


def words_in_any_case(statement: str) -> re.Pattern[str] | None:
    """What the statement lets a program print in any case: nothing, yes and no, or every word."""
    plain = _MARKUP.sub("", statement)
    sentences = [" ".join(sentence.split()) for sentence in _SENTENCE_END.split(plain)]
    found = None
    for sentence, following in zip(sentences, [*sentences[1:], ""], strict=True):
        if _PERMISSION.search(sentence):
            example = following if following.lower().startswith("for example") else ""
            if not _YES_OR_NO.search(f"{sentence} {example}"):
                return _ANY_WORD
            found = _YES_OR_NO  # What follows a "YES" must still be exact.
    return found


def _lines(output: str) -> list[str]:
    unified = output.replace("\r\n", "\n").replace("\r", "\n")
    return "\n".join(line.rstrip() for line in unified.split("\n")).strip("\n").split("\n")


def _is_decimal(word: str) -> bool:
    # Without a point, "12e3" is as likely to be hexadecimal.
    return bool(_NUMBER.fullmatch(word)) and ("." in word or "e-" in word.lower())


def _same_number(given: str, expected: str, tolerance: float, decimals: bool) -> bool:
    if not _NUMBER.fullmatch(given):
        return False
    if _is_decimal(expected):
        return _close(float(given), float(expected), tolerance)
    if decimals and _INTEGER.fullmatch(expected) and _is_decimal(given):
        return abs(float(given) - float(expected)) <= tolerance
    return False


def _close(given: float, expected: float, tolerance: float) -> bool:
    close = math.isclose(given, expected, rel_tol=tolerance, abs_tol=tolerance)
    return close and math.isfinite(expected)


def _same_value(given: Any, expected: Any, tolerance: float) -> bool:
    match expected, given:
        case list(), list():
            return len(given) == len(expected) and all(
                _same_value(*pair, tolerance) for pair in zip(given, expected, strict=True)
            )
        case dict(), dict():
            return given.keys() == expected.keys() and all(
                _same_value(given[key], item, tolerance) for key, item in expected.items()
            )
        case float(), float() | Decimal():
            return str(given) == str(expected) or _close(float(given), expected, tolerance)
        case Decimal(), float():
            return math.isfinite(given) and abs(Decimal(given) - expected) <= Decimal(tolerance)
        case _:
            return type(given) is type(expected) and bool(given == expected)
