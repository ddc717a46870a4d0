"""Finds one Arrow type for each column of rows that are Python values.

A column whose values have no one type becomes JSON text, which loses none of them.
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime
from typing import Any

import pyarrow as pa

from rollmill.pipeline.inputs.cell_types import MIXED, type_from
from rollmill.pipeline.inputs.records import json_value

Shape = Any
"""None, a key of `_ARROW`, `_MIXED`, a list of one shape, or a dict of shapes."""

_MIXED, _LONG = "mixed", "long"
_ARROW = {str: pa.string(), int: pa.int64(), _LONG: pa.int64(), float: pa.float64()}
_ARROW[bool] = pa.bool_()
_OF_JSON_SCHEMA = {"string": str, "integer": int, "number": float, "boolean": bool}
_WIDER = {frozenset((int, float)): float, frozenset((int, _LONG)): _LONG}


@dataclass
class ColumnType:
    """What the values of one column have been so far."""

    shape: Shape = None
    stated: set[str] = field(default_factory=set)
    """The types that the file itself stated, as `type_text`."""
    has_optional_keys: bool = False
    """A key that an object lacks is as good as null, as under a JSON Schema."""
    place: tuple[float, ...] = (math.inf,)
    """Its first cell's, by which columns are ordered."""

    def add(self, value: Any, stated: str | None = None) -> None:
        if stated:
            self.stated.add(stated)
        elif value is not None and self.shape is not _MIXED:
            self.add_shape(self._shape_of(value))

    def add_shape(self, shape: Shape) -> None:
        self.shape = self._merged(self.shape, shape)

    def field(self, name: str) -> pa.Field:
        kinds = set(map(type_from, self.stated))
        if self.shape is not None:
            kinds.add(_arrow_type(self.shape))
        kind = _common_type(kinds)
        return pa.field(name, pa.json_(), metadata=MIXED) if kind is None else pa.field(name, kind)

    def _shape_of(self, value: Any) -> Shape:
        if isinstance(value, dict):
            return {key: self._shape_of(item) for key, item in value.items()}
        if isinstance(value, list):
            shape = None
            for item in value:
                shape = self._merged(shape, self._shape_of(item))
            return [shape]
        if type(value) is int and abs(value) > 2**53:  # which a float cannot hold
            return _LONG if -(2**63) <= value < 2**63 else _MIXED
        return None if value is None else type(value)

    def _merged(self, old: Shape, new: Shape) -> Shape:
        if old is None or old == new:
            return new
        if new is None:
            return old
        if isinstance(old, list) and isinstance(new, list):
            return [self._merged(old[0], new[0])]
        if isinstance(old, dict) and isinstance(new, dict):
            if not self.has_optional_keys and old.keys() != new.keys():
                return _MIXED
            return {key: self._merged(old.get(key), new.get(key)) for key in old | new}
        if isinstance(old, list | dict) or isinstance(new, list | dict):
            return _MIXED
        return _WIDER.get(frozenset((old, new)), _MIXED)


def _arrow_type(shape: Shape) -> pa.DataType | None:
    if isinstance(shape, list):
        item = _arrow_type(shape[0])
        return None if item is None else pa.list_(item)
    if isinstance(shape, dict):  # Parquet has no struct without fields
        members = {key: _arrow_type(own) for key, own in shape.items()}
        return pa.struct(members) if members and None not in members.values() else None
    return pa.string() if shape is None else _ARROW.get(shape)


def _common_type(kinds: set[pa.DataType | None]) -> pa.DataType | None:
    if len(kinds) > 1:
        kinds -= {pa.null()}
    if len(kinds) <= 1:
        return next(iter(kinds), pa.string())
    if kinds == {pa.date32(), pa.timestamp("us")}:  # a sheet's midnight reads as a date
        return pa.timestamp("us")
    if kinds == {pa.string(), pa.large_string()}:
        return pa.large_string()
    known = [kind for kind in kinds if kind is not None]
    families = (pa.types.is_signed_integer, pa.types.is_floating, pa.types.is_decimal128)
    if len(known) == len(kinds) and any(all(map(is_a, known)) for is_a in families):
        schemas = [pa.schema({"": kind}) for kind in known]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    return None


def resolved(schema: Any, root: Mapping[str, Any]) -> Mapping[str, Any]:
    """A part of a JSON Schema, past its `$ref` and its alternative of null."""
    seen = []
    while isinstance(schema, dict) and schema not in seen:
        seen.append(schema)
        choices = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf") or []
        choices = [own for own in choices if own != {"type": "null"}]
        if str(reference := schema.get("$ref")).startswith("#"):
            schema = root
            for key in str(reference).split("/")[1:]:
                schema = schema.get(key) if isinstance(schema, dict) else None
        elif len(choices) == 1 and "type" not in schema:
            schema = choices[0]
        else:
            return schema
    return {}


def declared_shape(part: Any, root: Mapping[str, Any], within: Sequence[Any] = ()) -> Shape:
    """Of a part of a JSON Schema. None where the values must tell."""
    schema = resolved(part, root)
    if schema in within:  # a tree
        return _MIXED
    stated, within = schema.get("type", []), [*within, schema]
    kinds = set([stated] if isinstance(stated, str) else stated) - {"null"}
    if kinds == {"array"}:
        return [declared_shape(schema.get("items"), root, within)]
    if kinds == {"object"}:
        members = schema.get("properties", {}).items()
        return {key: declared_shape(own, root, within) for key, own in members} or _MIXED
    return _OF_JSON_SCHEMA.get(kinds.pop()) if len(kinds) == 1 else None


def is_mixed(column: pa.Field) -> bool:
    return bool(column.metadata == MIXED)


def as_json(value: Any) -> str:
    """Valid JSON of any value. What it has no type for is text, and NaN is null."""
    try:
        return _ENCODER.encode(value)
    except (ValueError, TypeError):
        return _ENCODER.encode(_plain(value))


def as_text(value: Any) -> str:
    """As it was read: bytes that are text stay readable, since they may be a prompt."""
    if isinstance(value, list | dict | bool):
        return as_json(value)
    return str(value if isinstance(value, float) else json_value(value))


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {as_text(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value


_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=as_text)


def as_array(values: list[Any], column: pa.Field) -> pa.Array:
    if is_mixed(column):
        values = [None if value is None else as_json(value) for value in values]
    elif column.type == pa.timestamp("us"):
        values = [_at_midnight(value) for value in values]
    return pa.array(values, column.type)


def _at_midnight(value: Any) -> Any:
    return datetime(value.year, value.month, value.day) if type(value) is date else value
