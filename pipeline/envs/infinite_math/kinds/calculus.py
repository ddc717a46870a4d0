"""Derivatives, integrals and limits."""

from collections.abc import Sequence
from fractions import Fraction
from random import Random

from rollmill.pipeline.envs.infinite_math import latex
from rollmill.pipeline.envs.infinite_math.draws import coefficients, nonzero
from rollmill.pipeline.envs.infinite_math.problem import Problem, integer, polynomial, rational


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
