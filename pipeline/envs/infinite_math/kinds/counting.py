"""Counting and probability."""

from collections import Counter
from fractions import Fraction
from math import comb, factorial, perm, prod
from random import Random

from rollmill.pipeline.envs.infinite_math.draws import integers, proper_fraction
from rollmill.pipeline.envs.infinite_math.latex import number
from rollmill.pipeline.envs.infinite_math.problem import Problem, integer, rational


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
