"""What the reader of a format is given and yields, with values that JSON can hold."""

import base64
import datetime
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollmill.pipeline import limits
from rollmill.pipeline.inputs.cell_types import Notes, note_of
from rollmill.pipeline.text import storable

PLAIN_COLUMN = "prompt"
"""The column of a row that is nothing but text."""


@dataclass(frozen=True)
class DataFile:
    path: Path
    name: str
    """What messages call the file."""
    encoding: str = "utf-8"


@dataclass(frozen=True)
class RawRow:
    fields: dict[str, Any]
    where: str
    delimiter: str | None = None
    """That of its table: empty for a sheet, and None if it is from no table."""
    faults: dict[str, str] = field(default_factory=dict)
    """Column -> why its cell makes the row a bad one, should it be read."""
    notes: Notes = field(default_factory=dict)
    quotable: dict[str, Any] = field(default_factory=dict)
    """Column -> what a template may say for a cell that has a fault."""


@dataclass(frozen=True)
class UnreadableRow:
    """A row that is broken, in a file that can be read on."""

    cause: str
    where: str


def as_raw_row(
    fields: dict[str, Any], where: str, types: Mapping[str, str] | None = None
) -> RawRow | UnreadableRow:
    """`types` has the `type_text` of the columns whose type the source states."""
    try:
        row = RawRow(_json_fields(fields), where)
    except _TooDeepError:
        return UnreadableRow(limits.row_too_deep(), where)
    if types:
        for (own, value), (name, as_json) in zip(fields.items(), row.fields.items(), strict=False):
            if own in types and (note := note_of(value, as_json, types[own])):
                row.notes[name] = note
    return row


class _TooDeepError(Exception):
    pass


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def text_size(value: Any) -> int:
    """The characters of a JSON value's texts, and one for each other value."""
    if isinstance(value, dict | list):
        return sum(map(text_size, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 1


def _json_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """A row with trimmed names. A name stays as it is if trimming would overwrite another."""
    row = {}
    for name, value in fields.items():
        trimmed = name.strip()
        taken = trimmed in fields or trimmed in row
        row[json_value(name if taken else trimmed)] = json_value(value)
    return row


def json_value(value: Any, depth: int = 1) -> Any:
    """`depth` counts the lists and objects around it, its row included."""
    match value:
        case str():
            return storable(value)  # half an emoji is valid JSON
        case None | int():
            return value
        case float() if math.isnan(value):
            return None  # How pandas writes a missing value.
        case float():
            return value if math.isfinite(value) else str(value)
        case dict() | list() | tuple() if depth >= limits.ROW_NESTING:
            raise _TooDeepError
        case dict():
            return {
                json_value(str(key)): json_value(item, depth + 1) for key, item in value.items()
            }
        case list() | tuple():
            return [json_value(item, depth + 1) for item in value]
        case datetime.date() | datetime.time():
            return value.isoformat()
        case bytes():
            try:
                return value.decode()
            except UnicodeDecodeError:
                return base64.b64encode(value).decode()
        case _:
            return str(value)
