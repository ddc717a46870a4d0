"""A command's output: paragraphs, tables and code, as text for a terminal or as Markdown."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from rollmill.pipeline.errors import StoppedShortError
from rollmill.pipeline.text import printable

_NUMBER = re.compile(r"[-+]?[\d,.]+(e[-+]?\d+)?%?|")
_MARKDOWN = re.compile(r"[\\`*_\[\]<>|&~#!]")


@dataclass(frozen=True)
class TextTable:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class CodeBlock:
    lines: Sequence[str]


Block = str | TextTable | CodeBlock


@dataclass(frozen=True)
class CommandOutput:
    blocks: list[Block]
    figures: dict[str, Any] = field(default_factory=dict)
    """What `--json` prints."""
    shortfall: str | None = None
    """Why it ended short of what was asked for."""
    out: Path | None = None
    """The folder or file that was written."""

    def unless_short(self) -> Self:
        """Raises, so that a short run neither exits with 0 nor shows as Completed."""
        if self.shortfall:
            raise StoppedShortError(self.shortfall, summary=as_text(self.blocks))
        return self


def shell_path(path: Path) -> str:
    """As the user would type it in the current folder."""
    nearby = path.is_relative_to(Path.cwd())
    return shlex.quote(os.path.relpath(path) if nearby else str(path))


def suggestions(commands: Iterable[str]) -> CodeBlock:
    """`make run` leaves the environment unactivated, where a bare `rollmill` would not be found."""
    script = Path(sys.executable).with_name("rollmill")
    program = shell_path(script) if script.exists() and not shutil.which("rollmill") else "rollmill"
    return CodeBlock([f"{program} {command}" for command in commands])


def as_text(blocks: Iterable[Block]) -> str:
    return "\n\n".join(printable(_text(block)) for block in blocks)


def as_markdown(blocks: Iterable[Block]) -> str:
    return "\n\n".join(printable(_markdown(block)) for block in blocks)


def _text(block: Block) -> str:
    if isinstance(block, str):
        return block
    if isinstance(block, CodeBlock):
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
    if isinstance(block, CodeBlock):
        return _text(block)
    lines = [block.header, ["---"] * len(block.header), *block.rows]
    return "\n".join(f"| {' | '.join(_escaped(_one_line(c)) for c in line)} |" for line in lines)


def _one_line(cell: str) -> str:
    return printable(cell).replace("\n", "\\n").replace("\t", "\\t")


def _escaped(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", text)
