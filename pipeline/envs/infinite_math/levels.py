"""Which kinds of problem each level has, and how a key becomes one problem."""

from random import Random

from rollmill.pipeline.envs.infinite_math.kinds import (
    algebra,
    arithmetic,
    calculus,
    counting,
    geometry,
    linear_algebra,
    number_theory,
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
        arithmetic.fraction_sum,
        arithmetic.fraction_difference,
        arithmetic.fraction_product,
        arithmetic.fraction_quotient,
        arithmetic.lowest_terms,
        arithmetic.square_root,
        arithmetic.cube_root,
        arithmetic.simplest_radical,
        arithmetic.power_rules,
        arithmetic.fraction_power,
        arithmetic.logarithm,
        algebra.two_step_equation,
        algebra.substitution,
        algebra.like_terms,
    ),
    3: (
        geometry.third_angle,
        geometry.last_polygon_angle,
        geometry.hypotenuse,
        geometry.rectangle_from_perimeter,
        geometry.triangle_area,
        geometry.area_from_sides,
        geometry.trapezoid_area,
        geometry.ring_area,
        geometry.sector_area,
        geometry.arc_length,
        geometry.distance,
        geometry.midpoint,
        geometry.slope,
        geometry.area_from_vertices,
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
        arithmetic.simple_interest,
        arithmetic.compound_interest,
        arithmetic.successive_changes,
        arithmetic.mean,
        arithmetic.median,
        arithmetic.variance,
    ),
    5: (
        geometry.cuboid_surface,
        geometry.pyramid_volume,
        geometry.cylinder_volume,
        geometry.cylinder_surface,
        geometry.cone_volume,
        geometry.cone_surface,
        geometry.shell_volume,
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
        number_theory.to_base,
        number_theory.from_base,
        number_theory.sum_in_base,
        counting.committees,
        counting.podiums,
        counting.bead_rows,
        counting.dice_total,
        counting.urn_draw,
        counting.repeated_trials,
    ),
    7: (
        algebra.complex_product,
        algebra.complex_quotient,
        algebra.complex_power,
        algebra.complex_modulus,
        calculus.arithmetic_term,
        calculus.arithmetic_sum,
        calculus.geometric_sum,
        calculus.geometric_series,
        algebra.inverse_function,
        linear_algebra.matrix_inverse,
        number_theory.modular_inverse,
        number_theory.modular_power,
        counting.set_expression,
        counting.symmetric_difference,
        counting.union_of_multiples,
        number_theory.to_roman,
        number_theory.from_roman,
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
