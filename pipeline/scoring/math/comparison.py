"""Compares two answers shape by shape, then value by value. What needs sympy goes to `algebra`."""

import re
from collections.abc import Callable, Sequence

from rollmill.pipeline.scoring.math.literals import same_literal, without_option
from rollmill.pipeline.scoring.math.notation import compact, tidy
from rollmill.pipeline.scoring.math.numerals import (
    NUMBER_WORDS,
    from_e_notation,
    plain_number,
    rounding_allowance,
)
from rollmill.pipeline.scoring.math.structure import Shape, read
from rollmill.pipeline.scoring.math.units import is_word, quantity

Algebra = Callable[[str, str], bool]
"""Decides whether two LaTeX expressions are equal, where nothing simpler can."""

_EULER = re.compile(r"(?<![a-zA-Z\\])e(?![a-zA-Z])|\\exp")
_LETTER = re.compile(r"(?<![a-zA-Z\\{])[a-zA-Z](?![a-zA-Z])")

_UNORDERED = ("list", "set")
_SEQUENCES = ("()", "[]", "vector")
_COMPUTED = re.compile(r"\\(?:cup|cap|setminus|begin\{pmatrix)")
_NAME = re.compile(r"(?:\\?[a-zA-Z])++'*(?:_\{?\w+\}?)?(?:\^\{-1\})?(?:\([^()]*\))?")
_NAMES = re.compile(r"\((?:[a-z](?:_\d)?,?)+\)")
_INDEX = re.compile(r"[_^](?:\{[^{}]*\}|\w)|(?<=[a-zA-Z'}])\([^()]*\)")


def equivalent(gold: str, answer: str, algebra: Algebra) -> bool:
    gold, answer = tidy(gold), tidy(answer)
    if not answer:
        return False
    if compact(gold) == compact(answer):
        return True
    wanted = read(gold)
    if _same(wanted, read(answer), algebra):
        return True
    return len(wanted.items) > 1 and _same(wanted, read(answer, thousands=False), algebra)


def _same(gold: Shape, answer: Shape, algebra: Algebra) -> bool:
    if gold.name and answer.name and compact(gold.name) != compact(answer.name):
        return _same_equation(gold, answer, algebra)
    if gold.name and not answer.name and not _is_name(gold.name):
        return False  # `2x + y = 1` is not answered by 1
    if answer.name and not gold.name and not _is_asked_for(answer.name):
        is_identity = gold.kind == "value" and algebra(gold.text, answer.name)
        if not is_identity:  # as `x^2 - 1 = (x - 1)(x + 1)` is
            return False
    if gold.kind == answer.kind == "value":
        return _same_value(gold.text, answer.text, algebra)
    if _same_items(gold, answer, algebra):
        return True
    if gold.kind == answer.kind == "matrix" or "list" in (gold.kind, answer.kind):
        return False
    return bool(_COMPUTED.search(gold.text + answer.text)) and algebra(gold.text, answer.text)


def _is_name(text: str) -> bool:
    return bool(_NAME.fullmatch(compact(text)) or _NAMES.fullmatch(compact(text)))


def _is_asked_for(left: str) -> bool:
    """`m + n = 17` and `8 + 9 = 17` state a result. `2x = 17` is an equation still to solve."""
    has_variable = re.search(r"(?<![a-zA-Z\\])[a-zA-Z]", left)
    return not has_variable or not re.search(r"\d", _INDEX.sub("", left))


def _same_equation(gold: Shape, answer: Shape, algebra: Algebra) -> bool:
    assert gold.name and answer.name
    if gold.kind != "value" or answer.kind != "value":
        return False
    names = {compact(gold.name), compact(answer.name)}
    if "y" in names and any(re.fullmatch(r"[fgh]\(x\)", name) for name in names):
        return _same_value(gold.text, answer.text, algebra)
    return algebra(f"{gold.name}={gold.text}", f"{answer.name}={answer.text}")


def _same_items(gold: Shape, answer: Shape, algebra: Algebra) -> bool:
    kinds = {gold.kind, answer.kind}
    if gold.kind == "set" and answer.kind not in _UNORDERED:
        return _in_order(gold.items, [answer], algebra)
    if answer.kind == "set" and gold.kind not in _UNORDERED:
        return _in_order([gold], answer.items, algebra)
    if kinds <= {*_UNORDERED} or kinds == {"union"}:
        if _names_differ(gold.items) and not any(item.name for item in answer.items):
            return _in_order(gold.items, answer.items, algebra)
        return _in_any_order(gold.items, answer.items, algebra)
    if len(kinds) == 1:
        return _in_order(gold.items, answer.items, algebra)
    if gold.from_inequality or answer.from_inequality or kinds == {"()", "[]"}:
        return False
    wanted, given = _sequence(gold), _sequence(answer)
    return bool(wanted) and _in_order(wanted, given, algebra)


def _names_differ(items: Sequence[Shape]) -> bool:
    return len({item.name for item in items if item.name}) > 1


def _sequence(shape: Shape) -> Sequence[Shape]:
    """The entries of whatever can be a point or a vector. Empty for other shapes."""
    if shape.kind == "matrix":
        is_vector = len(shape.items) == 1 or all(len(row.items) == 1 for row in shape.items)
        return [entry for row in shape.items for entry in row.items] if is_vector else []
    if shape.kind == "list":
        names = [item.name or "" for item in shape.items]
        if len(set(names)) == len(names) and set(names) <= set("xyz"):
            return sorted(shape.items, key=lambda item: item.name or "")
        is_roots = any(names) and not _names_differ(shape.items)  # `x = 1 or x = 2`
        return [] if is_roots else shape.items
    return shape.items if shape.kind in _SEQUENCES else []


def _in_order(gold: Sequence[Shape], answer: Sequence[Shape], algebra: Algebra) -> bool:
    return len(gold) == len(answer) and all(
        _same(wanted, given, algebra) for wanted, given in zip(gold, answer, strict=True)
    )


def _in_any_order(gold: Sequence[Shape], answer: Sequence[Shape], algebra: Algebra) -> bool:
    if len(gold) != len(answer):
        return False
    unmatched = list(answer)
    for wanted in gold:
        match = next((given for given in unmatched if _same(wanted, given, algebra)), None)
        if match is None:
            return False
        unmatched.remove(match)
    return True


def _same_value(gold: str, answer: str, algebra: Algebra) -> bool:
    if compact(gold) == compact(answer):
        return True
    gold, answer = (NUMBER_WORDS.get(text.lower(), text) for text in (gold, answer))
    if (verdict := same_literal(gold, answer)) is not None:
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
