"""Finds the expressions that a question may ask about, in symbols or in words."""

import re
from collections.abc import Iterator
from typing import TypeVar

from rollmill.pipeline.scoring.math.notation import as_written, split_outside
from rollmill.pipeline.scoring.math.units import is_monomial

T = TypeVar("T")

_LONGEST_FORMULA = 2000
_LONGEST_QUESTION = 20_000
_MOST_TERMS = 20
_MOST_BRACKETS = 150  # reading them recurses

_DELIMITED = re.compile(
    r"""\$\$(?P<a>[^$]+)\$\$ | (?<!\\)\$(?P<b>(?:\\.|[^$\\])++)\$(?!\d)
    | \\\[(?P<c>.{1,2000}?)\\\] | \\\((?P<d>.{1,2000}?)\\\)
    | \\begin\{(?:align|equation|gather|eqnarray)\*?\}(?P<e>.{1,2000}?)
      \\end\{(?:al|eq|ga)\w+\*?\}""",
    re.VERBOSE | re.DOTALL,
)
_PROSE = re.compile(
    r"""(?P<command>\\(?:begin|end|operatorname)\{\w+\}|\\[a-zA-Z]+|\\[,;:!])
    | (?<![a-zA-Z])(?P<word>[a-zA-Z]{2,}+(?:'[a-z]+)?|a(?=[ ][a-z]{3}))
    | [\u0400-\u04ff\u3000-\u9fff\uac00-\ud7af，：？；]+ | [?\n] | (?<!\.)[.:;](?=\s|$)""",
    re.VERBOSE,
)
_FUNCTION = re.compile(r"sqrt|pi|(?:arc)?(?:sin|cos|tan)h?|cot|sec|csc|ln|log|exp|gcd|lcm|d[txy]")
_REMARK = re.compile(r"\\text\w* ?\{[^{}]*[a-z]{2}[^{}]*\}|\\q?quad")
_LABEL = re.compile(r"^(?:\(?[a-z]\)|\d+\)) +(?=[\w\\])")
_ALIGNMENT = re.compile(r"\\(?:begin|end)\{(?:aligned|split)\}|&|\\\\")
_BETWEEN = r"(?<!\d),|,(?!\d{3}(?!\d))"

# In a question's outline each formula is `#` and its number.
_X = r"#(\d+)"
_SEVERAL = r"((?:#\d+ )+and #\d+)"
_PHRASES = [
    (rf"remainder (?:when|of) {_X} (?:is )?divided by {_X}", r"{0} \mod {1}"),
    (rf"{_X} mod(?:ulo)? {_X}", r"{0} \mod {1}"),
    (rf"square root of {_X}", r"\sqrt{{{0}}}"),
    (rf"cube root of {_X}", r"\sqrt[3]{{{0}}}"),
    (rf"{_X} squared|square of {_X}", "{0}^2"),
    (rf"{_X} cubed|cube of {_X}", "{0}^3"),
    (
        rf"{_X} (?:raised )?to the (?:power (?:of )?)?{_X}(?: th)?(?: power)?",
        "{0}^{{{1}}}",
    ),
    (rf"{_X} factorial|factorial of {_X}", "{0}!"),
    (rf"{_X} choose {_X}", r"\binom{{{0}}}{{{1}}}"),
    (rf"absolute value of {_X}", "|{0}|"),
    (rf"reciprocal of {_X}", r"\frac{{1}}{{{0}}}"),
    (rf"derivative of {_X}|differentiate {_X}", r"\frac{{d}}{{dx}}{0}"),
    (rf"determinant of (?:the matrix )?{_X}", r"\det {0}"),
    (rf"half (?:of )?{_X}", r"{0} \div 2"),
    (rf"(?:twice|double) {_X}", r"2 \times {0}"),
    (rf"{_X} percent of {_X}", r"{0} \times {1} \div 100"),
    (rf"{_X} (?:times|multiplied by|of) {_X}|multiply {_X} by {_X}", r"{0} \times {1}"),
    (rf"{_X} (?:(?:is )?divided by|over) {_X}|divide {_X} by {_X}", r"{0} \div {1}"),
    (rf"quotient of {_X} and {_X}", r"{0} \div {1}"),
    (rf"{_X} (?:plus|more than|added to|increased by) {_X}|add {_X} to {_X}", "{0} + {1}"),
    (rf"{_X} (?:minus|take away|decreased by) {_X}", "{0} - {1}"),
    (rf"subtract {_X} from {_X}|{_X} less than {_X}", "{1} - {0}"),
    (rf"(?:difference|distance) (?:of|between) {_X} and {_X}", "|{0} - {1}|"),
]
# With what stands before the operands, between them and after them.
_LIST_PHRASES = [
    (rf"(?:sum(?: of)?|total of|add|together) {_SEVERAL}", ("", " + ", "")),
    (rf"(?:product of|multiply) {_SEVERAL}", ("", r" \times ", "")),
    (rf"(?:common (?:divisor|factor)|gcd|gcf|hcf) of {_SEVERAL}", (r"\gcd(", ", ", ")")),
    (rf"(?:common multiple|lcm) of {_SEVERAL}", (r"\operatorname{lcm}(", ", ", ")")),
]

_ASKS = re.compile(r"\b(?:find|what|determine|compute|calculate)\b")
_CONDITION = re.compile(r"\b(?:if|where|given that|such that)\b[^.]*")
_REFERS_BACK = re.compile(
    r"\b(?:it|this|that|above|expression|result|answer|equals?|value \.)(?!\w)"
)
_CHANGES_FORM = r"simpl|factor(?!ial)|expand|rationali|reduce|evaluat|express |writ|convert"
_FEWEST_WORDS_ASKING = 4


class Question:
    def __init__(self, text: str) -> None:
        self.formulas: list[str] = []
        """As they stand in the text."""
        self.outline = " ".join(self._pieces(text[-_LONGEST_QUESTION:]))
        """Its words in lower case and its sentences' ends, with `#0` for the first formula."""

    def says(self, pattern: str) -> bool:
        return bool(re.search(rf"\b(?:{pattern})", self.outline))

    def expressions(self) -> list[str]:
        """Each formula and each side of it, what its words spell, and those with values put in."""
        part = self._asking_part()
        asked = {self.formulas[int(number)] for number in re.findall(_X, part)}
        stated = self._spelled(part)
        for formula in self.formulas:
            sides = _sides(formula)
            if len(sides) > 1:
                stated.append(formula)
            if formula in asked or any(side in asked for side in sides):
                stated += sides
        definitions = [sides for f in self.formulas if len(sides := _sides(f)) == 2][:_MOST_TERMS]
        stated = list(dict.fromkeys(stated))
        found = dict.fromkeys([*stated, *(self._with_values(s, definitions) for s in stated)])
        return [text for text in found if text and len(text) <= _LONGEST_FORMULA]

    def _asking_part(self) -> str:
        """Without what is merely given, as in "If sin t = 1/√2, find cos t". In doubt, all."""
        ask = _ASKS.search(self.outline)
        if not ask or self.says(_CHANGES_FORM):
            return self.outline
        part = _CONDITION.sub("", self.outline[ask.start() :])
        is_vague = "#" not in part and len(part.split()) < _FEWEST_WORDS_ASKING
        return self.outline if is_vague or _REFERS_BACK.search(part) else part

    def _pieces(self, text: str) -> Iterator[str]:
        start = 0
        for span in _DELIMITED.finditer(text):
            formula = _REMARK.sub(",", span[span.lastgroup or 0])
            if not re.search(r"(?<![\\\w])[a-z]{3,} [a-z]{2,} ", formula):  # as between two prices
                yield from self._plain_pieces(text[start : span.start()])
                yield from self._marks(formula)
                start = span.end()
        yield from self._plain_pieces(text[start:])

    def _plain_pieces(self, text: str) -> Iterator[str]:
        text = re.sub(r"(?<=\d) [xX] (?=\d)", r" \\times ", text)
        start = 0
        for prose in _PROSE.finditer(text):
            if not _is_mathematics(prose):
                yield from self._marks(text[start : prose.start()])
                yield prose[0].lower() if prose["word"] else "."
                start = prose.end()
        yield from self._marks(text[start:])

    def _marks(self, text: str) -> Iterator[str]:
        if len(text) > _LONGEST_FORMULA or sum(map(text.count, "([{")) > _MOST_BRACKETS:
            return
        if "matrix" not in text and "array" not in text:
            text = _ALIGNMENT.sub(" ", text)
        text = _LABEL.sub("", as_written(text.strip(" *`")))
        for formula in split_outside(text, _BETWEEN):
            if re.search(r"\w", formula := formula.rstrip(" ?(").lstrip(" ):")):
                self.formulas.append(formula)
                yield f"#{len(self.formulas) - 1}"

    def _spelled(self, outline: str) -> list[str]:
        """Each phrase becomes a formula, which the next may use: "twice 3 squared"."""
        known = [_sides(formula)[-1] for formula in self.formulas]

        def operands(phrase: re.Match[str]) -> list[str]:
            texts = (known[int(number)] for number in re.findall(_X, phrase[0]))
            return [t if re.fullmatch(r"[\d.]+|\\begin.*", t) else f"({t})" for t in texts]

        def replaced(phrase: re.Match[str], formula: str) -> str:
            known.append(formula[: _LONGEST_FORMULA + 1])
            return f"{outline[: phrase.start()]}#{len(known) - 1}{outline[phrase.end() :]}"

        for _ in range(_MOST_TERMS):
            if found := _first(_PHRASES, outline):
                outline = replaced(found[0], found[1].format(*operands(found[0])))
            elif listed := _first(_LIST_PHRASES, outline):
                before, between, after = listed[1]
                outline = replaced(listed[0], before + between.join(operands(listed[0])) + after)
            else:
                break
        return known[len(self.formulas) :]

    @staticmethod
    def _with_values(text: str, definitions: list[list[str]]) -> str:
        """After `f(x) = x^2` and `a = 3`, `f(a)` is `((3))^2`."""
        if "=" in text:
            return text
        for name, body in definitions:
            if function := re.fullmatch(r"([a-zA-Z]) ?\(([a-z])\)", name):
                call = re.compile(rf"(?<![a-zA-Z\\]){function[1]} ?\(([^()]+)\)")
                for found in reversed(list(call.finditer(text[:_LONGEST_FORMULA]))[:_MOST_TERMS]):
                    value = _substituted(body, function[2], found[1])
                    text = f"{text[: found.start()]}({value}){text[found.end() :]}"
        for name, value in reversed(definitions):
            if re.fullmatch("[a-zA-Z]", name):
                text = _substituted(text, name, value)
        return text


def _is_mathematics(prose: re.Match[str]) -> bool:
    """`sin`, and the `ab` of `ab + 1`, are no words."""
    if not (word := prose["word"]):
        return bool(prose["command"])
    before = prose.string[max(0, prose.start() - 2) : prose.start()]
    after = prose.string[prose.end() : prose.end() + 3]
    if _FUNCTION.fullmatch(word):
        return not after.startswith(" of")
    if re.search(r"[-+*/^=] ?$|[\d(]$", before) or re.match(r"[+*/^)]|-\w\b| [-+*/=] ", after):
        return is_monomial("".join(sorted(word)))
    return False


def _sides(formula: str) -> list[str]:
    return [side for side in split_outside(formula, "=") if side] or [formula]


def _first(phrases: list[tuple[str, T]], outline: str) -> tuple[re.Match[str], T] | None:
    matches = ((re.search(pattern, outline), meaning) for pattern, meaning in phrases)
    return next(((found, meaning) for found, meaning in matches if found), None)


def _substituted(text: str, variable: str, value: str) -> str:
    if len(text) > _LONGEST_FORMULA:
        return text
    pattern = rf"(\\(?:begin|end)\{{\w+\}}|\\[a-zA-Z]+)|(?<=\^)({variable})|{variable}"
    return re.sub(pattern, lambda f: f[1] or (f"{{{value}}}" if f[2] else f"({value})"), text)
