r"""Rules on the form of an answer that has the right value.

The verifier compares values, so by itself it would take `\boxed{12 \times 13}` as the answer to
"What is 12 × 13?", and a policy would learn to copy the problem into the box. Where a question
states an expression that equals its gold answer, it asks for a change of form, and the answer must
have made that change (`is_copy`). Any other question takes any form, unless its prompt asks for a
fully worked-out answer (`is_worked_out`).
"""

import re
from collections import Counter
from collections.abc import Callable
from decimal import Decimal
from math import gcd

from rollmill.pipeline.scoring.math.literals import without_option
from rollmill.pipeline.scoring.math.notation import (
    as_written,
    compact,
    enclosed,
    group_end,
    split_outside,
)
from rollmill.pipeline.scoring.math.questions import Question
from rollmill.pipeline.scoring.math.structure import Shape, read
from rollmill.pipeline.scoring.math.units import quantity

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
_PLAIN_FRACTION = re.compile(
    r"frac ?\{-?(\d+) ?[a-z]?\} ?\{-?(\d+)\}|frac ?(\d)(\d)|(\d+) ?/ ?-?(\d+)"
)
_SEPARATOR = re.compile(r"\\\\|\\text ?\{ ?(?:or|and) ?\}")
_LEFT_SIDE = re.compile(r"(?:\([^()]*\)|[^,=])*+=")
_BRACKETED_NUMBER = re.compile(r"^\((-?\d+)\)(?=_|$)")  # (1011)_2
_ZERO_PART = re.compile(r"[-+] ?0 ?i|^0 ?(?=[-+].*i)")  # "a + bi" invites -4 + 0i
_LONGEST = 1000

_MOST_COMPARED = 12

_FRACTION = r"(?:\\frac\{-?(\d+)\}\{-?(\d+)\}|(\d+)/(\d+))"
# Each way to write a number, by the words that ask for it.
_NOTATIONS = {
    r"decimal|standard (?:form|notation)|integer|whole number": r"[\d.]+",
    r"repeating|recurring|decimal": r"\d*\.\d*\\(?:overline|bar|dot)\{?\d+\}?",
    r"fraction": _FRACTION,
    r"mixed": rf"\d+ ?{_FRACTION}",
    r"percent": rf"(?:[\d.]+|\d* ?{_FRACTION})%",
    r"scientific|standard form": r"[\d.]+(?:\*10\^\{?|[eE])[-+]?\d+\}?",
}
_POWER = re.compile(r"-?(?:\\frac\{1\}\{|1/)?\d+\^\{?-?\d+\}*")
_MONOMIAL = re.compile(rf"(?:[\d.]+|{_FRACTION})?(?P<variables>(?:\*?[a-z](?:\^\d+)?)*)")
_COEFFICIENT = re.compile(rf"^(?:[\d.]+|{_FRACTION})(?![\d.^!/])\*?")
_TWO_NUMBERS = re.compile(r"(?<![\d.^_])[\d.]+\*[\d.]+(?![\d.^])|[({]-?[\d.]+[-+][\d.]+[)}]")
_SIGN = r"(?<=[\w})\]!|%])[-+]"
_TOKEN = re.compile(
    rf"""(?P<ignored>\\(?:begin|end)\{{\w+\}}|\\\\)
    | (?P<quotient>\\frac|[÷/]) | (?P<sum>{_SIGN}) | (?P<power>\^)
    | (?P<number>\d+\.?\d*|\.\d+) | (?P<symbol>\\[a-zA-Z]+|[a-zA-Z!|%])""",
    re.VERBOSE,
)

_COMMANDS = r"simplif|evaluat|comput|calculat|work out|factor(?:i[sz]e)? |expand|rationali|reduce"
_PICKS_OR_COUNTS = (
    r"how (?:many|far|long|old|much(?! is))|(?:larg|great|small|bigg)e(?:r|st)(?! common| integer)"
)


def is_copy(answer: str, gold: str, question: str, equals_gold: Callable[[str], bool]) -> bool:
    """Whether an answer that equals the gold leaves the question's work undone."""
    if not question:
        return False
    given_shape, wanted_shape = read(as_written(answer)), read(as_written(gold))
    names = {compact(shape.name or "") for shape in (given_shape, wanted_shape)}
    is_equation = len(names) == 2 and "" not in names  # compared as wholes, not by right sides
    given, wanted = _form(given_shape, is_equation), _form(wanted_shape, is_equation)
    is_unsolved = is_equation and _is_solved(wanted_shape) and not _is_solved(given_shape)
    if given.is_like(wanted) and not is_unsolved:
        return False
    asked = Question(question)
    if asked.says(_PICKS_OR_COUNTS) and not asked.says(_COMMANDS):
        return False  # "Which is larger, 2^{10} or 10^3?"
    suspects = []
    for text in asked.expressions():
        if ("=" in text) != is_equation:
            continue
        stated = _form(read(text), is_equation)
        if is_unsolved or (
            not stated.is_like(wanted) and _leaves_work(given, wanted, stated, asked)
        ):
            suspects.append(((stated.parts & given.parts).total() - stated.size / 100, text))
    likeliest = sorted(suspects, reverse=True)[:_MOST_COMPARED]
    return any(equals_gold(text) for _, text in likeliest)


def is_worked_out(given: str, gold: str) -> bool:
    """It has no operation that the gold answer lacks, and its fractions are in lowest terms."""
    if len(given) > _LONGEST:
        return False
    result, allowed = _result(given), _operations(_result(gold))
    allowed["fraction"] += "." in gold
    fractions = ([int(part) for part in found if part] for found in _PLAIN_FRACTION.findall(result))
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


class _Form:
    """How a value is written, apart from order, spacing and idle brackets."""

    def __init__(self, text: str) -> None:
        self.text = text = _bare(text)
        self.terms = [_bare(t).lstrip("+-") for t in split_outside(text, _SIGN)]
        self.factors = _bracketed_sums(text)
        self.numbers: Counter[str] = Counter()
        self.parts = Counter({"factor": self.factors, "minus": text.count("-")})
        self.size = 0
        for token in _TOKEN.finditer(text):
            kind = token.lastgroup or ""
            if kind == "number":
                self.numbers[str(Decimal(token[0]).normalize())] += 1
            elif kind != "ignored":
                self.parts[token[0] if kind == "symbol" else kind] += 1
            self.size += kind in ("number", "symbol")
        self.parts += self.numbers
        self.notation = _notation(text)

    def is_like(self, other: "_Form") -> bool:
        return self.parts == other.parts and self.notation == other.notation

    @property
    def is_polynomial(self) -> bool:
        """Multiplied out, with like terms collected. A common whole number may stand before it."""
        if scaled := re.fullmatch(r"-?\d*\*?\(([^()]+)\)", self.text):
            return _Form(scaled[1]).is_polynomial
        terms = [_MONOMIAL.fullmatch(term) for term in self.terms]
        letters = [re.findall("[a-z]", t["variables"]) for t in terms if t]
        is_flat = all(terms) and all(len(each) == len(set(each)) for each in letters)
        return is_flat and not re.search(r"i\^", self.text) and not self.has_arithmetic

    @property
    def has_arithmetic(self) -> bool:
        """It has like terms, two numbers to combine, or a fraction that can be reduced."""
        kinds = [tuple(_without_coefficient(term)) for term in self.terms]
        has_like_terms = len(set(kinds)) < len(kinds)
        return (
            has_like_terms
            or bool(_TWO_NUMBERS.search(self.text))
            or not _in_lowest_terms(self.text)
        )


def _in_lowest_terms(text: str) -> bool:
    fractions = re.findall(rf"(?<![\d.^]){_FRACTION}(?![\d.^])", text)
    return all(gcd(*(int(part) for part in found if part)) == 1 for found in fractions)


def _leaves_work(given: _Form, wanted: _Form, stated: _Form, asked: Question) -> bool:
    if asked.says("factor(?!ial)|product of prime") and not wanted.notation:
        if wanted.factors:
            if given.factors < wanted.factors or len(given.terms) > len(wanted.terms):
                return True
        elif stated.notation and wanted.size == wanted.numbers.total():
            return _bases(given) != _bases(wanted)  # prime factors
    if asked.says("expand|multiply out|distribut") and given.factors > wanted.factors:
        return True
    if given.notation:
        return _keeps_notation(given, wanted, stated, asked)
    if stated.notation and not _asks_for_notation(wanted, asked):
        return False  # a number that happens to be the answer
    if given.has_arithmetic and not wanted.has_arithmetic:
        return True
    if wanted.notation and not (_POWER.fullmatch(given.text) and given.size < stated.size):
        return True
    if given.is_polynomial and not stated.is_polynomial:
        return False
    # Padding a copy cannot remove what the work would have removed, and disguising it adds length.
    if to_remove := stated.parts - wanted.parts:
        is_undone = 2 * ((given.parts - wanted.parts) & to_remove).total() >= to_remove.total()
    else:
        is_undone = bool(wanted.parts - given.parts)
    return is_undone or given.size > wanted.size + max(1, (stated.size - wanted.size - 1) // 2)


def _keeps_notation(given: _Form, wanted: _Form, stated: _Form, asked: Question) -> bool:
    """A number is a finished answer, unless the question is to write it in another way."""
    if given.notation == wanted.notation or given.numbers == wanted.numbers != stated.numbers:
        return False
    if given.notation == stated.notation and len(asked.formulas) == 1:
        return _asks_for_notation(wanted, asked) or asked.says(rf"(?:{_COMMANDS}|what is)\w* ?#")
    is_same = given.notation == stated.notation or given.numbers == stated.numbers
    return is_same and _asks_for_notation(wanted, asked)


def _asks_for_notation(wanted: _Form, asked: Question) -> bool:
    if wanted.notation:
        return asked.says(wanted.notation)
    return asked.says(r"as a power|exponential form|index form|factori[sz]")


def _is_solved(equation: Shape) -> bool:
    return any(re.fullmatch(r"[a-zA-Z](?:\(x\))?", s or "") for s in (equation.name, equation.text))


def _form(shape: Shape, with_name: bool) -> _Form:
    values = map(_amount, shape.values())
    text = f"{shape.name}={','.join(values)}" if with_name else ",".join(values)
    text = re.sub(r"\\(?:cdot|times)(?![a-zA-Z])", "*", text).replace(r"\div", "÷")
    text = compact(re.sub(r"(\\[a-zA-Z]+) (?=[a-zA-Z])", r"\1{}", text))
    text = re.sub(r"(\([^()]+\))\*?\1(?!\^)", r"\1^{2}", text)
    return _Form(re.sub(r"\^\{(\d+)\}(?!\d)", r"^\1", text))


def _amount(text: str) -> str:
    """Without its unit. The product that `5 million` stands for is not work left undone."""
    value = quantity(without_option(text), bare_letters=False).value
    return value if value in text else re.sub(r"(?<=\))\\cdot \d+$", "", value)


def _bare(text: str) -> str:
    while (group := enclosed(text)) and group[0] in ("(", "[", "{"):
        text = group[1]
    return text


def _notation(text: str) -> str | None:
    """The words that ask for it. None unless the text is one number, in lowest terms."""
    if not _in_lowest_terms(text):
        return None
    unsigned = _bare(text.lstrip("+-"))
    return next((name for name, form in _NOTATIONS.items() if re.fullmatch(form, unsigned)), None)


def _bracketed_sums(text: str) -> int:
    """How many sums are negated, multiplied or raised to a power as wholes."""
    count = 0
    for opening in re.finditer(r"[(\[]", text):
        if end := group_end(text, opening.start()):
            is_sum = len(split_outside(text[opening.end() : end - 1], _SIGN)) > 1
            before, after = text[: opening.start()][-1:], text[end : end + 1]
            count += is_sum and not (before in "+/÷,=({[" and after in "+-/÷,=)}]")
    return count


def _without_coefficient(term: str) -> list[str]:
    """The same for like terms."""
    if monomial := _MONOMIAL.fullmatch(term):
        return sorted(re.findall(r"[a-z](?:\^\d+)?", monomial["variables"]))
    return [_COEFFICIENT.sub("", term)]


def _bases(product: _Form) -> set[str]:
    return set(re.findall(r"\d+", re.sub(r"\^\d+", " ", product.text)))
