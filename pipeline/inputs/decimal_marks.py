"""Answers that are written with decimal commas, as `2,5` and `1.500` are in much of the world."""

import re

_NUMBER = re.compile(
    r"(?<![\d.,])(?P<whole>[1-9]\d{0,2}(?:[. \u00a0\u202f]\d{3})+(?!%)|\d++)"
    r"(?:,(?P<places>\d++))?(?![.,]?\d)",
    re.ASCII,
)
_BRACKETED_LIST = re.compile(r"(?:[(\[]|\\\{)[^;]*\d,-?\d[^;]*(?:[)\]]|\\\})")
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")


def with_decimal_points(answer: str) -> str:
    """`1.234,5 kg` is `1234.5 kg` and `(1,5; 2)` is `(1.5, 2)`, but `(1,5)` stays a pair."""
    if _BRACKETED_LIST.search(answer):
        return answer
    pointed = with_pointed_numbers(answer)
    return pointed if pointed == answer else re.sub(r"(?<!\\);", ",", pointed)


def with_pointed_numbers(text: str) -> str:
    return _NUMBER.sub(_with_point, text)


def is_ambiguous(answer: str, delimiter: str | None) -> bool:
    """Excel separates with semicolons where commas are decimal; Google Sheets does not."""
    if delimiter is None or with_decimal_points(answer) == answer:
        return False
    return delimiter == ";" or any(
        number["places"] and not _THOUSANDS.fullmatch(number[0])
        for number in _NUMBER.finditer(answer)
    )


def _with_point(number: re.Match[str]) -> str:
    whole = re.sub(r"\D", "", number["whole"])
    return f"{whole}.{number['places']}" if number["places"] else whole
