"""Random numbers of the shapes that many kinds of problem need."""

from fractions import Fraction
from math import gcd
from random import Random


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
