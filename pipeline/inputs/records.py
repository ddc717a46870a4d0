"""What the reader of a format is given, and what it yields."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

PLAIN_COLUMN = "prompt"
"""The column of a row that is nothing but text."""


@dataclass(frozen=True)
class DataFile:
    path: Path
    name: str
    """What messages call the file."""


@dataclass(frozen=True)
class Record:
    fields: dict[str, Any]
    where: str


@dataclass(frozen=True)
class Unreadable:
    """A row that is broken, in a file that can be read on."""

    cause: str
    where: str
