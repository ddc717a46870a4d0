"""Number bases and Roman numerals."""

from random import Random

from rollmill.pipeline.envs.infinite_math.problem import Problem, integer

_DIGITS = "0123456789ABCDEF"
_ROMAN = {
    "M": 1000, "CM": 900, "D": 500, "CD": 400, "C": 100, "XC": 90, "L": 50, "XL": 40,
    "X": 10, "IX": 9, "V": 5, "IV": 4, "I": 1,
}  # fmt: skip


def _in_base(value: int, base: int) -> str:
    rest, last = divmod(value, base)
    return (_in_base(rest, base) if rest else "") + _DIGITS[last]


def _roman(value: int) -> str:
    numeral = ""
    for letters, worth in _ROMAN.items():
        times, value = divmod(value, worth)
        numeral += letters * times
    return numeral


def _digits(text: str, value: int, base: int) -> Problem:
    return Problem(text, _in_base(value, base), "Give only the digits, without the base.")


def to_base(rng: Random) -> Problem:
    value, base = rng.randint(20, 2000), rng.randint(2, 9)
    return _digits(f"Write the decimal number {value} in base {base}.", value, base)


def from_base(rng: Random) -> Problem:
    value, base = rng.randint(20, 4000), rng.choice((2, 3, 5, 7, 8, 12, 16))
    text = f"The numeral {_in_base(value, base)} is in base {base}. What is it in decimal?"
    return integer(text, value)


def sum_in_base(rng: Random) -> Problem:
    (a, b), base = sorted(rng.sample(range(20, 500), 2)), rng.randint(2, 9)
    text = (
        f"The numerals {_in_base(a, base)} and {_in_base(b, base)} are in base {base}. "
        "What is their sum, in the same base?"
    )
    return _digits(text, a + b, base)


def to_roman(rng: Random) -> Problem:
    value = rng.randint(11, 3999)
    form = "Use capital letters and the standard subtractive notation."
    return Problem(f"Write {value} in Roman numerals.", _roman(value), form)


def from_roman(rng: Random) -> Problem:
    value = rng.randint(11, 3999)
    return integer(f"Write the Roman numeral {_roman(value)} as a decimal number.", value)
