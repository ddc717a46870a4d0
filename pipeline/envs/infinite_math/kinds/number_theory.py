"""Primes, divisors and remainders; number bases and Roman numerals."""

import itertools
from math import gcd, isqrt, lcm, prod
from random import Random

from rollmill.pipeline.envs.infinite_math.problem import Problem, integer, up_to_digits

_DIGITS = "0123456789ABCDEF"
_ROMAN = {
    "M": 1000, "CM": 900, "D": 500, "CD": 400, "C": 100, "XC": 90, "L": 50, "XL": 40,
    "X": 10, "IX": 9, "V": 5, "IV": 4, "I": 1,
}  # fmt: skip


def _in_base(value: int, base: int) -> str:
    rest, last = divmod(value, base)
    return (_in_base(rest, base) if rest else "") + _DIGITS[last]


def _roman(value: int) -> str:
    numeral = ""
    for letters, worth in _ROMAN.items():
        times, value = divmod(value, worth)
        numeral += letters * times
    return numeral


def _digits(text: str, value: int, base: int) -> Problem:
    return Problem(text, _in_base(value, base), "Give only the digits, without the base.")


def to_base(rng: Random) -> Problem:
    value, base = rng.randint(20, 2000), rng.randint(2, 9)
    return _digits(f"Write the decimal number {value} in base {base}.", value, base)


def from_base(rng: Random) -> Problem:
    value, base = rng.randint(20, 4000), rng.choice((2, 3, 5, 7, 8, 12, 16))
    text = f"The numeral {_in_base(value, base)} is in base {base}. What is it in decimal?"
    return integer(text, value)


def sum_in_base(rng: Random) -> Problem:
    (a, b), base = sorted(rng.sample(range(20, 500), 2)), rng.randint(2, 9)
    text = (
        f"The numerals {_in_base(a, base)} and {_in_base(b, base)} are in base {base}. "
        "What is their sum, in the same base?"
    )
    return _digits(text, a + b, base)


def to_roman(rng: Random) -> Problem:
    value = rng.randint(11, 3999)
    form = "Use capital letters and the standard subtractive notation."
    return Problem(f"Write {value} in Roman numerals.", _roman(value), form)


def from_roman(rng: Random) -> Problem:
    value = rng.randint(11, 3999)
    return integer(f"Write the Roman numeral {_roman(value)} as a decimal number.", value)


def _is_prime(number: int) -> bool:
    return number > 1 and all(number % divisor for divisor in range(2, isqrt(number) + 1))


_SMALL_PRIMES = [number for number in range(50) if _is_prime(number)]


def next_prime(rng: Random) -> Problem:
    start = up_to_digits(rng, 3)
    prime = next(filter(_is_prime, itertools.count(start + 1)))
    return integer(f"What is the smallest prime greater than {start}?", prime)


def largest_prime_factor(rng: Random) -> Problem:
    factors = [*rng.choices(_SMALL_PRIMES[:5], k=rng.randint(1, 3)), rng.choice(_SMALL_PRIMES)]
    return integer(f"What is the largest prime factor of {prod(factors)}?", max(factors))


def greatest_common_divisor(rng: Random) -> Problem:
    shared = rng.randint(2, 40)
    a, b = (shared * factor for factor in sorted(rng.sample(range(2, 40), 2)))
    return integer(f"What is the greatest common divisor of {a} and {b}?", gcd(a, b))


def least_common_multiple(rng: Random) -> Problem:
    a, b, c = sorted(rng.sample(range(2, 41), 3))
    return integer(f"What is the least common multiple of {a}, {b} and {c}?", lcm(a, b, c))


def divisor_count(rng: Random) -> Problem:
    number = rng.randint(2, 60) * rng.randint(6, 60)
    pairs = sum(number % divisor == 0 for divisor in range(1, isqrt(number) + 1))
    count = 2 * pairs - (isqrt(number) ** 2 == number)
    return integer(f"How many positive divisors does {number} have?", count)


def modular_inverse(rng: Random) -> Problem:
    modulus = rng.randint(7, 150)
    a = rng.choice([a for a in range(2, modulus) if gcd(a, modulus) == 1])
    text = rf"Find the smallest positive integer $x$ with ${a}x \equiv 1 \pmod{{{modulus}}}$."
    return integer(text, pow(a, -1, modulus))


def modular_power(rng: Random) -> Problem:
    modulus = rng.choice(_SMALL_PRIMES[3:])
    base, exponent = rng.randint(2, modulus - 2), rng.randint(20, 500)
    text = f"What is the remainder when ${base}^{{{exponent}}}$ is divided by {modulus}?"
    return integer(text, pow(base, exponent, modulus))
