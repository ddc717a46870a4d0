r"""Tells an answer from the question written again.

The verifier compares values, so by itself it would take `\boxed{12 \times 13}` as the answer to
"What is 12 × 13?", and a policy would learn to copy the problem into the box.
"""

import re
from collections import Counter
from math import gcd

_DECORATION = re.compile(
    r"""\\(?:text|mathrm|mbox)\s*\{[^{}\d]*\}(?:\^\{?[23]\}?)?  # a unit
    | (?<=[a-z]{2})(?<!pi)\^\{?[23]\}?$                         # a bare unit's exponent
    | \^\s*\{?\\circ\}?
    | \\\\ | \\[,;:!$%\ ]
    | \\(?:left|right|[bB]igg?[lr]?|displaystyle|q?quad|pi|degree|end|[lr]brace|rangle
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
_LONGEST = 1000


def is_worked_out(given: str, gold: str) -> bool:
    """It has no operation that the gold answer lacks, and its fractions are in lowest terms."""
    result = " ".join(re.split(r"=|\\approx", given)[-1].split())
    if len(result) > _LONGEST:
        return False
    allowed = _operations(gold)
    allowed["fraction"] += "." in gold
    # "Write it as a + bi" invites `-4 + 0i`.
    result = re.sub(r"[-+] ?0 ?i|^0 ?(?=[-+].*i)", "", _DECORATION.sub("", result))
    fractions = ([int(part) for part in found if part] for found in _FRACTION.findall(result))
    return _operations(result) <= allowed and all(gcd(*parts) == 1 for parts in fractions)


def _operations(text: str) -> Counter[str]:
    found = _OPERATION.finditer(_DECORATION.sub("", text))
    return Counter(match.lastgroup or match[0] for match in found)
