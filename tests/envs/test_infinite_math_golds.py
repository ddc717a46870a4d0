"""Solves every kind again from its text alone, by sympy or brute force, with none of its code."""

import itertools
import random
import re
from decimal import ROUND_HALF_UP, Decimal

import pytest
import sympy as sp
from sympy.parsing import sympy_parser as parser

from rollmill.pipeline.envs.infinite_math.levels import LEVELS

KINDS = {kind.__name__: kind for kinds in LEVELS.values() for kind in kinds}
R, x, y = sp.Rational, *sp.symbols("x y")
TO_PYTHON = [
    (r"\\begin\{pmatrix\}(.*?)\\end\{pmatrix\}", r"Matrix([[\1]])"),
    (r"\\\\", "], ["),
    (r"&", ","),
    (r"\\\{(.*?)\\\}", r"FiniteSet(\1)"),
    (r"\^\{(-?\d+)\}", r"**(\1)"),
    (r"\\frac\{(.*?)\}\{(.*?)\}", r"((\1)/(\2))"),
    (r"\\sqrt\[3\]\{(.*?)\}", r"real_root(\1, 3)"),
    (r"\\sqrt\{(.*?)\}", r"sqrt(\1)"),
    (r"\\times", "*"),
    (r"\\div", "/"),
    (r"\\pi", " pi"),
    (r"(?<![a-zA-Z])i\b", " I"),
]
READING = (*parser.standard_transformations, parser.implicit_multiplication, parser.rationalize)
NAMES = vars(sp).copy()


def parse(latex):
    for pattern, replacement in TO_PYTHON:
        latex = re.sub(pattern, replacement, latex)
    return parser.parse_expr(latex.strip(), global_dict=NAMES, transformations=READING)


class Text:
    def __init__(self, text):
        self.text = text
        self.n = [int(found) for found in re.findall(r"-?\d+", text)]
        self.formulas = re.findall(r"\$(.*?)\$", text)

    def __getitem__(self, place):
        """The value of a formula, or of its right-hand side."""
        return parse(self.formulas[place].split("=")[-1])

    def equation(self, place):
        left, right = map(parse, self.formulas[place].split("="))
        return left - right

    def numerals(self):
        return re.findall(r"(?:numerals?|and) ([0-9A-Z]+)", self.text)


def only(values):
    [value] = values
    return value


def count(outcomes):
    return sum(1 for _ in outcomes)


def in_base(value, base):
    return int("".join(map(str, sp.ntheory.digits(value, base)[1:])))


def roman_value(numeral):
    assert re.fullmatch("M{0,3}(CM|CD|D?C{0,3})(XC|XL|L?X{0,3})(IX|IV|V?I{0,3})", numeral)
    worths = [(1, 5, 10, 50, 100, 500, 1000)["IVXLCDM".index(letter)] for letter in numeral]
    return sum(-a if a < b else a for a, b in itertools.pairwise([*worths, 0]))


def heron(*sides):
    half = R(sum(sides), 2)
    return sp.sqrt(half * sp.prod(half - side for side in sides))


def area_under(curve, start, end):
    primitive = sp.Poly(curve, x).integrate()
    return primitive(end) - primitive(start)


def spun_volume(squared_radius, start, end):
    return sp.pi * area_under(squared_radius, start, end)


def spun_surface(radius, end):
    return 2 * sp.pi * sp.sqrt(1 + sp.diff(radius, x) ** 2) * area_under(radius, 0, end)


def compounded(principal, rate, years):
    balance = Decimal(principal)
    for _ in range(years):
        balance += balance * rate / 100
    return R(str(balance.quantize(Decimal("0.01"), ROUND_HALF_UP)))


def local_maximum(curve):
    flat = sp.roots(sp.diff(curve, x))
    return only(curve.subs(x, at) for at in flat if sp.diff(curve, x, 2).subs(x, at) < 0)


def coefficient(polynomial, power):
    return polynomial.coeff_monomial(x**power)


def urn(red, blue, draws, wanted):
    if draws == 0:
        return int(wanted == 0)
    chance = R(red, red + blue)
    if_red, if_blue = (
        urn(red - 1, blue, draws - 1, wanted - 1),
        urn(red, blue - 1, draws - 1, wanted),
    )
    return chance * if_red + (1 - chance) * if_blue


def continued(start, length, step):
    assert step(*start[:2]) == start[2]
    terms = list(start)
    while len(terms) < length:
        terms.append(step(*terms[-2:]))
    return terms


def set_expression(t):
    written = t.formulas[3].replace(r"\cup", "|").replace(r"\cap", "&").replace(r"\setminus", "-")
    return sp.FiniteSet(*eval(written, {name: set(t[i]) for i, name in enumerate("ABC")}))


def simplest_radical(t):
    outside, root = t[0].as_coeff_Mul()
    return outside, root**2


def vertex(t):
    at = only(sp.roots(sp.diff(t[0], x)))
    return at, t[0].subs(x, at)


def variance(values):
    return R(sum((a - b) ** 2 for a in values for b in values), 2 * len(values) ** 2)


AS_WRITTEN = """addition subtraction multiplication division order_of_operations signed_sum
    decimal_sum square factorials fraction_sum fraction_difference fraction_product
    fraction_quotient lowest_terms square_root cube_root power_rules fraction_power like_terms
    binomial_product matrix_product complex_product complex_power"""
ROUTES = dict.fromkeys(AS_WRITTEN.split(), lambda t: t[0].expand()) | {
    "remainder": lambda t: range(t.n[0], -1, -t.n[1])[-1],
    "percent_of": lambda t: R(t.n[0], 100) * t.n[1],
    "whole_from_percent": lambda t: t.n[1] / R(t.n[0], 100),
    "next_prime": lambda t: sp.nextprime(*t.n),
    "largest_prime_factor": lambda t: max(sp.primefactors(*t.n)),
    "simplest_radical": simplest_radical,
    "logarithm": lambda t: only(
        e for e in {R(p, q) for p in range(-6, 7) for q in (1, 2, 3)} if t.n[-1] ** e == t[0]
    ),
    "two_step_equation": lambda t: only(sp.roots(t.equation(0))),
    "substitution": lambda t: t[0].subs(x, t[1]),
    "third_angle": lambda t: 180 - sum(t.n),
    "last_polygon_angle": lambda t: 180 - (360 - sum(180 - angle for angle in t.n[1:])),
    "hypotenuse": lambda t: sp.Point(t.n).distance((0, 0)),
    "rectangle_from_perimeter": lambda t: t.n[1] * (R(t.n[0], 2) - t.n[1]),
    "triangle_area": lambda t: sp.Triangle((0, 0), (t.n[0], 0), (1, t.n[1])).area,
    "area_from_sides": lambda t: heron(*t.n),
    "trapezoid_area": lambda t: area_under(t.n[0] + x * (t.n[1] - t.n[0]) / t.n[2], 0, t.n[2]),
    "ring_area": lambda t: area_under(2 * x, *t.n) * sp.pi,
    "sector_area": lambda t: sp.rad(t.n[1]) * area_under(x, 0, t.n[0]),
    "arc_length": lambda t: sp.rad(t.n[0]) * t.n[1],
    "distance": lambda t: sp.Point(t[0]).distance(t[1]),
    "midpoint": lambda t: sp.Segment(t[0], t[1]).midpoint.args,
    "slope": lambda t: sp.Line(t[0], t[1]).slope,
    "area_from_vertices": lambda t: abs(sp.Triangle(t[0], t[1], t[2]).area),
    "greatest_common_divisor": lambda t: max(set(sp.divisors(t.n[0])) & set(sp.divisors(t.n[1]))),
    "least_common_multiple": lambda t: next(
        m for m in itertools.count(t.n[0], t.n[0]) if m % t.n[1] == m % t.n[2] == 0
    ),
    "divisor_count": lambda t: sp.divisor_count(*t.n),
    "linear_equation": lambda t: only(sp.roots(t.equation(0))),
    "linear_system": lambda t: only(sp.linsolve([t.equation(0), t.equation(1)], x, y)),
    "quadratic_roots": lambda t: tuple(sorted(sp.roots(t.equation(0)))),
    "parabola_vertex": vertex,
    "simple_interest": lambda t: sum([t.n[0] * R(t.n[1], 100)] * t.n[2]),
    "compound_interest": lambda t: compounded(*t.n),
    "successive_changes": lambda t: t.n[0] * (1 + R(t.n[1], 100)) * (1 - R(t.n[2], 100)),
    "mean": lambda t: only(sp.roots(sum(x - value for value in t.n))),
    "median": lambda t: R(sum(sorted(t.n * 2)[len(t.n) - 1 :][:2]), 2),
    "variance": lambda t: variance(t.n),
    "cuboid_surface": lambda t: sum(a * b for a, b in itertools.permutations(t.n, 2)),
    "pyramid_volume": lambda t: area_under(t.n[0] * t.n[1] * (x / t.n[2]) ** 2, 0, t.n[2]),
    "cylinder_volume": lambda t: spun_volume(t.n[0] ** 2, 0, t.n[1]),
    "cylinder_surface": lambda t: spun_surface(*t.n) + 2 * sp.Circle((0, 0), t.n[0]).area,
    "cone_volume": lambda t: spun_volume((x * R(*t.n)) ** 2, 0, t.n[1]),
    "cone_surface": lambda t: spun_surface(x * R(*t.n), t.n[1]) + sp.Circle((0, 0), t.n[0]).area,
    "shell_volume": lambda t: area_under(4 * x**2, *t.n) * sp.pi,
    "dot_product": lambda t: sp.Matrix(t[0]).dot(t[1]),
    "cross_product": lambda t: tuple(sp.Matrix(t.n[:3]).cross(sp.Matrix(t.n[3:]))),
    "vector_length": lambda t: sp.Matrix(t[0]).norm(),
    "linear_combination": lambda t: tuple(
        t[2].subs({"u": u, "v": v}) for u, v in zip(t[0], t[1], strict=True)
    ),
    "determinant": lambda t: t[0].det(),
    "eigenvalues": lambda t: tuple(sorted(t[0].eigenvals())),
    "derivative": lambda t: sp.diff(t[0], x),
    "chain_rule": lambda t: sp.diff(t[0], x).subs(x, t[1]),
    "quotient_rule": lambda t: sp.diff(t[0], x).subs(x, t[1]),
    "definite_integral": lambda t: area_under(parse(re.search(r"\(.*\)", t.text)[0]), *t.n[:2]),
    "limit": lambda t: sp.cancel(t[0]).subs(x, t[2]),
    "local_maximum": lambda t: local_maximum(t[0]),
    "to_base": lambda t: in_base(*t.n),
    "from_base": lambda t: int(only(t.numerals()), t.n[-1]),
    "sum_in_base": lambda t: in_base(sum(int(n, t.n[-1]) for n in t.numerals()), t.n[-1]),
    "committees": lambda t: sp.prod(
        count(itertools.combinations(range(t.n[i]), t.n[i + 2])) for i in (0, 1)
    ),
    "podiums": lambda t: sp.ff(*t.n),
    "bead_rows": lambda t: sp.multinomial_coefficients(3, sum(t.n))[tuple(t.n)],
    "dice_total": lambda t: coefficient(
        sp.Poly([R(1, t.n[2])] * t.n[2] + [0], x) ** t.n[0], t.n[3]
    ),
    "urn_draw": lambda t: urn(*t.n),
    "repeated_trials": lambda t: coefficient(sp.Poly([t[0], 1 - t[0]], x) ** t.n[0], t.n[-1]),
    "complex_quotient": lambda t: sp.expand_complex(t[0]),
    "complex_modulus": lambda t: abs(t[0]),
    "arithmetic_term": lambda t: sp.interpolate({t.n[0]: t[0], t.n[2]: t[1]}, t.n[4]),
    "arithmetic_sum": lambda t: sum(continued(t[0], t.n[-1], lambda a, b: 2 * b - a)),
    "geometric_sum": lambda t: sum(continued(t[0], t.n[-1], lambda a, b: b * b / a)),
    "geometric_series": lambda t: only(sp.roots(t[0][0] + x * t[0][2] / t[0][1] - x)),
    "inverse_function": lambda t: only(sp.roots(sp.numer(sp.cancel(t[0] - t[2])))),
    "matrix_inverse": lambda t: t[0].inv(),
    "modular_inverse": lambda t: next(k for k in range(t.n[2]) if k * t.n[0] % t.n[2] == 1),
    "modular_power": lambda t: t[0] % t.n[-1],
    "set_expression": set_expression,
    "symmetric_difference": lambda t: sp.FiniteSet(*(n for n in t.n if t.n.count(n) == 1)),
    "union_of_multiples": lambda t: count(
        n for n in range(1, t.n[1] + 1) if any(n % divisor == 0 for divisor in t.n[2:])
    ),
    "to_roman": lambda t: only(t.n),
    "from_roman": lambda t: roman_value(only(t.numerals())),
}


@pytest.mark.parametrize("name", KINDS)
def test_a_second_route_reaches_the_gold_answer(name):
    for seed in range(12):
        problem = KINDS[name](random.Random(seed))
        gold = roman_value(problem.answer) if name == "to_roman" else parse(problem.answer)
        assert ROUTES[name](Text(problem.text)) == gold, problem
