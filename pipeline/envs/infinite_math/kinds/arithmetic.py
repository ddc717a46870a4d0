"""The four operations, squares, factorials and percentages."""

from fractions import Fraction
from math import factorial, perm
from random import Random

from rollmill.pipeline.envs.infinite_math.draws import integers, nonzero, up_to_digits
from rollmill.pipeline.envs.infinite_math.latex import decimal, operand
from rollmill.pipeline.envs.infinite_math.problem import Problem, exact_decimal, integer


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
