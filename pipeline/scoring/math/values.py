"""Compares two single values, each perhaps with a unit or a percent sign."""

import re
from collections.abc import Callable

from rollmill.pipeline.scoring.math.labels import same_label, without_option
from rollmill.pipeline.scoring.math.notation import compact
from rollmill.pipeline.scoring.math.numerals import (
    NUMBER_WORDS,
    from_e_notation,
    plain_number,
    rounding_allowance,
)
from rollmill.pipeline.scoring.math.units import is_word, quantity

Algebra = Callable[[str, str], bool]
"""Decides whether two LaTeX expressions are equal, where nothing simpler can."""

_EULER = re.compile(r"(?<![a-zA-Z\\])e(?![a-zA-Z])|\\exp")
_LETTER = re.compile(r"(?<![a-zA-Z\\{])[a-zA-Z](?![a-zA-Z])")


def same_value(gold: str, answer: str, algebra: Algebra) -> bool:
    if compact(gold) == compact(answer):
        return True
    gold, answer = (NUMBER_WORDS.get(text.lower(), text) for text in (gold, answer))
    if (verdict := same_label(gold, answer)) is not None:
        return verdict
    gold, answer = without_option(gold), without_option(answer)
    # A gold `2 m` may be algebra, so its m is a unit only beside an answer that has one.
    wanted = quantity(gold, bare_letters=bool(quantity(answer, bare_letters=False).units))
    given = quantity(answer, bare_letters=not _LETTER.search(from_e_notation(wanted.value)))
    if wanted.units and given.units and wanted.units != given.units:
        return False
    return any(_same_amount(*pair, algebra) for pair in _readings(wanted.value, given.value))


def _readings(gold: str, answer: str) -> list[tuple[str, str]]:
    """Beside a value with no percent sign, 25% is 25 or 0.25."""
    bare = (gold.removesuffix("%").strip(), answer.removesuffix("%").strip())
    if gold.endswith("%") == answer.endswith("%"):
        return [bare]
    if gold.endswith("%"):
        return [bare, (rf"\frac{{{bare[0]}}}{{100}}", answer)]
    return [bare, (gold, rf"\frac{{{bare[1]}}}{{100}}")]


def _same_amount(gold: str, answer: str, algebra: Algebra) -> bool:
    gold, answer = _without_e_notation(gold, answer), _without_e_notation(answer, gold)
    short_gold, short_answer = compact(gold), compact(answer)
    if short_gold == short_answer:
        return True
    wanted, given = plain_number(short_gold), plain_number(short_answer)
    if wanted is not None and given is not None:
        return abs(wanted - given) <= rounding_allowance(short_gold, short_answer)
    if _has_prose(gold) or _has_prose(answer):
        return short_gold.casefold() == short_answer.casefold()
    return algebra(gold, answer)


def _without_e_notation(text: str, other: str) -> str:
    """Beside `-1+2e`, `2e-1` is twice e, less one."""
    is_sum = re.search("e[-+]", text) and _EULER.search(from_e_notation(other))
    return text if is_sum else from_e_notation(text)


def _has_prose(text: str) -> bool:
    return any(word.isalpha() and is_word(word) for word in text.split())
