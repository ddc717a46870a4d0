"""`--where`: one SQL condition, tested on a batch of rows at a time."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import duckdb
import pyarrow as pa

from rollmill.pipeline.datasets.table.column_types import as_array, as_text, is_mixed
from rollmill.pipeline.datasets.table.names import Address
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.column_names import list_names

Cells = Mapping[str, Mapping[str, Any]]


class Condition:
    def __init__(self, text: str) -> None:
        database = duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False})
        self._text, self._database = text, database
        try:
            self._expression = duckdb.SQLExpression(text)
            sql = f"SELECT {self._expression}"
            [(tree,)] = database.execute("SELECT json_serialize_sql(?)", [sql]).fetchall()
        except duckdb.Error as error:
            raise self._refusal(f"is not one SQL condition. {error}") from error
        nodes = list(_nodes(json.loads(tree)))
        if any(node.get("class") == "WINDOW" for node in nodes):  # it would see only its batch
            raise self._refusal("has a window function, and may look at only one row at a time.")
        named = (node["column_names"] for node in nodes if node.get("class") == "COLUMN_REF")
        self.references = {tuple(map(str.lower, own)) for own in named}
        """Each name that it uses, split at its dots."""
        self._columns: dict[tuple[str, ...], tuple[Address, pa.Field]] = {}

    def bind(
        self,
        types: Mapping[Address, pa.Field],
        names: Mapping[tuple[str, ...], Address],
        ambiguous: Mapping[str, Sequence[str]],
    ) -> None:
        """`names` are split at their dots. `ambiguous` has the full names for some plain ones."""
        known = {tuple(map(str.lower, path)): own for path, own in reversed(list(names.items()))}
        for reference in sorted(self.references):
            if reference[1:] and (address := known.get(reference[:2])):
                self._columns[reference[:2]] = address, types[address]
            elif reference[0] in ambiguous:
                raise self._refusal(f"is ambiguous: write {' or '.join(ambiguous[reference[0]])}.")
            elif address := known.get(reference[:1]):
                self._columns[reference[:1]] = address, types[address]
        self._names = [path[0] for path in names if not path[1:]]
        self.holds([])

    def holds(self, rows: Sequence[Cells]) -> list[bool]:
        columns: dict[str, Any] = {"": pa.nulls(len(rows), pa.bool_())}
        nested: dict[str, dict[str, pa.Array]] = {}
        for path, ((place, key), column) in self._columns.items():
            values = [row[place].get(key) for row in rows]
            if is_mixed(column):
                array = pa.array([own if own is None else as_text(own) for own in values], "string")
            else:
                array = as_array(values, column)
            (nested.setdefault(path[0], {}) if path[1:] else columns)[path[-1]] = array
        for place, members in nested.items():
            columns[place] = pa.StructArray.from_arrays(list(members.values()), list(members))
        try:
            result = self._database.from_arrow(pa.table(columns)).select(self._expression)
            if (kinds := list(map(str, result.types))) != ["BOOLEAN"]:
                raise self._refusal(f"must be true or false, and gives {', '.join(kinds)}.")
            found = [bool(value) for (value,) in result.fetchall()]
        except duckdb.Error as error:
            raise self._refusal(f"failed: {self._explained(str(error))}") from error
        if len(found) != len(rows):
            raise self._refusal("must give one value for each row.")
        return found

    def close(self) -> None:
        self._database.close()

    def _explained(self, message: str) -> str:
        first = message.partition("\n")[0]
        if "not found" in first or "Could not find key" in first:
            return f"{first}\nThe columns include {list_names(self._names)}."
        if "Cannot compare" in first and "VARCHAR" in first:
            return f"{first}\nA CSV file's columns are text: write NAME::DOUBLE or NAME::DATE."
        return message

    def _refusal(self, cause: str) -> InputError:
        return InputError(f"--where {self._text!r} {cause}")


def _nodes(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, dict):
        yield node
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from _nodes(child)
