"""Turns LaTeX into sympy with latex2sympy, after rewriting what that would misread.

For worker processes only.
"""

import importlib
import inspect
import re
import sys
import traceback
from fractions import Fraction
from typing import Any

import sympy
from latex2sympy2_extended import latex2sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig

_CONVERSION = ConversionConfig(lowercase_symbols=False)
# The parser would multiply `2 3`, and drop the base of `11_2`.
_MISREAD_NUMBERS = re.compile(r"(?<![\d^_])\d+(?: \d|_)")
# It takes `x(x+1)` for a call of a function named x.
_VARIABLE_BEFORE_BRACKET = re.compile(r"(\\[a-zA-Z]+)|([a-eh-zA-Z]) ?(?=\()")
_GREEK_BEFORE_BRACKET = re.compile(r"(\\(?:pi|alpha|beta|theta|lambda|mu|omega)) ?(?=\()")
# It takes `\cos x \cdot 2` for cos(2x), and the `dx` of `cx + dx` for a differential.
_ARGUMENT_BEFORE_PRODUCT = re.compile(
    r"(\\(?:sin|cos|tan|cot|sec|csc|ln|log)(?:\^\d)?) (\w+) ?(?=\\cdot|\\times|\*)"
)
_LETTER_D = re.compile(r"(\\[a-zA-Z]+(?:\{[a-z]{3,}\})?)|d(?= ?[a-zA-Z\\])")
_CALCULUS = re.compile(r"\\int|\\frac\{d")
_E_NOTATION = re.compile(r"(?<![\d.^_])(\d+\.\d+)[eE]([-+]?\d+)(?![\d.])")
# It makes a float of a decimal.
_DECIMAL = re.compile(
    r"(?P<script>[_^] ?)?(?P<number>\d*+\.\d++(?:E[-+]?\d++)?|\d++E[-+]?\d++)(?P<percent>\\%)?"
)
# It takes a function's only argument for a factor, unless that is one number or a comma follows.
_DECIMAL_ARGUMENT = re.compile(
    r"(?<![a-zA-Z])[fg](?:[_^](?:\w|\{[^{}]*\}))* ?\([\d.]*[.E]\d+(?:\\%)?(?=\))"
)
# It adds a whole number to a rational one that follows: `2(3)` is the mixed number 5.
_TOKEN = re.compile(
    r"(?P<prefix>\\(?:frac|binom|operatorname|sqrt(?=\[))|(?<!e)\^|_)? ?"
    r"(?:(?P<opens>[(\[{])|(?P<number>\d+)|(?P<closes>[)\]}]))"
    r"|(?P<determinant>\\end\{vmatrix\})|\\(?:begin|end)\{\w+\}|\\[a-zA-Z]+|\\."
)
_PERHAPS_RATIONAL = re.compile(
    r" ?(?:[\d(\[{]|e ?\^|\\(?:frac|binom|det|[gG]amma|operatorname|begin\{vmatrix))"
)
_ONE = "(1^{1})"  # a power, to the parser, and no rational number


def parse(text: str) -> Any | None:
    """None if the text is not mathematics."""
    if _MISREAD_NUMBERS.search(text):
        return None
    text = re.sub(r"\\text\{(\w)\}", r"\1", text).replace("%", r"\%")
    text = re.sub(r"\+ ?c$", "+C", text)  # the constant of integration
    text = _E_NOTATION.sub(r"(\1\\cdot 10^{\2})", text)
    text = _VARIABLE_BEFORE_BRACKET.sub(lambda found: found[1] or rf"{found[2]}\cdot ", text)
    text = _GREEK_BEFORE_BRACKET.sub(r"\1\\cdot ", text)
    text = _ARGUMENT_BEFORE_PRODUCT.sub(r"\1(\2)", text)
    if not _CALCULUS.search(text):
        text = _LETTER_D.sub(lambda found: found[1] or "{d}", text)
    text = _DECIMAL.sub(_as_fraction, _DECIMAL_ARGUMENT.sub(r"\g<0>,", text))
    text = _without_mixed_numbers(text)
    try:
        parsed = latex2sympy(
            text,
            is_real=True,
            convert_degrees=True,
            normalization_config=None,
            conversion_config=_CONVERSION,
        )
    except (MemoryError, RecursionError, OverflowError):
        raise
    except Exception:  # the library raises plain Exception for bad syntax
        return None
    return parsed if isinstance(parsed, sympy.Basic | sympy.MatrixBase) else None


def _as_fraction(decimal: re.Match[str]) -> str:
    value = Fraction(decimal["number"]) / (100 if decimal["percent"] else 1)
    fraction = rf"\frac{{{value.numerator}}}{{{value.denominator}}}"
    return f"{decimal['script']}{{{fraction}}}" if decimal["script"] else fraction


def _without_mixed_numbers(text: str) -> str:
    """Puts a factor of one between two factors that may be rational, so that they are multiplied.

    A `\\cdot` would not do: it binds less tightly, and `1/2(3)` is a sixth.
    """
    prefixes: list[str | None] = []  # what each open bracket follows: `\frac`, `_`, or nothing

    def separated(token: re.Match[str]) -> str:
        if token["opens"]:
            prefixes.append(token["prefix"])
            return token[0]
        if token["closes"]:
            ends_factor = bool(prefixes) and prefixes.pop() is None
        else:
            ends_factor = bool(token["determinant"] or (token["number"] and not token["prefix"]))
        return token[0] + _ONE * bool(ends_factor and _PERHAPS_RATIONAL.match(text, token.end()))

    return _TOKEN.sub(separated, text)


def forbid_evaluating_text() -> None:
    """Closes sympy's one route from a string to `eval` for good, to all but whole numbers."""

    def refuse(event: str, arguments: tuple[object, ...]) -> None:
        if event != "compile":
            return
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            if frame.f_code is sympy.parse_expr.__code__ and not frame.f_locals["s"].isdecimal():
                raise ValueError("Text is never evaluated.")

    importlib.import_module("sympy.physics.units")  # `simplify` loads it, and it parses names
    sys.addaudithook(refuse)
