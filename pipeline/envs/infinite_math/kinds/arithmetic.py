"""Whole numbers, fractions, powers, percentages, interest and summaries of data."""

import statistics
from fractions import Fraction
from math import factorial, perm
from random import Random

from rollmill.pipeline.envs.infinite_math.latex import decimal, listing, number, operand
from rollmill.pipeline.envs.infinite_math.problem import (
    Problem,
    exact_decimal,
    integer,
    integers,
    nonzero,
    ordered,
    proper_fraction,
    rational,
    to_hundredths,
    up_to_digits,
)

_SQUAREFREE = [n for n in range(2, 48) if all(n % square for square in (4, 9, 25))]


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


def addition(rng: Random) -> Problem:
    a, b = sorted((up_to_digits(rng, 3), up_to_digits(rng, 3)), reverse=True)
    return integer(f"What is ${a} + {b}$?", a + b)


def subtraction(rng: Random) -> Problem:
    b, difference = up_to_digits(rng, 3), up_to_digits(rng, 3)
    return integer(f"What is ${b + difference} - {b}$?", difference)


def multiplication(rng: Random) -> Problem:
    a, b = sorted((up_to_digits(rng, 3), up_to_digits(rng, 2)), reverse=True)
    return integer(rf"What is ${a} \times {b}$?", a * b)


def division(rng: Random) -> Problem:
    divisor, quotient = up_to_digits(rng, 2), up_to_digits(rng, 2)
    return integer(rf"What is ${divisor * quotient} \div {divisor}$?", quotient)


def remainder(rng: Random) -> Problem:
    divisor = rng.randint(3, 20)
    dividend = divisor + up_to_digits(rng, 3)
    text = f"What is the remainder when {dividend} is divided by {divisor}?"
    return integer(text, dividend % divisor)


def order_of_operations(rng: Random) -> Problem:
    a, b, c, d = integers(rng, 4, 2, 12)
    if rng.random() < 0.5:
        return integer(rf"What is ${a} + {b} \times {c} - {d}$?", a + b * c - d)
    return integer(rf"What is $({a} + {b}) \times {c} - {d}$?", (a + b) * c - d)


def signed_sum(rng: Random) -> Problem:
    a, b, c = -rng.randint(1, 30), nonzero(rng, 30), nonzero(rng, 30)
    return integer(f"What is ${a} + {operand(b)} - {operand(c)}$?", a + b - c)


def decimal_sum(rng: Random) -> Problem:
    a, b = Fraction(rng.randint(1, 999), 10), Fraction(rng.randint(1, 999), 100)
    return exact_decimal(f"What is ${decimal(a)} + {decimal(b)}$?", a + b)


def square(rng: Random) -> Problem:
    base = up_to_digits(rng, 3)
    return integer(f"What is ${base}^{{2}}$?", base * base)


def factorials(rng: Random) -> Problem:
    if rng.random() < 0.3:
        a = rng.randint(3, 10)
        b = rng.randrange(a)
        return integer(f"What is ${a}! + {b}!$?", factorial(a) + factorial(b))
    n, factors = rng.randint(5, 99), rng.randint(2, 3)
    return integer(rf"What is $\frac{{{n}!}}{{{n - factors}!}}$?", perm(n, factors))


def percent_of(rng: Random) -> Problem:
    percent, whole = rng.randint(1, 99), 10 * rng.randint(1, 50)
    return exact_decimal(f"What is {percent}% of {whole}?", Fraction(percent * whole, 100))


def whole_from_percent(rng: Random) -> Problem:
    percent, whole = 5 * rng.randint(1, 19), 20 * rng.randint(1, 50)
    return integer(f"{percent}% of a number is {percent * whole // 100}. Find the number.", whole)
