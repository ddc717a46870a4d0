"""Turns LaTeX into sympy with Math-Verify's parser, repaired. For worker processes only."""

import importlib
import re
from fractions import Fraction
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, _Latex2Sympy
from sympy.parsing import sympy_parser

_NUMBER = re.compile(r"-?[\d.]+(?:/\d+)?")
# The parser would multiply `2 3`, and drop the base of `11_2`.
_MISREAD_NUMBERS = re.compile(r"(?<![\d^_])\d+(?: \d|_)")
_CONVERSION = ConversionConfig(lowercase_symbols=False)
# The parser takes `x(x+1)` for a call of a function named x.
_VARIABLE_BEFORE_BRACKET = re.compile(r"(\\[a-zA-Z]+)|([a-eh-zA-Z]) ?(?=\()")
_GREEK_BEFORE_BRACKET = re.compile(r"(\\(?:pi|alpha|beta|theta|lambda|mu|omega)) ?(?=\()")
# It takes `\cos x \cdot 2` for cos(2x), and the `dx` of `cx + dx` for a differential.
_ARGUMENT_BEFORE_PRODUCT = re.compile(
    r"(\\(?:sin|cos|tan|cot|sec|csc|ln|log)(?:\^\d)?) (\w+) ?(?=\\cdot|\\times|\*)"
)
_LETTER_D = re.compile(r"(\\[a-zA-Z]+(?:\{[a-z]{3,}\})?)|d(?= ?[a-zA-Z\\])")
_E_NOTATION = re.compile(r"(?<![\d.^_])(\d+\.\d+)[eE]([-+]?\d+)(?![\d.])")
_CALCULUS = re.compile(r"\\int|\\frac\{d")


class _Converter(_Latex2Sympy):  # type: ignore[misc]
    def parse_number(self, text: str) -> Any:
        """Exact, where the library makes a float by way of `eval`."""
        return sympy.Rational(Fraction(text.replace(",", "")))

    def convert_postfix_list(self, arr: list[Any], i: int = 0) -> Any:
        """Multiplies, where the library takes `2(3)` for the mixed number 5."""
        if i + 1 == len(arr):
            return super().convert_postfix_list(arr, i)
        first, rest = self.convert_postfix(arr[i]), self.convert_postfix_list(arr, i + 1)
        if isinstance(first, list):
            return sympy.Derivative(rest, *first)
        if first.is_Matrix or rest.is_Matrix:
            return self.mat_mul_flat(first, rest)
        return self.mul_flat(first, rest)

    def convert_atom_expr(self, atom_expr: Any) -> Any:
        atom = super().convert_atom_expr(atom_expr)
        return atom.xreplace({sympy.Symbol("i", real=True): sympy.I})


def forbid_evaluating_text() -> None:
    """Closes sympy's one route from a string to `eval`, whatever the parser hands it."""

    def numbers_only(text: str, *_: object, **__: object) -> Any:
        if not _NUMBER.fullmatch(text):
            raise ValueError("Text is never evaluated.")
        return sympy.Rational(Fraction(text))

    importlib.import_module("sympy.physics.units")  # `simplify` loads it, and it parses names
    sympy_parser.parse_expr = numbers_only
    sympy_parser.eval_expr = numbers_only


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
    converter = _Converter(is_real=True, convert_degrees=True, config=_CONVERSION)
    try:
        parsed = converter.parse(text)
    except (MemoryError, RecursionError, OverflowError):
        raise
    except Exception:  # the library raises plain Exception for bad syntax
        return None
    return parsed if isinstance(parsed, sympy.Basic | sympy.MatrixBase) else None
