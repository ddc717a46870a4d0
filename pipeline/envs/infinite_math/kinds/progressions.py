"""Arithmetic and geometric progressions."""

from fractions import Fraction
from random import Random

from rollmill.pipeline.envs.infinite_math.draws import nonzero, proper_fraction
from rollmill.pipeline.envs.infinite_math.latex import listing
from rollmill.pipeline.envs.infinite_math.problem import Problem, integer, rational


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
