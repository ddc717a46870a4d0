"""Expressions, equations and complex numbers."""

from fractions import Fraction
from random import Random

from rollmill.pipeline.envs.infinite_math import latex
from rollmill.pipeline.envs.infinite_math.latex import complex_number
from rollmill.pipeline.envs.infinite_math.problem import (
    Problem,
    coefficients,
    integer,
    integers,
    nonzero,
    ordered,
    polynomial,
    rational,
    right_triangle,
)


def _complex(text: str, real: Fraction | int, imaginary: Fraction | int) -> Problem:
    form = "Write it as $a + bi$, with integers or fractions in lowest terms."
    return Problem(text, complex_number(real, imaginary), form)


def complex_product(rng: Random) -> Problem:
    a, b, c, d = (nonzero(rng, 15) for _ in range(4))
    text = f"Find the complex number $({complex_number(a, b)})({complex_number(c, d)})$."
    return _complex(text, a * c - b * d, a * d + b * c)


def complex_quotient(rng: Random) -> Problem:
    a, b, c, d = (nonzero(rng, 9) for _ in range(4))
    text = rf"Find the complex number $\frac{{{complex_number(a, b)}}}{{{complex_number(c, d)}}}$."
    norm = c * c + d * d
    return _complex(text, Fraction(a * c + b * d, norm), Fraction(b * c - a * d, norm))


def complex_power(rng: Random) -> Problem:
    a, b, exponent = nonzero(rng, 6), nonzero(rng, 6), rng.randint(3, 6)
    real, imaginary = 1, 0
    for _ in range(exponent):
        real, imaginary = real * a - imaginary * b, real * b + imaginary * a
    text = f"Find the complex number $({complex_number(a, b)})^{{{exponent}}}$."
    return _complex(text, real, imaginary)


def complex_modulus(rng: Random) -> Problem:
    *legs, modulus = right_triangle(rng, 6)
    real, imaginary = (leg * nonzero(rng, 1) for leg in rng.sample(legs, 2))
    text = f"What is the modulus of the complex number ${complex_number(real, imaginary)}$?"
    return integer(text, modulus)


def two_step_equation(rng: Random) -> Problem:
    a, b, x = rng.randint(2, 12), nonzero(rng, 20), rng.randint(-5, 15)
    return integer(f"Solve ${latex.polynomial([a, b])} = {a * x + b}$ for $x$.", x)


def substitution(rng: Random) -> Problem:
    (a, b, c), x = coefficients(rng, 2), nonzero(rng, 6)
    text = f"Evaluate ${latex.polynomial([a, b, c])}$ at $x = {x}$."
    return integer(text, a * x * x + b * x + c)


def like_terms(rng: Random) -> Problem:
    a, b, c, d = (nonzero(rng, 12) for _ in range(4))
    written = latex.sum_of([(a, "x"), (b, ""), (c, "x"), (d, "")])
    return polynomial(f"Simplify ${written}$.", [a + c, b + d])


def linear_equation(rng: Random) -> Problem:
    a, b, d = rng.randint(2, 9), nonzero(rng, 15), nonzero(rng, 30)
    c = rng.choice([c for c in range(-9, 10) if c not in (0, a)])
    text = f"Solve ${a}({latex.polynomial([1, b])}) = {latex.polynomial([c, d])}$ for $x$."
    return rational(text, Fraction(d - a * b, a - c))


def linear_system(rng: Random) -> Problem:
    a, b, c = (nonzero(rng, 9) for _ in range(3))
    d = rng.choice([d for d in range(-9, 10) if d and a * d != b * c])
    x, y = integers(rng, 2, -12, 12)
    first, second = (
        f"{latex.sum_of([(p, 'x'), (q, 'y')])} = {p * x + q * y}" for p, q in ((a, b), (c, d))
    )
    return ordered(f"Solve the system ${first}$ and ${second}$.", (x, y), "(x, y)")


def quadratic_roots(rng: Random) -> Problem:
    first = Fraction(nonzero(rng, 12), rng.randint(1, 4))
    second = rng.choice([root for root in range(-12, 13) if root != first])
    a = first.denominator
    written = latex.polynomial([a, -a * (first + second), a * first * second])
    return Problem(
        f"Solve ${written} = 0$ for $x$.",
        latex.listing(sorted((first, Fraction(second)))),
        "List every solution, separated by commas, as integers or fractions in lowest terms.",
    )


def parabola_vertex(rng: Random) -> Problem:
    a, x, y = nonzero(rng, 5), nonzero(rng, 9), rng.randint(-20, 20)
    written = latex.polynomial([a, -2 * a * x, a * x * x + y])
    return ordered(f"Find the vertex of the parabola $y = {written}$.", (x, y), "(x, y)")


def binomial_product(rng: Random) -> Problem:
    a, b, c, d = rng.randint(1, 6), nonzero(rng, 12), rng.randint(1, 6), nonzero(rng, 12)
    text = f"Expand $({latex.polynomial([a, b])})({latex.polynomial([c, d])})$."
    return polynomial(text, [a * c, a * d + b * c, b * d])


def inverse_function(rng: Random) -> Problem:
    a, b, c = (nonzero(rng, 9) for _ in range(3))
    d = rng.choice([d for d in range(-9, 10) if d and a * d != b * c])
    y = rng.choice([y for y in range(-9, 10) if c * y != a])
    written = rf"\frac{{{latex.polynomial([a, b])}}}{{{latex.polynomial([c, d])}}}"
    text = f"Let $f(x) = {written}$. What is the value of the inverse function of $f$ at ${y}$?"
    return rational(text, Fraction(b - d * y, c * y - a))
