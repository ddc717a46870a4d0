"""How close a joke is to a row's own response."""

import re
import unicodedata
from typing import Literal

from rapidfuzz.distance import Indel

# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[^\W{_UNSPACED}]+|\S")
# It ends before an ASCII character if one is near, since none joins what precedes it.
_PIECE = re.compile(r".{1,500}[^\x00-\x7f]{0,500}", re.DOTALL)


def is_same(answer: str, response: str) -> bool:
    """But for white space around the text and at the ends of its lines."""
    return _lines(answer) == _lines(response)


def similarity(answer: str, response: str) -> float:
    """ROUGE-L's F1 over words and punctuation marks, whatever their case: from 0 to 1."""
    return Indel.normalized_similarity(_words(answer), _words(response))


def _normalised(form: Literal["NFC", "NFKC"], text: str) -> str:
    """In pieces, since Python sorts a run of combining marks in quadratic time."""
    return "".join(unicodedata.normalize(form, piece) for piece in _PIECE.findall(text))


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in _normalised("NFC", text).strip().splitlines()]


def _words(text: str) -> list[str]:
    return _WORD.findall(_normalised("NFKC", text).casefold().replace("’", "'"))
