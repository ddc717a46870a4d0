"""Compares what a program printed or returned with what was expected."""

import json
import math
import re
from decimal import Decimal
from typing import Any

_INTEGER = re.compile(r"[-+]?[0-9]+")
_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


def has_decimals(output: str) -> bool:
    return "." in output and any(map(_is_decimal, output.split()))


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
