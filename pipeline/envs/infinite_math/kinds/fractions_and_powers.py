"""Fractions, roots, powers and logarithms."""

from fractions import Fraction
from random import Random

from rollmill.pipeline.envs.infinite_math.draws import nonzero, proper_fraction, up_to_digits
from rollmill.pipeline.envs.infinite_math.latex import number, operand
from rollmill.pipeline.envs.infinite_math.problem import Problem, integer, ordered, rational

_SQUAREFREE = [n for n in range(2, 48) if all(n % square for square in (4, 9, 25))]


def fraction_sum(rng: Random) -> Problem:
    a, b = sorted((proper_fraction(rng, 16), proper_fraction(rng, 16)))
    return rational(f"What is ${number(a)} + {number(b)}$?", a + b)


def fraction_difference(rng: Random) -> Problem:
    a, b = proper_fraction(rng, 16) + rng.randint(0, 2), proper_fraction(rng, 16)
    return rational(f"What is ${number(a)} - {number(b)}$?", a - b)


def fraction_product(rng: Random) -> Problem:
    a, b = sorted((proper_fraction(rng, 16), proper_fraction(rng, 16)))
    return rational(rf"What is ${number(a)} \times {number(b)}$?", a * b)


def fraction_quotient(rng: Random) -> Problem:
    a, b = proper_fraction(rng, 16), proper_fraction(rng, 16)
    return rational(rf"What is ${number(a)} \div {number(b)}$?", a / b)


def lowest_terms(rng: Random) -> Problem:
    value, factor = proper_fraction(rng, 20), rng.randint(2, 15)
    top, bottom = factor * value.numerator, factor * value.denominator
    return rational(rf"Reduce $\frac{{{top}}}{{{bottom}}}$.", value)


def square_root(rng: Random) -> Problem:
    root = up_to_digits(rng, 3)
    return integer(rf"What is $\sqrt{{{root * root}}}$?", root)


def cube_root(rng: Random) -> Problem:
    root = nonzero(rng, rng.choice((12, 150)))
    return integer(rf"What is the real value of $\sqrt[3]{{{root**3}}}$?", root)


def simplest_radical(rng: Random) -> Problem:
    outside, inside = rng.randint(2, 15), rng.choice(_SQUAREFREE)
    text = (
        rf"$\sqrt{{{outside * outside * inside}}}$ equals $a\sqrt{{b}}$, where $a$ and $b$ are "
        "positive integers and $b$ is as small as possible. Find the pair."
    )
    return ordered(text, (outside, inside), "(a, b)")


def power_rules(rng: Random) -> Problem:
    value, a, b = rng.choice((-3, -2, *range(2, 10))), rng.randint(4, 15), rng.randint(2, 9)
    base, left = operand(value), rng.randint(-3, 4)
    text = rf"What is ${base}^{{{a}}} \times {base}^{{{b}}} \div {base}^{{{a + b - left}}}$?"
    return rational(text, Fraction(value) ** left)


def fraction_power(rng: Random) -> Problem:
    base, exponent = proper_fraction(rng, 15), rng.choice((-3, -2, -1, 2, 3))
    return rational(f"What is $({number(base)})^{{{exponent}}}$?", base**exponent)


def logarithm(rng: Random) -> Problem:
    root = rng.randint(2, 20)
    base_power, power = rng.randint(1, 3), nonzero(rng, 5)
    written = number(Fraction(root) ** power)
    text = f"What is the logarithm of ${written}$ to the base {root**base_power}?"
    return rational(text, Fraction(power, base_power))
