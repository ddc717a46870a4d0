"""How close a joke is to a row's own response."""

import re
import unicodedata

from rapidfuzz.distance import Indel

# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[^\W{_UNSPACED}]+|\S")


def is_same(answer: str, response: str) -> bool:
    """But for white space around the text and at the ends of its lines."""
    return _lines(answer) == _lines(response)


def similarity(answer: str, response: str) -> float:
    """ROUGE-L's F1 over words and punctuation marks, whatever their case: from 0 to 1."""
    return Indel.normalized_similarity(_words(answer), _words(response))


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in unicodedata.normalize("NFC", text).strip().splitlines()]


def _words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold().replace("’", "'"))
