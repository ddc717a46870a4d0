"""Vectors and matrices."""

from random import Random

from rollmill.pipeline.envs.infinite_math import latex
from rollmill.pipeline.envs.infinite_math.problem import (
    Problem,
    integer,
    integers,
    matrix,
    nonzero,
    ordered,
)


def _draw_matrix(rng: Random, rows: int, columns: int) -> list[list[int]]:
    return [integers(rng, columns, -9, 9) for _ in range(rows)]


def _dot(u: list[int], v: list[int]) -> int:
    return sum(a * b for a, b in zip(u, v, strict=True))


def _cross(u: list[int], v: list[int]) -> list[int]:
    return [u[i - 2] * v[i - 1] - u[i - 1] * v[i - 2] for i in range(3)]


def dot_product(rng: Random) -> Problem:
    u, v = _draw_matrix(rng, 2, rng.randint(3, 5))
    text = f"What is the dot product of ${latex.point(u)}$ and ${latex.point(v)}$?"
    return integer(text, _dot(u, v))


def cross_product(rng: Random) -> Problem:
    u, v = _draw_matrix(rng, 2, 3)
    text = rf"Find the cross product ${latex.point(u)} \times {latex.point(v)}$."
    return ordered(text, _cross(u, v), "(x, y, z)")


def vector_length(rng: Random) -> Problem:
    # Lebesgue's identity gives three integers whose squares add up to a square.
    m, n, p, q = rng.randint(1, 5), rng.randint(0, 4), nonzero(rng, 4), nonzero(rng, 4)
    vector = [m * m + n * n - p * p - q * q, 2 * (m * q + n * p), 2 * (n * q - m * p)]
    rng.shuffle(vector)
    text = f"What is the Euclidean length of the vector ${latex.point(vector)}$?"
    return integer(text, m * m + n * n + p * p + q * q)


def linear_combination(rng: Random) -> Problem:
    (u, v), a, b = _draw_matrix(rng, 2, 3), rng.randint(2, 9), nonzero(rng, 9)
    combination = latex.sum_of([(a, "u"), (b, "v")])
    text = f"Let $u = {latex.point(u)}$ and $v = {latex.point(v)}$. Find ${combination}$."
    return ordered(text, (a * x + b * y for x, y in zip(u, v, strict=True)), "(x, y, z)")


def determinant(rng: Random) -> Problem:
    rows = _draw_matrix(rng, 3, 3)
    text = f"What is the determinant of ${latex.matrix(rows)}$?"
    return integer(text, _dot(rows[0], _cross(rows[1], rows[2])))


def matrix_product(rng: Random) -> Problem:
    inner = rng.randint(2, 3)
    rows, columns = _draw_matrix(rng, 2, inner), _draw_matrix(rng, 2, inner)
    text = f"Find the product ${latex.matrix(rows)} {latex.matrix(zip(*columns, strict=True))}$."
    return matrix(text, [[_dot(row, column) for column in columns] for row in rows])


def matrix_inverse(rng: Random) -> Problem:
    # Adding one row to another keeps the determinant at 1, so the inverse is whole too.
    size = rng.randint(2, 3)
    rows = [[int(i == j) for j in range(size)] for i in range(size)]
    inverse = [row.copy() for row in rows]
    for step in range(2 * size):
        target, factor = step % size, nonzero(rng, 3)
        source = (target + rng.randrange(1, size)) % size
        rows[target] = [a + factor * b for a, b in zip(rows[target], rows[source], strict=True)]
        for row in inverse:
            row[source] -= factor * row[target]
    return matrix(f"Find the inverse of ${latex.matrix(rows)}$.", inverse)


def eigenvalues(rng: Random) -> Problem:
    low, high = sorted(rng.sample(range(-9, 10), 2))
    a = rng.choice([a for a in range(-9, 10) if a not in (low, high)])
    d = low + high - a
    off_diagonal = a * d - low * high
    b = rng.choice([b for b in range(-9, 10) if b and off_diagonal % b == 0])
    return Problem(
        f"Find the eigenvalues of ${latex.matrix([[a, b], [off_diagonal // b, d]])}$.",
        latex.listing((low, high)),
        "List them as integers, separated by commas.",
    )
