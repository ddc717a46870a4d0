"""Primes, divisors and remainders."""

import itertools
from math import gcd, isqrt, lcm, prod
from random import Random

from rollmill.pipeline.envs.infinite_math.draws import up_to_digits
from rollmill.pipeline.envs.infinite_math.problem import Problem, integer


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
