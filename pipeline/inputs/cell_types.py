"""Keeps the types that a row loses as JSON, so that an export can give them back.

A row whose JSON does not tell all is stored with one more key, `NOTES`, which has by column:

    type     its Arrow type
    value    its exact value, where the row has another: null for NaN, or `50%` for 0.5
    format   a sheet's number format

`score` makes one task of several rows. Those that differ from the first are among its notes, under
`OTHER_ROWS` and their numbers.
"""

import base64
import datetime
import math
import uuid
import zlib
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from rollmill.pipeline.text import storable

if TYPE_CHECKING:
    import pyarrow as pa

NOTES, OTHER_ROWS = "$rollmill", "$rollmill.rows"
Notes = dict[str, dict[str, Any]]
MIXED = {b"rollmill": b"mixed"}
"""The metadata of an exported column that holds JSON text, as its values have no one type."""

_TOLD_BY_JSON = {"string": str, "int64": int, "double": float, "bool": bool}
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_MICROSECOND = datetime.timedelta(microseconds=1)
_TYPE_OF = {
    datetime.datetime: "timestamp[us]",
    datetime.date: "date32[day]",
    datetime.time: "time64[us]",
    datetime.timedelta: "duration[us]",
}


def type_text(kind: "pa.DataType") -> str:
    """Its name, or else its serialised form: Arrow parses only the names of simple types."""
    import pyarrow as pa

    with suppress(ValueError):
        if pa.type_for_alias(str(kind)) == kind:
            return str(kind)
    return base64.b64encode(zlib.compress(pa.schema({"": kind}).serialize())).decode()


@lru_cache(maxsize=1024)
def type_from(text: str) -> "pa.DataType":
    import pyarrow as pa

    with suppress(ValueError):
        return pa.type_for_alias(text)
    return pa.ipc.read_schema(pa.py_buffer(zlib.decompress(base64.b64decode(text)))).types[0]


def note_of(value: Any, as_json: Any, kind: str | None = None) -> dict[str, Any]:
    """What the row's `as_json` lacks of `value`, whose `type_text` is `kind`. Often nothing."""
    if (kind == "string" and value is None) or (
        value is as_json and type(value) is _TOLD_BY_JSON.get(kind or "")
    ):
        return {}
    note: dict[str, Any] = {"type": kind} if (kind := kind or _TYPE_OF.get(type(value))) else {}
    if value is not as_json and (exact := exact_json(value)) != as_json:
        note["value"] = exact
    return note


def exact_json(value: Any) -> Any:
    """A JSON value from which `typed` makes the same again."""
    match value:
        case str():
            return storable(value)
        case None | int():
            return value
        case float():
            return value if math.isfinite(value) else str(value)
        case dict() if all(isinstance(key, str) for key in value):
            return {key: exact_json(item) for key, item in value.items()}
        case dict():
            return exact_json(list(value.items()))
        case list() | tuple():
            return list(map(exact_json, value))
        case datetime.date() | datetime.time():
            return value.isoformat()
        case datetime.timedelta():
            return value // _MICROSECOND * 1000 + getattr(value, "nanoseconds", 0)
        case bytes():
            return base64.b64encode(value).decode()
        case _:
            return str(value)


def with_notes(columns: dict[str, Any], notes: Notes | None) -> dict[str, Any]:
    """The row as it is stored."""
    notes = {
        name: note for name, note in (notes or {}).items() if name in columns or name == OTHER_ROWS
    }
    if NOTES in columns:
        notes[NOTES] = {"value": columns[NOTES]} | notes.get(NOTES, {})
    return columns | {NOTES: notes} if notes else columns


def without_notes(stored: Mapping[str, Any]) -> tuple[dict[str, Any], Notes]:
    columns = dict(stored)
    notes = columns.get(NOTES, {})
    if NOTES in notes:
        columns[NOTES] = notes[NOTES]["value"]
    else:
        columns.pop(NOTES, None)
    return columns, notes


def typed(value: Any, kind: "pa.DataType") -> Any:
    """The Python value that Arrow would give, from its `exact_json`."""
    import pyarrow as pa

    is_a = pa.types
    if value is None:
        return None
    if is_a.is_dictionary(kind):
        return typed(value, kind.value_type)
    if isinstance(kind, pa.UuidType):
        return uuid.UUID(value)
    if isinstance(kind, pa.BaseExtensionType):
        return typed(value, kind.storage_type)
    if is_a.is_struct(kind):
        return {own.name: typed(value[own.name], own.type) for own in kind}
    if is_a.is_map(kind):
        pairs = value.items() if isinstance(value, dict) else value
        return {typed(key, kind.key_type): typed(item, kind.item_type) for key, item in pairs}
    if isinstance(value, list):
        return [typed(item, kind.value_type) for item in value]
    if is_a.is_duration(kind):
        return pa.scalar(value // _NANOSECONDS[kind.unit], kind).as_py()
    if not isinstance(value, str):
        return value
    if is_a.is_timestamp(kind):
        if len(value.partition(".")[2].split("+")[0].split("-")[0]) > 6:  # nanoseconds
            return pa.scalar(value).cast(kind).as_py()
        return datetime.datetime.fromisoformat(value)
    if is_a.is_date(kind):
        return datetime.date.fromisoformat(value)
    if is_a.is_time(kind):
        return datetime.time.fromisoformat(value)
    if is_a.is_decimal(kind):
        return Decimal(value)
    if is_a.is_floating(kind):
        return float(value)
    return base64.b64decode(value) if "binary" in str(kind) else value
