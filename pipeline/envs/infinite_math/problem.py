"""A problem, and the forms in which an answer can be wanted."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fractions import Fraction
from random import Random

from rollmill.pipeline.envs.infinite_math import latex


@dataclass(frozen=True)
class Problem:
    text: str
    answer: str
    form: str
    """The sentence that says how to write the answer. A story rewrite leaves it as it is."""


Kind = Callable[[Random], Problem]


def integer(text: str, value: int) -> Problem:
    return Problem(text, str(value), "Give an integer.")


def rational(text: str, value: Fraction) -> Problem:
    return Problem(text, latex.number(value), "Give an integer or a fraction in lowest terms.")


def exact_decimal(text: str, value: Fraction) -> Problem:
    return Problem(text, latex.decimal(value), "Give the exact value, in decimal notation.")


def to_hundredths(text: str, value: Fraction) -> Problem:
    rounded = Fraction(math.floor(value * 100 + Fraction(1, 2)), 100)
    return Problem(text, latex.decimal(rounded), "Round to two decimal places, halves upward.")


def times_pi(text: str, factor: Fraction | int) -> Problem:
    answer = latex.sum_of([(factor, r"\pi")])
    return Problem(text, answer, r"Give the exact value, as a simplified multiple of $\pi$.")


def ordered(text: str, values: Iterable[Fraction | int], shape: str) -> Problem:
    form = f"Write it as ${shape}$, with integers or fractions in lowest terms."
    return Problem(text, latex.point(values), form)


def polynomial(text: str, coefficients: Iterable[Fraction | int]) -> Problem:
    form = "Give an expanded polynomial in $x$, with like terms collected."
    return Problem(text, latex.polynomial(coefficients), form)


def matrix(text: str, rows: Iterable[Iterable[int]]) -> Problem:
    return Problem(text, latex.matrix(rows), "Write one LaTeX pmatrix of integers.")
