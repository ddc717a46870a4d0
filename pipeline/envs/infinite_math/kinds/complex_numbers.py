"""Arithmetic with complex numbers."""

from fractions import Fraction
from random import Random

from rollmill.pipeline.envs.infinite_math.draws import nonzero, right_triangle
from rollmill.pipeline.envs.infinite_math.latex import complex_number
from rollmill.pipeline.envs.infinite_math.problem import Problem, integer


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
