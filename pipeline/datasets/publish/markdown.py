"""The pieces of a card. Users' and models' text stays text in them."""

import re
from collections.abc import Iterable, Sequence

from rollmill.pipeline.text import printable

_MARKUP = re.compile(r"[\\`*\[\]<>|&~#!$@]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])|:(?=//)|(?<=www)\.")


def text(value: object) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(" ".join(str(value).split())))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [[_cell(value) for value in row] for row in (header, *rows)]
    lines.insert(1, ["---"] * len(header))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def code(language: str, content: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", content))])
    return f"{fence}{language}\n{printable(content.rstrip())}\n{fence}"


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3f}"
    return f"{value:,}" if type(value) is int else "" if value is None else text(value)
