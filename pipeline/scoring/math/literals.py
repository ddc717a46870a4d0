"""Compares answers that only look like algebra: options, words, times, digits in a base.

Each rule gives None for a pair that is not of its kind.
"""

import math
import re

from rollmill.pipeline.scoring.math.notation import compact
from rollmill.pipeline.scoring.math.numerals import NUMBER_WORDS, plain_number
from rollmill.pipeline.scoring.math.units import is_monomial

_OPTION = re.compile(
    r"(?:(?i:option|choice) )?"
    r"(?:\( ?([A-Ja-e]) ?\)|([A-J])[).:]|([A-Ja-e])$)(?: (?![+*/^(]|\\cdot|\\times)(?P<rest>.+))?"
)
_ANOTHER_OPTION = re.compile(r"(?<!\S)\(?[A-J][).:](?!\S)")
_WORDS = re.compile(r"[^\W\d_]+(?:(?:[ '’]|(?<=\w\w)-(?=\w{3}))[^\W\d_]+)*")
_ONES = re.compile("II+")  # not powers of the imaginary unit
_CONSONANTS = re.compile("[b-df-hj-np-tv-z]+")
_CLOCK = re.compile(r"(\d\d?)(?::([0-5]\d))?(?:([ap])\.?m\.?)?", re.IGNORECASE)
_IN_BASE = re.compile(r"\(?([0-9A-Za-z.]+?)\)?(?:_\{?|\(?(?:in)?base)(\d\d?)[})]?")
_PREFIXED = re.compile(r"0([box])([0-9a-fA-F]+)")
_HEXADECIMAL = re.compile(r"(?=.*[A-F])[0-9A-F]+")


def same_literal(gold: str, answer: str) -> bool | None:
    gold, answer = _unmarked(gold), _unmarked(answer)
    for rule in (_same_option, _same_digits, _same_time, _same_ratio, _same_words):
        if (verdict := rule(gold, answer)) is not None:
            return verdict
    return None


def without_option(text: str) -> str:
    """`12`, of `(B) 12`."""
    option = _OPTION.fullmatch(_unmarked(text))
    return option["rest"] if option and option["rest"] and _letter(option).isupper() else text


def _unmarked(text: str) -> str:
    return re.sub(r"\\text\{(\w)\}", r"\1", text)


def _letter(option: re.Match[str]) -> str:
    return option[1] or option[2] or option[3]


def _same_option(gold: str, answer: str) -> bool | None:
    wanted, given = _OPTION.fullmatch(gold), _OPTION.fullmatch(answer)
    if not wanted or not given:
        return None
    hedged = _ANOTHER_OPTION.search(given["rest"] or "")
    return not hedged and _letter(wanted).upper() == _letter(given).upper()


def _digits_and_base(text: str) -> tuple[str, int | None]:
    text = re.sub(r"(?<=_\{)[a-z]+", lambda name: NUMBER_WORDS.get(name[0], name[0]), text)
    if prefixed := _PREFIXED.fullmatch(text):
        return prefixed[2], {"b": 2, "o": 8, "x": 16}[prefixed[1]]
    if marked := _IN_BASE.fullmatch(text):
        digits, base = marked[1], int(marked[2])
        is_variable = base != 16 and (digits.isalpha() or digits != digits.upper())  # `a_{12}`
        if not is_variable and all(d == "." or int(d, 36) < base for d in digits):
            return digits, base
    return text, None


def _same_digits(gold: str, answer: str) -> bool | None:
    if re.fullmatch(r"[01]+(?: [01]{4})+", answer):  # bits in fours
        return answer.replace(" ", "").lstrip("0") == _digits_and_base(gold)[0].lstrip("0")
    wanted, wanted_base = _digits_and_base(compact(gold))
    given, given_base = _digits_and_base(compact(answer))
    if wanted_base and given_base and wanted_base != given_base:
        return False
    if wanted_base or given_base or (_HEXADECIMAL.fullmatch(gold) and given.isalnum()):
        return wanted.upper().lstrip("0") == given.upper().replace(" ", "").lstrip("0")
    return None


def _same_time(gold: str, answer: str) -> bool | None:
    wanted, given = _CLOCK.fullmatch(compact(gold)), _CLOCK.fullmatch(compact(answer))
    if not wanted or not (wanted[2] or wanted[3]):
        return None
    if not given:  # in lowest terms, as in 25:36, the gold may be a ratio
        return None if math.gcd(int(wanted[1]), int(wanted[2] or 0)) == 1 else False
    return (wanted[2] or "00") == (given[2] or "00") and bool(_hours(wanted) & _hours(given))


def _hours(clock: re.Match[str]) -> set[int]:
    """The hours of the day that this may mean."""
    hour = int(clock[1])
    if clock[3]:
        return {hour % 12 + (12 if clock[3].lower() == "p" else 0)}
    return {hour, (hour + 12) % 24} if 1 <= hour <= 12 else {hour}


def _same_ratio(gold: str, answer: str) -> bool | None:
    """Of three or more terms. The parser reads two as a quotient."""
    if max(gold.count(":"), answer.count(":")) < 2:
        return None
    wanted, given = ([plain_number(t) for t in compact(s).split(":")] for s in (gold, answer))
    is_clock = re.fullmatch(r"\d\d?(?::[0-5]\d){2}", gold)
    if is_clock or len(wanted) != len(given) or not all(wanted + given):
        return None not in wanted and wanted == given
    return len({a / b for a, b in zip(wanted, given, strict=True) if a and b}) == 1


def _same_words(gold: str, answer: str) -> bool | None:
    """Roman numerals too: as a product, XI would equal IX."""
    if not _WORDS.fullmatch(gold) or not _WORDS.fullmatch(answer):
        return False if _ONES.fullmatch(gold) or _ONES.fullmatch(answer) else None
    wanted, given = (re.sub(r"(?i)^(?:the|an?) (?=\w\w)|\W", "", text) for text in (gold, answer))
    if len(wanted) > 1 and wanted.casefold() == given.casefold():
        return True
    is_product = is_monomial(wanted) or is_monomial(given) or _CONSONANTS.fullmatch(wanted)
    return bool(is_product) and sorted(wanted) == sorted(given)
