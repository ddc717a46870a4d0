"""Counting, probability and operations on sets."""

from collections import Counter
from fractions import Fraction
from math import comb, factorial, perm, prod
from random import Random

from rollmill.pipeline.envs.infinite_math.latex import number, set_of
from rollmill.pipeline.envs.infinite_math.problem import (
    Problem,
    integer,
    integers,
    proper_fraction,
    rational,
)


def _three_sets(rng: Random) -> list[set[int]]:
    """Each region of their Venn diagram has a member, so that no answer is empty."""
    members = rng.sample(range(1, 40), rng.randint(9, 14))
    regions = [*range(1, 8), *(rng.randint(1, 7) for _ in members[7:])]
    placed = list(zip(members, regions, strict=True))
    return [{member for member, region in placed if region >> bit & 1} for bit in range(3)]


def _set(text: str, members: set[int]) -> Problem:
    return Problem(text, set_of(members), "List its members in braces, separated by commas.")


def set_expression(rng: Random) -> Problem:
    a, b, c = _three_sets(rng)
    written, members = rng.choice(
        [
            (r"(A \cup B) \cap C", (a | b) & c),
            (r"(A \cap B) \cup C", (a & b) | c),
            (r"(A \cup B) \setminus C", (a | b) - c),
            (r"A \setminus (B \cap C)", a - (b & c)),
        ]
    )
    text = f"Let $A = {set_of(a)}$, $B = {set_of(b)}$ and $C = {set_of(c)}$. Find ${written}$."
    return _set(text, members)


def symmetric_difference(rng: Random) -> Problem:
    a, b, _ = _three_sets(rng)
    return _set(f"Find the symmetric difference of ${set_of(a)}$ and ${set_of(b)}$.", a ^ b)


def union_of_multiples(rng: Random) -> Problem:
    last, (a, b, c) = rng.randint(100, 999), sorted(rng.sample((2, 3, 5, 7, 11, 13), 3))
    text = f"How many integers from 1 to {last} inclusive are divisible by {a}, {b} or {c}?"
    singles = last // a + last // b + last // c
    pairs = last // (a * b) + last // (a * c) + last // (b * c)
    return integer(text, singles - pairs + last // (a * b * c))


def committees(rng: Random) -> Problem:
    (teachers, students), (a, b) = integers(rng, 2, 5, 14), integers(rng, 2, 2, 4)
    text = (
        f"From {teachers} teachers and {students} students, how many different committees of "
        f"{a} teachers and {b} students can be chosen?"
    )
    return integer(text, comb(teachers, a) * comb(students, b))


def podiums(rng: Random) -> Problem:
    runners, places = rng.randint(7, 80), rng.randint(2, 6)
    text = (
        f"{runners} runners finish a race with no ties. "
        f"In how many ways can the first {places} places be filled?"
    )
    return integer(text, perm(runners, places))


def bead_rows(rng: Random) -> Problem:
    red, green, blue = counts = integers(rng, 3, 2, 8)
    text = (
        f"How many different left-to-right rows can be made with all of {red} red, {green} green "
        f"and {blue} blue beads, if beads of one color are identical?"
    )
    return integer(text, factorial(sum(counts)) // prod(map(factorial, counts)))


def dice_total(rng: Random) -> Problem:
    dice, faces = rng.randint(2, 4), rng.choice((4, 6, 8, 10, 12, 20))
    total = rng.randint(dice + 1, dice * faces - 1)
    ways = Counter({0: 1})
    for _ in range(dice):
        ways = Counter(
            {s: sum(ways[s - face] for face in range(1, faces + 1)) for s in range(total + 1)}
        )
    text = (
        f"{dice} fair dice, each with faces numbered 1 to {faces}, are rolled. "
        f"What is the probability that their total is {total}?"
    )
    return rational(text, Fraction(ways[total], faces**dice))


def urn_draw(rng: Random) -> Problem:
    (red, blue), drawn = integers(rng, 2, 4, 12), rng.randint(2, 4)
    wanted = rng.randint(1, drawn)
    text = (
        f"A bag holds {red} red and {blue} blue balls, and {drawn} are drawn at random without "
        f"replacement. What is the probability that the number of red ones is exactly {wanted}?"
    )
    ways = comb(red, wanted) * comb(blue, drawn - wanted)
    return rational(text, Fraction(ways, comb(red + blue, drawn)))


def repeated_trials(rng: Random) -> Problem:
    chance, trials = proper_fraction(rng, 9), rng.randint(3, 7)
    wins = rng.randrange(1, trials)
    text = (
        f"Each of {trials} independent trials succeeds with probability ${number(chance)}$. "
        f"What is the probability that the number of successes is exactly {wins}?"
    )
    return rational(text, comb(trials, wins) * chance**wins * (1 - chance) ** (trials - wins))
