"""A result as paragraphs, tables and commands, for a terminal or as Markdown for Prefect's UI."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rollmill.pipeline.text import printable

_NUMBER = re.compile(r"[-+]?[\d,.]+(e[-+]?\d+)?%?|")
_MARKDOWN = re.compile(r"[\\`*_\[\]<>|&~#!]")


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Commands:
    lines: Sequence[str]


Block = str | Table | Commands


def as_text(blocks: Iterable[Block]) -> str:
    return "\n\n".join(printable(_text(block)) for block in blocks)


def as_markdown(blocks: Iterable[Block]) -> str:
    return "\n\n".join(printable(_markdown(block)) for block in blocks)


def _text(block: Block) -> str:
    if isinstance(block, str):
        return block
    if isinstance(block, Commands):
        return "\n".join(f"    {line}" for line in block.lines)
    lines = [[_one_line(cell) for cell in line] for line in (block.header, *block.rows)]
    columns = []
    for title, *cells in zip(*lines, strict=True):
        width = max(map(len, (title, *cells)))
        align = str.rjust if all(_NUMBER.fullmatch(cell) for cell in cells) else str.ljust
        columns.append([align(cell, width) for cell in (title, "-" * width, *cells)])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def _markdown(block: Block) -> str:
    if isinstance(block, str):
        return _escaped(block)
    if isinstance(block, Commands):
        return _text(block)
    lines = [block.header, ["---"] * len(block.header), *block.rows]
    return "\n".join(f"| {' | '.join(_escaped(_one_line(c)) for c in line)} |" for line in lines)


def _one_line(cell: str) -> str:
    return printable(cell).replace("\n", "\\n").replace("\t", "\\t")


def _escaped(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", text)
