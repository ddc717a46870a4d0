"""Reads numbers exactly, without sympy."""

import re
from decimal import Decimal
from fractions import Fraction

GROUPED = r"[1-9]\d{0,2}(?:,\d{3})+"
_DECIMAL = re.compile(rf"[-+]?(?:(?:{GROUPED}|\d++)(?:\.\d*+)?|\.\d++)", re.ASCII)
_RATIO = re.compile(r"(-?)(?:\\frac\{([^{}]+)\}\{([^{}]+)\}|([\d.]+)/([\d.]+))")
# Longer exponents are left to a worker, which has limits.
_SCIENTIFIC = re.compile(r"([-+]?[\d.]+)(?:\\times|\\cdot|\*)10\^(?:\{([-+]?\d{1,3})\}|(\d{1,3}))")
_E_NOTATION = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+))[eE]([-+]?\d+)", re.ASCII)
_LONGEST_EXPONENT = 4
_ROUNDING_DIGITS = 6
_SPELLED = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen twenty"
)
NUMBER_WORDS = {word: str(number) for number, word in enumerate(_SPELLED.split())}


def plain_decimal(text: str) -> Decimal | None:
    return Decimal(text.replace(",", "")) if _DECIMAL.fullmatch(text) else None


def plain_number(text: str) -> Fraction | None:
    """The value of a decimal, perhaps over another or times a power of ten."""
    if (decimal := plain_decimal(text)) is not None:
        return Fraction(decimal)
    if (power := _SCIENTIFIC.fullmatch(text)) and (factor := plain_decimal(power[1])) is not None:
        return Fraction(factor) * Fraction(10) ** int(power[2] or power[3])
    if ratio := _RATIO.fullmatch(text):
        top, bottom = plain_decimal(ratio[2] or ratio[4]), plain_decimal(ratio[3] or ratio[5])
        if top is not None and bottom:
            return Fraction(top) / Fraction(bottom) * (-1 if ratio[1] else 1)
    return None


def from_e_notation(text: str) -> str:
    """`0.0042` for `4.2e-3`. Any other text is left as it is."""
    if not (number := _E_NOTATION.fullmatch(text)):
        return text
    if len(number[2].lstrip("+-0")) >= _LONGEST_EXPONENT:
        return rf"{number[1]}\times 10^{{{number[2]}}}"
    return format(Decimal(text), "f")


def rounding_allowance(text: str, other: str) -> Fraction:
    """Half the last place of a decimal that is long enough to stand for an exact value, or 0."""
    decimals = [d for d in (plain_decimal(text), plain_decimal(other)) if d is not None]
    if len(decimals) != 1:
        return Fraction(0)
    _, digits, exponent = decimals[0].as_tuple()
    places = -int(exponent)
    if min(places, len(digits)) < _ROUNDING_DIGITS:
        return Fraction(0)
    return Fraction(1, 2 * 10**places)
