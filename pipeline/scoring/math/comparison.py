"""Compares two answers shape by shape. Needs no sympy: it asks `algebra` for what is left."""

import re
from collections.abc import Sequence

from rollmill.pipeline.scoring.math.notation import compact, tidy
from rollmill.pipeline.scoring.math.structure import Shape, read
from rollmill.pipeline.scoring.math.values import Algebra, same_value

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
        return same_value(gold.text, answer.text, algebra)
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
        return same_value(gold.text, answer.text, algebra)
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
