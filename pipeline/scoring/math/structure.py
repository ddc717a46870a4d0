"""Reads the shape of a tidied answer: a list, set, tuple, interval, matrix or assignment."""

import re
from dataclasses import dataclass, replace
from itertools import product

from rollmill.pipeline.scoring.math.notation import enclosed, split_outside
from rollmill.pipeline.scoring.math.numerals import GROUPED

_SEPARATOR = r"(?:[,;] ?)?(?<![a-zA-Z\\])(?:and|or)\b|[,;]"
_THOUSANDS = re.compile(rf"(?<![\d.])(?<!\d,){GROUPED}(?!,?\d)")
_INEQUALITY = r"(<|>|\\[lgn]e(?![a-zA-Z]))"
_VARIABLE = re.compile(r"(?:[a-df-zA-Z]|\\(?!pi|infty)[a-z]+)(?:_\{?\w+\}?)?")
_EMPTY = re.compile(r"\\emptyset|(?i:(?:the )?empty set|no (?:real )?(?:solution|root)s?)")
_REALS = re.compile(r"\\mathbb ?\{?R\}?|(?i:all real(?:s| numbers))")
_PLUS_MINUS = re.compile(r"\\(pm|mp)(?![a-zA-Z])")
_MOST_SIGNS = 3
_BRACKETS = {"{": "set", r"\{": "set", r"\langle": "vector"}


@dataclass(frozen=True)
class Shape:
    kind: str
    """`value`, `list`, `set`, `union`, `vector`, `matrix`, or a pair of brackets such as `[)`."""
    text: str
    """Without the name."""
    items: tuple["Shape", ...] = ()
    name: str | None = None
    """The left side of `x = …` or `x \\in …`, or the variable of an inequality."""
    from_inequality: bool = False

    def values(self) -> list[str]:
        """The single values in it, however deep."""
        return [value for item in self.items for value in item.values()] or [self.text]


def read(text: str, thousands: bool = True) -> Shape:
    """Without `thousands`, `100,200` is two numbers."""
    text = re.sub(r"^<([^<>]+,[^<>]+)>$", r"\\langle \1\\rangle", text)
    if thousands:
        text = _without_thousands(text)
    parts = [part for part in split_outside(text, _SEPARATOR) if part]
    items = _items(parts)
    if len(items) == 1:
        return items[0]
    if items and all(item.from_inequality and item.name == items[0].name for item in items):
        return _joined(text, items)
    return Shape("list", text, items)


def _without_thousands(text: str) -> str:
    """Leaves brackets alone: `(1,250)` is a pair. Those of `1,250 (apples)` hold a unit."""
    if not re.search(r"[(\[](?![^\d,]*$)|\\\{|\\langle|^\{", text):
        return _THOUSANDS.sub(lambda found: found[0].replace(",", ""), text)
    return text


def _items(parts: list[str]) -> tuple[Shape, ...]:
    return tuple(_item(signed) for part in parts for signed in _with_each_sign(part))


def _with_each_sign(text: str) -> list[str]:
    signs = _PLUS_MINUS.findall(text)
    if not 0 < len(signs) <= _MOST_SIGNS or text.startswith((r"\{", "{")):
        return [text]
    if "mp" in signs:
        choices = [["+-"[sign == flipped] for sign in signs] for flipped in ("mp", "pm")]
    else:
        choices = [list(choice) for choice in product("+-", repeat=len(signs))]
    template = _PLUS_MINUS.sub("%s", text.replace("%", "%%"))
    return [template % tuple(choice) for choice in choices]


def _item(text: str) -> Shape:
    exact, *approximations = split_outside(text, r"\\approx")
    if approximations:
        text = f"{exact}={approximations[0]}" if _is_variable(exact) else exact
    sides = split_outside(text, r"(?<![!<>])=|\\in(?![a-zA-Z])")
    if len(sides) > 1 and all(sides):
        return replace(_item(sides[-1]), name=sides[0])
    if _EMPTY.fullmatch(text):
        return Shape("set", r"\emptyset")
    if _REALS.fullmatch(text):
        return _interval("()", r"-\infty", r"\infty")
    if len(pieces := split_outside(text, r"\\cup(?![a-zA-Z])")) > 1:
        return Shape("union", text, _items(pieces))
    return _bracketed(text) or _inequality(text) or Shape("value", text)


def _bracketed(text: str) -> Shape | None:
    if not (group := enclosed(text)):
        return None
    opening, content, closing = group
    if opening == r"\begin{pmatrix}":
        lines = [line for line in split_outside(content, r"\\\\") if line]
        rows = [Shape("vector", line, _items(split_outside(line, "&"))) for line in lines]
        return Shape("matrix", text, tuple(rows))
    if opening.startswith(r"\begin"):
        return None
    if opening == r"\{" and (rule := re.fullmatch(r"[a-z](?: ?\\in [^|:]+)? ?[|:](.+)", content)):
        integers_only = re.search(r"\\mathbb ?\{?[^R{]", content)
        return None if integers_only else read(rule[1].strip())
    if ", " in content:  # spaces mark the commas that separate
        content = _without_thousands(content)
    items = _items(split_outside(content, "[,;]")) if content else ()
    kind = _BRACKETS.get(opening, opening + closing)
    if len(items) == 1 and (opening == "{" or kind in ("()", "[]")):
        return items[0]
    if kind == "[]" and items and all(item.kind == "[]" for item in items):
        return Shape("matrix", text, tuple(replace(item, kind="vector") for item in items))
    return Shape("vector" if kind in ("()", "[]") and len(items) > 2 else kind, text, items)


def _interval(kind: str, low: str, high: str, name: str | None = None) -> Shape:
    ends = (Shape("value", low), Shape("value", high))
    return Shape(kind, f"{kind[0]}{low},{high}{kind[1]}", ends, name, from_inequality=True)


def _inequality(text: str) -> Shape | None:
    """`1 < x \\le 3` as the interval (1, 3]."""
    parts = split_outside(text, _INEQUALITY)
    if len(parts) == 3 and parts[1] == r"\ne" and _is_variable(parts[0]):
        return read(f"{parts[0]}<{parts[2]} or {parts[0]}>{parts[2]}")
    if set(parts[1::2]) <= {">", r"\ge"}:
        parts = [{">": "<", r"\ge": r"\le"}.get(part, part) for part in reversed(parts)]
    if not set(parts[1::2]) <= {"<", r"\le"}:
        return None
    if len(parts) == 3 and _is_variable(parts[0]) != _is_variable(parts[2]):
        if re.search(r"(?<![a-zA-Z\\])[a-df-zA-Z]", min(parts[::2], key=_is_variable)):
            return None  # `y < 2x` is a region
        below = _is_variable(parts[0])
        parts = [r"-\infty", "<", *parts] if below else [*parts, "<", r"\infty"]
    if len(parts) != 5 or not _is_variable(parts[2]):
        return None
    kind = "(["[parts[1] != "<"] + ")]"[parts[3] != "<"]
    return _interval(kind, parts[0], parts[4], parts[2])


def _is_variable(text: str) -> bool:
    return bool(_VARIABLE.fullmatch(text))


def _joined(text: str, ranges: tuple[Shape, ...]) -> Shape:
    """Conditions on one variable: "or" or a comma is their union, "and" their intersection."""
    name = ranges[0].name
    if not re.search(r"\band\b", text):
        union = r"\cup ".join(item.text for item in ranges)
        return Shape("union", union, ranges, name, from_inequality=True)
    return Shape("value", r"\cap ".join(item.text for item in ranges), name=name)
