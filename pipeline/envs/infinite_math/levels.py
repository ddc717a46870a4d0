"""Which kinds of problem each level has, and how a key becomes one problem."""

from random import Random

from rollmill.pipeline.envs.infinite_math.kinds import (
    algebra,
    arithmetic,
    calculus,
    complex_numbers,
    counting,
    fractions_and_powers,
    linear_algebra,
    money_and_statistics,
    number_theory,
    numerals,
    plane_geometry,
    progressions,
    sets,
    solids,
)
from rollmill.pipeline.envs.infinite_math.problem import Kind, Problem
from rollmill.pipeline.envs.splits import split_of
from rollmill.pipeline.envs.task import Split
from rollmill.pipeline.errors import InputError

_TRIES = 20_000

LEVELS: dict[int, tuple[Kind, ...]] = {
    1: (
        arithmetic.addition,
        arithmetic.subtraction,
        arithmetic.multiplication,
        arithmetic.division,
        arithmetic.remainder,
        arithmetic.order_of_operations,
        arithmetic.signed_sum,
        arithmetic.decimal_sum,
        arithmetic.square,
        arithmetic.factorials,
        arithmetic.percent_of,
        arithmetic.whole_from_percent,
        number_theory.next_prime,
        number_theory.largest_prime_factor,
    ),
    2: (
        fractions_and_powers.fraction_sum,
        fractions_and_powers.fraction_difference,
        fractions_and_powers.fraction_product,
        fractions_and_powers.fraction_quotient,
        fractions_and_powers.lowest_terms,
        fractions_and_powers.square_root,
        fractions_and_powers.cube_root,
        fractions_and_powers.simplest_radical,
        fractions_and_powers.power_rules,
        fractions_and_powers.fraction_power,
        fractions_and_powers.logarithm,
        algebra.two_step_equation,
        algebra.substitution,
        algebra.like_terms,
    ),
    3: (
        plane_geometry.third_angle,
        plane_geometry.last_polygon_angle,
        plane_geometry.hypotenuse,
        plane_geometry.rectangle_from_perimeter,
        plane_geometry.triangle_area,
        plane_geometry.area_from_sides,
        plane_geometry.trapezoid_area,
        plane_geometry.ring_area,
        plane_geometry.sector_area,
        plane_geometry.arc_length,
        plane_geometry.distance,
        plane_geometry.midpoint,
        plane_geometry.slope,
        plane_geometry.area_from_vertices,
    ),
    4: (
        number_theory.greatest_common_divisor,
        number_theory.least_common_multiple,
        number_theory.divisor_count,
        algebra.linear_equation,
        algebra.linear_system,
        algebra.quadratic_roots,
        algebra.parabola_vertex,
        algebra.binomial_product,
        money_and_statistics.simple_interest,
        money_and_statistics.compound_interest,
        money_and_statistics.successive_changes,
        money_and_statistics.mean,
        money_and_statistics.median,
        money_and_statistics.variance,
    ),
    5: (
        solids.cuboid_surface,
        solids.pyramid_volume,
        solids.cylinder_volume,
        solids.cylinder_surface,
        solids.cone_volume,
        solids.cone_surface,
        solids.shell_volume,
        linear_algebra.dot_product,
        linear_algebra.cross_product,
        linear_algebra.vector_length,
        linear_algebra.linear_combination,
        linear_algebra.determinant,
        linear_algebra.matrix_product,
        linear_algebra.eigenvalues,
    ),
    6: (
        calculus.derivative,
        calculus.chain_rule,
        calculus.quotient_rule,
        calculus.definite_integral,
        calculus.limit,
        calculus.local_maximum,
        numerals.to_base,
        numerals.from_base,
        numerals.sum_in_base,
        counting.committees,
        counting.podiums,
        counting.bead_rows,
        counting.dice_total,
        counting.urn_draw,
        counting.repeated_trials,
    ),
    7: (
        complex_numbers.complex_product,
        complex_numbers.complex_quotient,
        complex_numbers.complex_power,
        complex_numbers.complex_modulus,
        progressions.arithmetic_term,
        progressions.arithmetic_sum,
        progressions.geometric_sum,
        progressions.geometric_series,
        algebra.inverse_function,
        linear_algebra.matrix_inverse,
        number_theory.modular_inverse,
        number_theory.modular_power,
        sets.set_expression,
        sets.symmetric_difference,
        sets.union_of_multiples,
        numerals.to_roman,
        numerals.from_roman,
    ),
}


def draw_problem(kind: Kind, rng: Random, split: Split, eval_share: float) -> Problem:
    """Only the numbers are drawn again, so that both splits have the same mix of kinds."""
    for _ in range(_TRIES):
        problem = kind(rng)
        if split_of(problem.text, eval_share) == split:
            return problem
    raise InputError(
        f"No {kind.__name__} problem falls in the {split} split: move env.eval_share, which is "
        f"{eval_share}, nearer to 0.5."
    )
