"""Compares a reply's text with reference answers."""

import re
import unicodedata
from collections.abc import Sequence

from rollmill.pipeline.scoring.math.extraction import last_box
from rollmill.pipeline.scoring.verdict import Verdict, after_thinking
from rollmill.pipeline.text import shortened

_LONGEST_SHOWN = 200
_MOST_LAYERS = 4
# Not NFKC, which would turn 10² into 102.
_PLAIN_FORMS = str.maketrans(
    "\u2018\u2019\u201c\u201d\u2212\u2010\u2011\u2013\u3002", "''\"\"----."
) | {wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)}
_WRAPPED = re.compile(
    r"""\*\*([^*]+)\*\*|\*([^*]+)\*|`([^`]+)`|"([^"]+)"|'([^']+)'|\\text\{([^{}]+)\}"""
)
# But 0.33... is not 0.33, and n! is not n.
_CLOSING_MARK = re.compile(r"(?<=[^.])\.\Z|(?<=[^\W\d_]{2})!\Z")
_ARTICLE = re.compile(r"\Athe (?=\w)")
_WHOLE_NUMBER = re.compile(r"\A(-?\d+)\.0\Z")


def exact_match(reply: str, golds: Sequence[str]) -> Verdict:
    given = (after_thinking(reply) or "").strip()
    return _verdict(given, given in map(str.strip, golds))


def normalized_match(reply: str, golds: Sequence[str]) -> Verdict:
    """The whole answer counts, or what the reply marks as its answer."""
    whole = (after_thinking(reply) or "").strip()
    given, wanted = _marked_answer(whole) or whole, set(map(normalized, golds))
    return _verdict(given, normalized(given) in wanted or normalized(whole) in wanted)


def normalized(text: str) -> str:
    """Without case, spacing and what surrounds an answer. Every mark inside it stays."""
    text = " ".join(unicodedata.normalize("NFC", text).translate(_PLAIN_FORMS).lower().split())
    for _ in range(_MOST_LAYERS):
        text = _CLOSING_MARK.sub("", text).strip()
        if not (wrapped := _WRAPPED.fullmatch(text)):
            break
        text = wrapped[wrapped.lastindex or 0].strip()
    return _WHOLE_NUMBER.sub(r"\1", _ARTICLE.sub("", text))


def _marked_answer(text: str) -> str | None:
    _, opening, rest = text.rpartition("<answer>")
    inside, closing, _ = rest.partition("</answer>")
    if opening and closing:
        return last_box(inside) or inside.strip()
    return last_box(text)


def _verdict(given: str, matches: bool) -> Verdict:
    if not given:
        return Verdict(0.0, correct=False, format_error="no_answer")
    return Verdict(float(matches), matches, given_answer=shortened(given, _LONGEST_SHOWN))
