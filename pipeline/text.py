"""Makes text from users and models safe to store and to show."""

import json
import re

_SURROGATE = re.compile("[\ud800-\udfff]")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)


def storable(text: str) -> str:
    """Replaces lone surrogates, which UTF-8 and so Parquet cannot hold."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def json_column(value: object) -> str:
    return storable(_ENCODER.encode(value))


def printable(text: str) -> str:
    """Spells out the control characters that a terminal would obey."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), storable(text))


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"
