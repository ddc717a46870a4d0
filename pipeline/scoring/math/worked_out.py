"""The strict rule of form, for prompts that ask for a fully worked-out answer."""

import re
from collections import Counter
from math import gcd

_DECORATION = re.compile(
    r"""\\(?:text|mathrm|mbox)\s*\{[^{}\d]*\}(?:\^\{?[23]\}?)?  # a unit
    | (?<=[a-z]{2})(?<!pi)\^\{?[23]\}?$                         # a bare unit's exponent
    | (?:\\cdot|\\times|\*)\ ?(?=\\pi|[ix]\b)                   # 3 \cdot \pi
    | (?<=\d)(?:,|\{,\})(?=\d{3})                               # 1,000
    | \^\s*\{?\\circ\}?
    | \\[,;:!$%\ ]
    | \\(?:left|right|[bB]igg?[lr]?|displaystyle|q?quad|pi|pm|degree|end|[lr]brace|rangle
         |text(?:bf|rm)?|math(?:bf|rm)|boldsymbol|boxed)(?![a-zA-Z])""",
    re.VERBOSE,
)
_OPERATION = re.compile(
    r"""(?P<fraction>\\[dtc]?frac|/)
    | (?P<bracket>[(\[]|\\begin|\\langle)
    | (?P<sum>(?<=[\w})!])\s?[-+−])
    | \\[a-zA-Z]+ | [*^!|×·⋅÷√∛²³∪∩]""",
    re.VERBOSE,
)
_FRACTION = re.compile(r"frac ?\{-?(\d+) ?[a-z]?\} ?\{-?(\d+)\}|frac ?(\d)(\d)|(\d+) ?/ ?-?(\d+)")
_SEPARATOR = re.compile(r"\\\\|\\text ?\{ ?(?:or|and) ?\}")
_LEFT_SIDE = re.compile(r"(?:\([^()]*\)|[^,=])*+=")
_BRACKETED_NUMBER = re.compile(r"^\((-?\d+)\)(?=_|$)")  # (1011)_2
_ZERO_PART = re.compile(r"[-+] ?0 ?i|^0 ?(?=[-+].*i)")  # "a + bi" invites -4 + 0i
_LONGEST = 1000


def is_worked_out(given: str, gold: str) -> bool:
    """It has no operation that the gold answer lacks, and its fractions are in lowest terms."""
    if len(given) > _LONGEST:
        return False
    result, allowed = _result(given), _operations(_result(gold))
    allowed["fraction"] += "." in gold
    fractions = ([int(part) for part in found if part] for found in _FRACTION.findall(result))
    return _operations(result) <= allowed and all(gcd(*parts) == 1 for parts in fractions)


def _result(answer: str) -> str:
    """What it finally states, without the steps and names before each `=`, or its units."""
    exact, _, rounded = " ".join(answer.split()).partition(r"\approx")
    text = _DECORATION.sub("", _SEPARATOR.sub(", ", exact or rounded))
    text = _LEFT_SIDE.sub("", text).strip()
    text = _BRACKETED_NUMBER.sub(r"\1", text)
    return _ZERO_PART.sub("", text)


def _operations(text: str) -> Counter[str]:
    found = _OPERATION.finditer(text)
    return Counter(match.lastgroup or match[0] for match in found)
