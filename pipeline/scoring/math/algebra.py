"""Decides whether two expressions are equal, with sympy. For worker processes only.

Math-Verify rounds to six places and drops tiny differences, so that 1/3^80 passes for 1/3^81.
Here a difference is zero only if it shrinks as the precision grows.
"""

import random
from collections.abc import Iterator
from typing import Any

import sympy
from math_verify import verify
from sympy.core.function import AppliedUndef

from rollmill.pipeline.scoring.math.notation import compact
from rollmill.pipeline.scoring.math.numerals import rounding_allowance
from rollmill.pipeline.scoring.math.parsing import parse

_DIGITS = (30, 60)
_WORKING_DIGITS_PER_DIGIT = 30
_MAGNITUDES = (0.5, 2, 9, 40, 700, -0.5, -3, -40, -700)
_SET_DIGITS = 50
_LETTER_I = sympy.Symbol("i", real=True)


def same_expression(gold: str, answer: str) -> bool:
    wanted, given = parse(gold), parse(answer)
    if wanted is None or given is None:
        return False
    if wanted == given:
        return not wanted.has(sympy.zoo, sympy.nan)
    if isinstance(wanted, sympy.Rel) and isinstance(given, sympy.Rel):
        return _same_relation(wanted, given)
    if not all(isinstance(e, sympy.Expr | sympy.Set | sympy.MatrixBase) for e in (wanted, given)):
        return False
    wanted, given = _evaluated(wanted), _evaluated(given)
    if isinstance(wanted, sympy.Set) and isinstance(given, sympy.Set):
        return _same_set(wanted, given)
    if isinstance(wanted, sympy.MatrixBase) and isinstance(given, sympy.MatrixBase):
        return wanted.shape == given.shape and all(map(_same_scalar, wanted, given))
    if not all(isinstance(e, sympy.Expr) and not e.is_Matrix for e in (wanted, given)):
        return False
    allowance = rounding_allowance(compact(gold), compact(answer))
    if allowance and not _is_undefined(wanted - given) and (wanted - given).is_number:
        return bool(abs((wanted - given).evalf(_DIGITS[0])) <= sympy.Rational(allowance))
    return _same_scalar(wanted, given)


def _evaluated(expression: Any) -> Any:
    try:
        with_real_roots = expression.replace(_is_odd_root_of_negative, _real_root)
        return with_real_roots.xreplace({_LETTER_I: sympy.I}).doit()
    except (ValueError, TypeError, ZeroDivisionError):  # as in `5 \mod 0`: the answer's own fault
        return sympy.nan


def _is_odd_root_of_negative(part: Any) -> bool:
    if not isinstance(part, sympy.Pow) or not part.base.is_Rational or part.base >= 0:
        return False
    return bool(part.exp.is_Rational and part.exp.q % 2 and part.exp.q > 1)


def _real_root(power: Any) -> Any:
    """The cube root of -8 is -2 at school, and complex in sympy."""
    return (-1) ** power.exp.p * (-power.base) ** power.exp


def _is_undefined(value: Any) -> bool:
    return bool(value.has(sympy.nan, sympy.zoo, sympy.oo, -sympy.oo))


def _same_set(gold: Any, answer: Any) -> bool:
    """Without Math-Verify's time limit, since the worker keeps its own."""
    digits = {"float_rounding": _SET_DIGITS, "numeric_precision": _SET_DIGITS}
    return bool(verify(gold, answer, **digits, timeout_seconds=None, raise_on_error=True))


def _same_scalar(gold: Any, answer: Any) -> bool:
    if gold.has(sympy.nan, sympy.zoo) or answer.has(sympy.nan, sympy.zoo):
        return False
    if gold == answer:
        return True
    difference = gold - answer
    if difference.is_Number:
        return bool(difference == 0)
    if difference.has(AppliedUndef):
        return bool(sympy.simplify(difference) == 0)
    agreed = False
    for point in _points(difference.free_symbols):
        # Off the real domain, rules such as ln(x^2) = 2 ln x are not meant to hold.
        is_negative = any(value < 0 for value in point.values())
        if is_negative and not _is_in_domain(point, gold, answer):
            continue
        vanishes = _vanishes(difference, point)
        if vanishes is False:
            return False
        agreed = agreed or bool(vanishes)
    return agreed or bool(sympy.simplify(difference) == 0)


def _points(symbols: set[Any]) -> Iterator[dict[Any, Any]]:
    """Fixed values that are nobody's special case. Signs alternate too: |xy| is not xy."""
    rng = random.Random(0)
    ordered = sorted(symbols, key=str)
    for magnitude in _MAGNITUDES if ordered else (1,):
        point = {
            symbol: sympy.Rational(int(magnitude * rng.uniform(0.6, 1.4) * 10007), 10007)
            for symbol in ordered
        }
        yield point
        if magnitude < 0 and len(ordered) > 1:
            yield from ({**point, symbol: -point[symbol]} for symbol in ordered)


def _at(expression: Any, point: dict[Any, Any], digits: int) -> Any:
    """With floats for the variables, since exact powers of a fraction can be enormous."""
    precise = {symbol: sympy.Float(value, digits * 4) for symbol, value in point.items()}
    return expression.subs(precise).evalf(digits, maxn=digits * _WORKING_DIGITS_PER_DIGIT)


def _is_in_domain(point: dict[Any, Any], *expressions: Any) -> bool:
    parts = (part for whole in expressions for part in whole.atoms(sympy.Pow, sympy.Function))
    return all(part.has(sympy.I) or _at(part, point, 15).is_real for part in parts)


def _vanishes(difference: Any, point: dict[Any, Any]) -> bool | None:
    """Rounding noise falls with more digits, and a real difference stays. None: no value here."""
    coarse, fine = (abs(_at(difference, point, digits)) for digits in _DIGITS)
    if not (coarse.is_Number and fine.is_Number) or _is_undefined(coarse + fine):
        return None
    return bool(coarse == 0 or fine < coarse / 10**10)


def _same_relation(gold: Any, answer: Any) -> bool:
    """Equal if, with all on one side, one is a multiple of the other."""
    if gold.rel_op != answer.rel_op:
        answer = answer.reversed
    sides = (*gold.args, *answer.args)
    if gold.rel_op != answer.rel_op or not all(isinstance(side, sympy.Expr) for side in sides):
        return False
    wanted, given = _evaluated(gold.lhs - gold.rhs), _evaluated(answer.lhs - answer.rhs)
    if not wanted.free_symbols or wanted.free_symbols != given.free_symbols:
        return False
    factor = sympy.simplify(wanted / given)
    if not factor.is_number or _is_undefined(factor) or factor == 0:
        return False
    return gold.rel_op in ("==", "!=") or bool(factor.is_positive)
