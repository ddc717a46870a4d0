"""Finds its way through nested brackets. Any bracket closes any other, as in `[0, 3)`."""

import re

_TOKEN = re.compile(
    r"(?P<opens>[(\[{]|\\\{|\\langle|\\begin\{\w+\})"
    r"|(?P<closes>[)\]}]|\\\}|\\rangle|\\end\{\w+\})|\\\\"
)


def group_end(text: str, start: int) -> int | None:
    """The position just past the bracket that closes the one at `start`."""
    first = _TOKEN.match(text, start)
    if not first or not first["opens"]:
        return None
    depth = 0
    for token in _TOKEN.finditer(text, start):
        depth += bool(token["opens"]) - bool(token["closes"])
        if depth == 0:
            return token.end()
    return None


def enclosed(text: str) -> tuple[str, str, str] | None:
    """The opening bracket, content and closing bracket of a text that is one group."""
    if group_end(text, 0) != len(text):
        return None
    first, *_, last = _TOKEN.finditer(text)
    return first[0], text[first.end() : last.start()].strip(), last[0]


def split_outside(text: str, separator: str) -> list[str]:
    """Splits at a pattern, outside all brackets. As in `re.split`, a captured separator is kept."""
    parts: list[str] = []
    start = scanned = depth = 0
    for found in re.finditer(separator, text):
        for token in _TOKEN.finditer(text, scanned, found.start()):
            depth += bool(token["opens"]) - bool(token["closes"])
        scanned = found.start()
        if depth == 0:
            parts += [text[start : found.start()].strip(), *found.groups()]
            start = found.end()
    return [*parts, text[start:].strip()]
