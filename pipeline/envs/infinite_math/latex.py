"""Exact values as LaTeX."""

from collections.abc import Iterable
from decimal import Context, Inexact
from fractions import Fraction


def number(value: Fraction | int) -> str:
    if value.denominator == 1:
        return str(value)
    return rf"{'-' * (value < 0)}\frac{{{abs(value.numerator)}}}{{{value.denominator}}}"


def decimal(value: Fraction) -> str:
    exact = Context(prec=50, traps=[Inexact])
    return f"{exact.divide(value.numerator, value.denominator):f}"


def operand(value: int) -> str:
    return f"({value})" if value < 0 else str(value)


def sum_of(terms: Iterable[tuple[Fraction | int, str]]) -> str:
    """Each term is a coefficient and its symbol, which is empty for a constant."""
    text = ""
    for coefficient, symbol in terms:
        if coefficient:
            sign = (" - " if coefficient < 0 else " + ") if text else "-" * (coefficient < 0)
            size = number(coefficient).removeprefix("-")
            text += sign + (symbol if symbol and size == "1" else size + symbol)
    return text or "0"


def polynomial(coefficients: Iterable[Fraction | int]) -> str:
    """The highest power comes first."""
    terms = [
        (coefficient, {0: "", 1: "x"}.get(power, f"x^{{{power}}}"))
        for power, coefficient in enumerate(reversed([*coefficients]))
    ]
    return sum_of(reversed(terms))


def complex_number(real: Fraction | int, imaginary: Fraction | int) -> str:
    return sum_of([(real, ""), (imaginary, "i")])


def listing(values: Iterable[Fraction | int]) -> str:
    return ", ".join(map(number, values))


def point(values: Iterable[Fraction | int]) -> str:
    return f"({listing(values)})"


def set_of(values: Iterable[int]) -> str:
    return rf"\{{{listing(sorted(values))}\}}"


def matrix(rows: Iterable[Iterable[int]]) -> str:
    body = r" \\ ".join(" & ".join(map(str, row)) for row in rows)
    return rf"\begin{{pmatrix}} {body} \end{{pmatrix}}"
