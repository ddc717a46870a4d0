"""Angles, lengths and areas in the plane; volumes and surface areas."""

from fractions import Fraction
from random import Random

from rollmill.pipeline.envs.infinite_math.latex import point
from rollmill.pipeline.envs.infinite_math.problem import (
    Problem,
    integer,
    integers,
    nonzero,
    ordered,
    rational,
    right_triangle,
    times_pi,
)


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


def third_angle(rng: Random) -> Problem:
    a, b = sorted(integers(rng, 2, 10, 88))
    text = f"Two angles of a triangle are {a} and {b} degrees. How many degrees is the third?"
    return integer(text, 180 - a - b)


def last_polygon_angle(rng: Random) -> Problem:
    sides = rng.randint(4, 8)
    total = 180 * (sides - 2)
    known = [total // sides + rng.randint(-18, 18) for _ in range(sides - 1)]
    while not 0 < total - sum(known) < 180:
        known[rng.randrange(sides - 1)] = total // sides
    text = (
        f"A convex polygon has {sides} sides. All but one of its interior angles are, in degrees, "
        f"{', '.join(map(str, known))}. How many degrees is the last?"
    )
    return integer(text, total - sum(known))


def hypotenuse(rng: Random) -> Problem:
    a, b, c = right_triangle(rng, 20)
    return integer(f"A right triangle has legs {a} and {b}. How long is its hypotenuse?", c)


def rectangle_from_perimeter(rng: Random) -> Problem:
    a, b = integers(rng, 2, 2, 60)
    text = f"A rectangle has perimeter {2 * (a + b)} and a side of length {a}. What is its area?"
    return integer(text, a * b)


def triangle_area(rng: Random) -> Problem:
    base, height = integers(rng, 2, 2, 60)
    text = f"A triangle has base {base} and height {height}. What is its area?"
    return rational(text, Fraction(base * height, 2))


def area_from_sides(rng: Random) -> Problem:
    # Two right triangles, scaled to one height and joined along it, have a whole area.
    (a, b, c), (d, e, f) = right_triangle(rng, 1), right_triangle(rng, 1)
    scale = Fraction(a, d)
    height, base = a * scale.denominator, b * scale.denominator + e * scale.numerator
    x, y, z = sorted((c * scale.denominator, f * scale.numerator, base))
    grow = rng.randint(1, 3)
    text = f"A triangle has sides {grow * x}, {grow * y} and {grow * z}. What is its area?"
    return rational(text, Fraction(base * height * grow * grow, 2))


def trapezoid_area(rng: Random) -> Problem:
    (a, b), height = sorted(rng.sample(range(2, 41), 2)), rng.randint(2, 30)
    text = f"A trapezoid has parallel sides {a} and {b}, and height {height}. What is its area?"
    return rational(text, Fraction((a + b) * height, 2))


def ring_area(rng: Random) -> Problem:
    inner, outer = sorted(rng.sample(range(1, 51), 2))
    text = f"What is the area between two concentric circles of radii {inner} and {outer}?"
    return times_pi(text, outer * outer - inner * inner)


def sector_area(rng: Random) -> Problem:
    radius, angle = rng.randint(2, 30), 5 * rng.randint(2, 70)
    text = f"What is the area of a circular sector of radius {radius} and angle {angle} degrees?"
    return times_pi(text, Fraction(angle * radius * radius, 360))


def arc_length(rng: Random) -> Problem:
    radius, angle = rng.randint(2, 30), 5 * rng.randint(2, 70)
    text = f"How long is an arc of {angle} degrees on a circle of radius {radius}?"
    return times_pi(text, Fraction(angle * radius, 180))


def distance(rng: Random) -> Problem:
    (x, y), (a, b, c) = integers(rng, 2, -20, 20), right_triangle(rng, 2)
    end = (x + a * nonzero(rng, 1), y + b * nonzero(rng, 1))
    return integer(f"What is the distance between ${point((x, y))}$ and ${point(end)}$?", c)


def midpoint(rng: Random) -> Problem:
    x, y = integers(rng, 2, -20, 20)
    u, v = x + nonzero(rng, 20), y + nonzero(rng, 20)
    text = f"Find the midpoint of the segment from ${point((x, y))}$ to ${point((u, v))}$."
    return ordered(text, (Fraction(x + u, 2), Fraction(y + v, 2)), "(x, y)")


def slope(rng: Random) -> Problem:
    (x, y), run, rise = integers(rng, 2, -20, 20), nonzero(rng, 15), nonzero(rng, 15)
    start, end = point((x, y)), point((x + run, y + rise))
    text = f"What is the slope of the line through ${start}$ and ${end}$?"
    return rational(text, Fraction(rise, run))


def area_from_vertices(rng: Random) -> Problem:
    x, y = integers(rng, 2, -9, 9)
    a, b, c = (nonzero(rng, 9) for _ in range(3))
    d = rng.choice([d for d in range(-9, 10) if a * d != b * c])
    first, second, third = map(point, ((x, y), (x + a, y + b), (x + c, y + d)))
    text = f"What is the area of the triangle with vertices ${first}$, ${second}$ and ${third}$?"
    return rational(text, Fraction(abs(a * d - b * c), 2))
