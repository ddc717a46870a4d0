"""Operations on sets, and the sizes of their results."""

from random import Random

from rollmill.pipeline.envs.infinite_math.latex import set_of
from rollmill.pipeline.envs.infinite_math.problem import Problem, integer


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
