"""Pieces of a card, in which any text stays text."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import yaml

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


def as_yaml(content: dict[str, Any]) -> str:
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True, width=100)


def card(metadata: dict[str, Any], paragraphs: Iterable[str]) -> str:
    stated = as_yaml({name: value for name, value in metadata.items() if value})
    return "\n\n".join([f"---\n{stated}---", *filter(None, paragraphs)]) + "\n"


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3f}"
    return f"{value:,}" if type(value) is int else "" if value is None else text(value)
