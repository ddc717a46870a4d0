"""Separates a reply's answer from its reasoning."""

import re

_TAG = re.compile(r"<(/?)think>", re.IGNORECASE)


def after_thinking(text: str) -> str | None:
    """What follows the last `</think>`: all of a text with no tag, None if a block is left open."""
    start: int | None = 0
    for tag in _TAG.finditer(text):
        start = tag.end() if tag[1] else None
    return None if start is None else text[start:]
