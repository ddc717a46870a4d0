"""Volumes and surface areas."""

from fractions import Fraction
from random import Random

from rollmill.pipeline.envs.infinite_math.draws import integers, right_triangle
from rollmill.pipeline.envs.infinite_math.problem import Problem, integer, rational, times_pi


def cuboid_surface(rng: Random) -> Problem:
    a, b, c = sorted(integers(rng, 3, 2, 30))
    text = f"What is the surface area of a rectangular box with edges {a}, {b} and {c}?"
    return integer(text, 2 * (a * b + b * c + a * c))


def pyramid_volume(rng: Random) -> Problem:
    (a, b), height = sorted(integers(rng, 2, 2, 25)), rng.randint(2, 30)
    text = f"A pyramid has a {a} by {b} rectangular base and height {height}. What is its volume?"
    return rational(text, Fraction(a * b * height, 3))


def cylinder_volume(rng: Random) -> Problem:
    radius, height = integers(rng, 2, 2, 40)
    text = f"What is the volume of a cylinder of radius {radius} and height {height}?"
    return times_pi(text, radius * radius * height)


def cylinder_surface(rng: Random) -> Problem:
    radius, height = integers(rng, 2, 2, 40)
    text = (
        f"A right circular cylinder has radius {radius} and height {height}. "
        "What is its surface area, including both ends?"
    )
    return times_pi(text, 2 * radius * (radius + height))


def cone_volume(rng: Random) -> Problem:
    radius, height = integers(rng, 2, 2, 40)
    text = f"What is the volume of a cone of radius {radius} and height {height}?"
    return times_pi(text, Fraction(radius * radius * height, 3))


def cone_surface(rng: Random) -> Problem:
    *legs, slant = right_triangle(rng, 10)
    radius, height = rng.sample(legs, 2)
    text = (
        f"A right circular cone has radius {radius} and height {height}. "
        "What is its surface area, including the base?"
    )
    return times_pi(text, radius * (radius + slant))


def shell_volume(rng: Random) -> Problem:
    inner, outer = sorted(rng.sample(range(1, 31), 2))
    text = f"What is the volume between two concentric spheres of radii {inner} and {outer}?"
    return times_pi(text, Fraction(4 * (outer**3 - inner**3), 3))
