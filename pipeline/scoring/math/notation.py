"""Rewrites the many ways to type one thing (LaTeX, Unicode, plain text) into one of them.

Also splits at nested brackets, where any bracket closes any other, as in `[0, 3)`.
"""

import re
import unicodedata
from fractions import Fraction

_BRACKET = re.compile(
    r"(?P<opens>[(\[{]|\\\{|\\langle|\\begin\{\w+\})"
    r"|(?P<closes>[)\]}]|\\\}|\\rangle|\\end\{\w+\})|\\\\"
)

_UNICODE = str.maketrans(
    {
        **dict.fromkeys("−–—‐", "-"),
        **dict.fromkeys("°º", r"^\circ "),
        **dict.fromkeys("·⋅", r"\cdot "),
        **dict.fromkeys('€£¥₹"“”\u200b`', ""),
        "×": r"\times ",
        "÷": r"\div ",
        "±": r"\pm ",
        "∓": r"\mp ",
        "√": r"\sqrt ",
        "≤": r"\le ",
        "≥": r"\ge ",
        "≠": r"\ne ",
        "≈": r"\approx ",
        "∈": r"\in ",
        "∪": r"\cup ",
        "∩": r"\cap ",
        "∅": r"\emptyset ",
        "ℝ": r"\mathbb{R}",
        "π": r"\pi ",
        "∞": r"\infty ",
        "⟨": r"\langle ",
        "⟩": r"\rangle ",
        "∛": r"\sqrt[3]",
        "~": " ",
        "¢": " cents",
        "⁄": "/",
    }
)
_LOOKS_ONLY = r"""
    \left \right \big \Big \bigg \Bigg \bigl \bigr \Bigl \Bigr \biggl \biggr \displaystyle
    \textstyle \rm \bf \it \boxed \fbox \( \) \[ \] \$ $ \! \pounds \euro \textdollar \checkmark
"""
_COMMANDS = {
    **dict.fromkeys(_LOOKS_ONLY.split(), ""),
    **dict.fromkeys([r"\,", r"\;", r"\:", "\\ ", r"\quad", r"\qquad"], " "),
    **dict.fromkeys([r"\dfrac", r"\tfrac", r"\cfrac"], r"\frac"),
    **dict.fromkeys([r"\dbinom", r"\tbinom"], r"\binom"),
    **dict.fromkeys([r"\leq", r"\leqslant"], r"\le"),
    **dict.fromkeys([r"\geq", r"\geqslant"], r"\ge"),
    **dict.fromkeys([r"\ldots", r"\dots", r"\cdots"], "..."),
    **dict.fromkeys([r"\degree", r"\textdegree"], r"^\circ"),
    **dict.fromkeys([r"\lvert", r"\rvert", r"\vert", r"\mid"], "|"),
    r"\neq": r"\ne",
    r"\lt": "<",
    r"\gt": ">",
    r"\varnothing": r"\emptyset",
    r"\%": "%",
    r"\lbrace": r"\{",
    r"\rbrace": r"\}",
    r"\lbrack": "[",
    r"\rbrack": "]",
    r"\backslash": r"\setminus",
    r"\lor": " or ",
    r"\land": " and ",
    r"\imath": "i",
}
_COMMAND = re.compile(r"\\(?:[a-zA-Z]+|.)|\$")
_FONT = re.compile(
    r"\\(?:(?P<upright>text(?:rm|normal)?|mathrm|mbox)|text(?:bf|it|tt|sf)|math(?:bf|it|tt|sf)"
    r"|boldsymbol|bm|underline|color\{\w+\}|textcolor\{\w+\}) ?(?=\{)"
)
_WITH_ARGUMENTS = re.compile(r"\\(?:frac|binom)(?![a-zA-Z])|\\sqrt(?:\[[^\]]*\])?|\^(?= ?[(-])")
_FUNCTIONS = r"sqrt|pi|(?:arc)?(?:sin|cos|tan)|sinh|cosh|tanh|cot|csc|ln|log|exp|sec(?= ?[(x\\])"

_SPELLINGS = [
    (r"(?<=[\w)]) ?\*\* ?(?=[\w(-])", "^"),
    (r"\*\*", ""),
    (r"<=", r"\\le "),
    (r">=", r"\\ge "),
    (rf"(?<![a-zA-Z\\])(?<!name\{{)({_FUNCTIONS})(?![a-zA-Z])", r"\\\1"),
    (r"(?i)(?<![a-z\\])(?:infinity|inf|oo)\b", r"\\infty"),
    (r"\+ ?\\infty", r"\\infty"),
    (r"\+/-", r"\\pm "),
    (r"\^ ?\{ ?\\circ ?\}", r"^\\circ"),
    (r"(?i) ?\bper ?cent\b", "%"),
    (r"(?<=\d) ?(?:\^\{? ?)?(?:st|nd|rd|th)\b(?: ?\})?(?=\.?$| [a-z]{3})", ""),
    (r"(?<=\d) x (?=10 ?\^)", r"\\times "),
    (r"(\d\.\d+) ?(?:[eE]|\\text\{E\}) ?\{([-+]?\d+)\}", r"\1e\2"),
    (r"\\\\ ?\[\d+[a-z]{2}\]", r"\\\\"),
    (r"\\(begin|end)\{(?:[bB]|small)?matrix\}", r"\\\1{pmatrix}"),
    (r"\\begin\{array\}\{[lcr| ]*\}(.*?)\\end\{array\}", r"\\begin{pmatrix}\1\\end{pmatrix}"),
    (r"[(\[] ?(\\begin\{pmatrix\}[^()]*?\\end\{pmatrix\}) ?[)\]]", r"\1"),
    (r"^(?:(?:approximately|about|exactly|equal to)\b|\\approx|=) ?", ""),
]
_SPACED_THOUSANDS = re.compile(r"(?<![\d.^_])[1-9]\d{0,2}(?: \d{3})+(?![\d/])")
_MIXED = re.compile(r"(?<![\w.^])(\d+)(?: ?\\frac\{(\d+)\}\{(\d+)\}| (\d+)/(\d+))(?![\d.^])")
_REPEATING = re.compile(r"(\d*)\.(\d*?)\\(?:overline|bar|dot) ?\{?(\d+)(?:\}|\b)")
_TRAILING_OFF = re.compile(r"(\d*)\.(\d*?)(\d{1,6}?)\3{2,} ?\.\.\.")


def tidy(text: str) -> str:
    """Respelled, and with repeating decimals and mixed numbers as fractions."""
    text = _TRAILING_OFF.sub(_repeating, _REPEATING.sub(_repeating, _respelled(text)))
    text = _MIXED.sub(_mixed, _without_closing_marks(text))
    return " ".join(text.split())


def as_written(text: str) -> str:
    """Respelled, but each number keeps its notation."""
    text = _TRAILING_OFF.sub(r"\1.\2\\overline{\3}", _respelled(text))
    return " ".join(_without_closing_marks(text).split())


def compact(text: str) -> str:
    """Without the spaces and fonts that carry no meaning. `1 2` stays apart from `12`."""
    text = re.sub(r"\\text\{(\w)\}", r"\1", text)
    return re.sub(r"(?<!\d) | (?!\d)", "", text)


def group_end(text: str, start: int) -> int | None:
    """The position just past the bracket that closes the one at `start`."""
    first = _BRACKET.match(text, start)
    if not first or not first["opens"]:
        return None
    depth = 0
    for token in _BRACKET.finditer(text, start):
        depth += bool(token["opens"]) - bool(token["closes"])
        if depth == 0:
            return token.end()
    return None


def enclosed(text: str) -> tuple[str, str, str] | None:
    """The opening bracket, content and closing bracket of a text that is one group."""
    if group_end(text, 0) != len(text):
        return None
    first, *_, last = _BRACKET.finditer(text)
    return first[0], text[first.end() : last.start()].strip(), last[0]


def split_outside(text: str, separator: str) -> list[str]:
    """Splits at a pattern, outside all brackets. As in `re.split`, a captured separator is kept."""
    parts: list[str] = []
    start = scanned = depth = 0
    for found in re.finditer(separator, text):
        for token in _BRACKET.finditer(text, scanned, found.start()):
            depth += bool(token["opens"]) - bool(token["closes"])
        scanned = found.start()
        if depth == 0:
            parts += [text[start : found.start()].strip(), *found.groups()]
            start = found.end()
    return [*parts, text[start:].strip()]


def _fraction(value: Fraction) -> str:
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


def _mixed(found: re.Match[str]) -> str:
    whole, top, bottom = (int(part) for part in found.groups() if part)
    return _fraction(whole + Fraction(top, bottom)) if bottom else found[0]


def _repeating(found: re.Match[str]) -> str:
    whole, fixed, period = found[1] or "0", found[2], found[3]
    tail = Fraction(int(period), (10 ** len(period) - 1) * 10 ** len(fixed))
    return _fraction(Fraction(f"{whole}.{fixed}0") + tail)


def _respelled(text: str) -> str:
    text = " ".join(_from_unicode(text).split())
    text = re.sub(r"(?<=\d)(?:\{,\}|,\\! ?)(?=\d{3}(?!\d))", "", text)
    text = re.sub(r"(?<=\d)\{,\}(?=\d)", ".", text)
    text = _COMMAND.sub(lambda found: _COMMANDS.get(found[0], found[0]), text)
    text = " ".join(_without_fonts(text).split())
    for pattern, replacement in _SPELLINGS:
        text = re.sub(pattern, replacement, text)
    text = _with_braced_arguments(text)
    return _SPACED_THOUSANDS.sub(lambda found: found[0].replace(" ", ""), text)


def _without_closing_marks(text: str) -> str:
    """The dots of `1, 2, 3, ...` stay, as one more item."""
    bare = text.rstrip(" .,;")
    return f"{bare}, etc" if re.search(r", ?\.\.\.", text[len(bare) :]) else bare


def _from_unicode(text: str) -> str:
    if not text.isascii():
        text = re.sub("[⁰¹²³⁴-⁹⁻]+", r"^{\g<0>}", text)
        text = re.sub("[₀-₉]+", r"_{\g<0>}", text)
        text = re.sub("[¼-¾⅐-⅞]", r" \g<0>", text)
        text = unicodedata.normalize("NFKC", text.translate(_UNICODE))
    return text.translate(_UNICODE)


def _without_fonts(text: str) -> str:
    """Only a lone upright letter keeps its `\\text`: that tells a metre from the variable m."""
    for font in reversed(list(_FONT.finditer(text))):
        if end := group_end(text, font.end()):
            content = text[font.end() + 1 : end - 1].strip()
            if font["upright"] and re.fullmatch("[a-cf-hj-zA-Z]", content):
                content = rf"\text{{{content}}}"
            text = f"{text[: font.start()]} {content} {text[end:]}"
    return text


def _with_braced_arguments(text: str) -> str:
    """`\\frac12`, `\\sqrt2`, `sqrt(2)` and `2^(n+1)` get braces."""
    for command in reversed(list(_WITH_ARGUMENTS.finditer(text))):
        count = 2 if command[0] in (r"\frac", r"\binom") else 1
        bare = r"\\[a-zA-Z]+|\w" if count == 2 else r"\\[a-zA-Z]+|-?\d+(?:\.\d+)?|-?\w"
        head, rest = text[: command.end()], text[command.end() :]
        for _ in range(count):
            rest = rest.lstrip()
            if rest.startswith(("{", "(")) and (end := group_end(rest, 0)):
                head, rest = f"{head}{{{rest[1 : end - 1].strip()}}}", rest[end:]
            elif token := re.match(bare, rest):
                end = token.end()
                while rest.startswith("{", end) and token[0] in (r"\frac", r"\sqrt"):
                    end = group_end(rest, end) or len(rest)
                head, rest = f"{head}{{{rest[:end]}}}", rest[end:]
        text = head + rest
    return text
