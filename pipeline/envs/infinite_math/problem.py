"""A problem, the forms that its answer can take, and random numbers that many kinds need."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fractions import Fraction
from math import gcd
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


def nonzero(rng: Random, limit: int) -> int:
    return rng.choice((-1, 1)) * rng.randint(1, limit)


def integers(rng: Random, count: int, least: int, most: int) -> list[int]:
    return [rng.randint(least, most) for _ in range(count)]


def up_to_digits(rng: Random, digits: int) -> int:
    """Every length is as likely as any other, so that a weak model meets small numbers too."""
    length = rng.randint(1, digits)
    return rng.randrange(max(2, 10 ** (length - 1)), 10**length)


def proper_fraction(rng: Random, largest_denominator: int) -> Fraction:
    denominator = rng.randint(2, largest_denominator)
    return Fraction(rng.randrange(1, denominator), denominator)


def coefficients(rng: Random, degree: int, limit: int = 9) -> list[int]:
    """Of a polynomial of exactly this degree, the highest power first."""
    return [nonzero(rng, limit), *integers(rng, degree, -limit, limit)]


def right_triangle(rng: Random, largest_scale: int) -> tuple[int, int, int]:
    """Two legs and the hypotenuse, by Euclid's formula."""
    m = rng.randint(2, 9)
    n = rng.choice([n for n in range(1, m) if (m - n) % 2 and gcd(m, n) == 1])
    scale = rng.randint(1, largest_scale)
    short, long = sorted((m * m - n * n, 2 * m * n))
    return scale * short, scale * long, scale * (m * m + n * n)
