"""Interest, price changes, and summaries of data."""

import statistics
from fractions import Fraction
from random import Random

from rollmill.pipeline.envs.infinite_math.draws import integers
from rollmill.pipeline.envs.infinite_math.latex import listing
from rollmill.pipeline.envs.infinite_math.problem import (
    Problem,
    exact_decimal,
    rational,
    to_hundredths,
)


def simple_interest(rng: Random) -> Problem:
    principal, rate, years = 50 * rng.randint(2, 200), rng.randint(1, 12), rng.randint(2, 10)
    text = (
        f"A deposit of {principal} dollars earns simple interest of {rate}% a year. "
        f"How many dollars of interest does it earn in {years} years?"
    )
    return exact_decimal(text, Fraction(principal * rate * years, 100))


def compound_interest(rng: Random) -> Problem:
    principal, rate, years = 100 * rng.randint(1, 100), rng.randint(2, 12), rng.randint(2, 4)
    text = (
        f"A deposit of {principal} dollars earns {rate}% a year, compounded yearly with no "
        f"rounding along the way. How many dollars is it worth after {years} years?"
    )
    return to_hundredths(text, principal * Fraction(100 + rate, 100) ** years)


def successive_changes(rng: Random) -> Problem:
    price, rise, fall = 20 * rng.randint(1, 50), 5 * rng.randint(1, 12), 5 * rng.randint(1, 12)
    text = (
        f"A price of {price} dollars rises by {rise}%, and the new price then falls by {fall}%. "
        "How many dollars is the final price?"
    )
    return exact_decimal(text, Fraction(price * (100 + rise) * (100 - fall), 100 * 100))


def mean(rng: Random) -> Problem:
    values = integers(rng, rng.randint(4, 10), 1, 99)
    text = f"What is the arithmetic mean of {listing(values)}?"
    return rational(text, Fraction(sum(values), len(values)))


def median(rng: Random) -> Problem:
    values = integers(rng, rng.randint(5, 12), 1, 99)
    text = f"What is the median of {listing(values)}?"
    return exact_decimal(text, statistics.median(map(Fraction, values)))


def variance(rng: Random) -> Problem:
    values = integers(rng, rng.randint(4, 6), 1, 20)
    text = f"What is the population variance of {listing(values)}?"
    return rational(text, statistics.pvariance([Fraction(value) for value in values]))
