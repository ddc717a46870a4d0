"""Derivatives, integrals, limits and progressions."""

from collections.abc import Sequence
from fractions import Fraction
from random import Random

from rollmill.pipeline.envs.infinite_math import latex
from rollmill.pipeline.envs.infinite_math.latex import listing
from rollmill.pipeline.envs.infinite_math.problem import (
    Problem,
    coefficients,
    integer,
    nonzero,
    polynomial,
    proper_fraction,
    rational,
)


def arithmetic_term(rng: Random) -> Problem:
    first, step = rng.randint(-50, 50), nonzero(rng, 15)
    a, b, wanted = *sorted(rng.sample(range(2, 20), 2)), rng.randint(20, 150)
    text = (
        f"Term {a} of an arithmetic progression is ${first + (a - 1) * step}$, and term {b} is "
        f"${first + (b - 1) * step}$. What is term {wanted}?"
    )
    return integer(text, first + (wanted - 1) * step)


def arithmetic_sum(rng: Random) -> Problem:
    first, step, count = rng.randint(-50, 50), nonzero(rng, 15), rng.randint(10, 99)
    start = listing(first + place * step for place in range(3))
    text = f"An arithmetic progression starts ${start}$. Find the sum of its first {count} terms."
    return integer(text, count * (2 * first + (count - 1) * step) // 2)


def geometric_sum(rng: Random) -> Problem:
    first, ratio, count = nonzero(rng, 15), rng.choice((-4, -3, -2, 2, 3, 4)), rng.randint(6, 12)
    start = listing(first * ratio**place for place in range(3))
    text = f"A geometric progression starts ${start}$. Find the sum of its first {count} terms."
    return integer(text, first * (ratio**count - 1) // (ratio - 1))


def geometric_series(rng: Random) -> Problem:
    first, ratio = Fraction(rng.randint(1, 40)), proper_fraction(rng, 9) * nonzero(rng, 1)
    start = listing(first * ratio**place for place in range(3))
    text = f"An infinite geometric progression starts ${start}$. Find the sum of all its terms."
    return rational(text, first / (1 - ratio))


def _value(terms: Sequence[Fraction | int], x: int) -> Fraction:
    return Fraction(sum(term * x**power for power, term in enumerate(reversed(terms))))


def _derivative(terms: list[int]) -> list[int]:
    return [term * (len(terms) - 1 - place) for place, term in enumerate(terms[:-1])]


def derivative(rng: Random) -> Problem:
    terms = coefficients(rng, rng.randint(3, 5))
    text = f"Differentiate ${latex.polynomial(terms)}$ with respect to $x$."
    return polynomial(text, _derivative(terms))


def chain_rule(rng: Random) -> Problem:
    inner, power, x = coefficients(rng, 2, 4), rng.randint(2, 4), rng.randint(-2, 2)
    text = f"What is the derivative of $({latex.polynomial(inner)})^{{{power}}}$ at $x = {x}$?"
    return integer(
        text, int(power * _value(inner, x) ** (power - 1) * _value(_derivative(inner), x))
    )


def quotient_rule(rng: Random) -> Problem:
    top, bottom = coefficients(rng, 2), [rng.randint(1, 5), nonzero(rng, 9)]
    x = rng.choice([x for x in range(-4, 5) if _value(bottom, x)])
    above, below = _value(top, x), _value(bottom, x)
    written = rf"\frac{{{latex.polynomial(top)}}}{{{latex.polynomial(bottom)}}}"
    slope = (_value(_derivative(top), x) * below - above * bottom[0]) / below**2
    return rational(f"What is the derivative of ${written}$ at $x = {x}$?", slope)


def definite_integral(rng: Random) -> Problem:
    terms = coefficients(rng, rng.randint(2, 3))
    low, high = sorted(rng.sample(range(-4, 6), 2))
    primitive = [Fraction(term, len(terms) - place) for place, term in enumerate(terms)]
    primitive.append(Fraction(0))
    text = rf"Evaluate $\int_{{{low}}}^{{{high}}} ({latex.polynomial(terms)}) \, dx$."
    return rational(text, _value(primitive, high) - _value(primitive, low))


def limit(rng: Random) -> Problem:
    x, a, b = nonzero(rng, 9), rng.randint(1, 5), nonzero(rng, 9)
    c = rng.choice([c for c in range(-9, 10) if c != -x])
    top = latex.polynomial([a, b - a * x, -b * x])
    bottom = latex.polynomial([1, c - x, -c * x])
    text = rf"What is the limit of $\frac{{{top}}}{{{bottom}}}$ as $x$ tends to ${x}$?"
    return rational(text, Fraction(a * x + b, x + c))


def local_maximum(rng: Random) -> Problem:
    peak, valley = sorted(rng.sample(range(-7, 8), 2))
    terms = [2, -3 * (peak + valley), 6 * peak * valley, rng.randint(-20, 20)]
    text = f"What value does ${latex.polynomial(terms)}$ take at its local maximum?"
    return integer(text, int(_value(terms, peak)))
