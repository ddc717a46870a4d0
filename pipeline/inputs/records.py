"""What the reader of a format is given, and what it yields."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

PLAIN_COLUMN = "prompt"
"""The column of a row that is nothing but text."""


@dataclass(frozen=True)
class DataFile:
    path: Path
    name: str
    """What messages call the file."""
    encoding: str = "utf-8"


@dataclass(frozen=True)
class Record:
    fields: dict[str, Any]
    where: str
    delimiter: str | None = None
    """That of its table: empty for a sheet, and None if it is from no table."""
    faults: dict[str, str] = field(default_factory=dict)
    """Column -> why its cell makes the row a bad one, should it be read."""


@dataclass(frozen=True)
class Unreadable:
    """A row that is broken, in a file that can be read on."""

    cause: str
    where: str
