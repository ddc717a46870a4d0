"""`--where`: one SQL condition, for `curate`, `export` and the sources of chains."""

import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rollmill.pipeline.datasets.table.column_types import as_array, as_text, is_mixed
from rollmill.pipeline.datasets.table.names import Address
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.column_names import list_names

Cells = Mapping[str, Mapping[str, Any]]


class Condition:
    """`database` has the runs' tables, for subqueries."""

    def __init__(self, text: str, database: duckdb.DuckDBPyConnection) -> None:
        self._text, self._database = text, database
        try:
            self._expression = duckdb.SQLExpression(text)
            sql = f"SELECT {self._expression}"
            [(tree,)] = database.execute("SELECT json_serialize_sql(?)", [sql]).fetchall()
        except duckdb.Error as error:
            raise self._refusal(f"is not one SQL expression, as after WHERE. {error}") from error
        nodes = _nodes(json.loads(tree))
        named = (node["column_names"] for node in nodes if node.get("class") == "COLUMN_REF")
        self.references = {tuple(map(str.lower, own)) for own in named}
        """Each name that it uses, split at its dots."""
        self._columns: dict[tuple[str, ...], tuple[Address, pa.Field]] = {}
        self._names: list[str] = []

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
        self.not_met(self._database.from_arrow(self._named_cells([], 0)))

    def fits(self, rows: duckdb.DuckDBPyRelation) -> bool:
        """Whether they have all that it names."""
        try:
            rows.select(self._expression)
        except duckdb.Error:
            return False
        return True

    def not_met(self, rows: duckdb.DuckDBPyRelation) -> np.ndarray[Any, Any]:
        """The `_row_id` of each row for which it is false or null."""
        with self._explaining():
            tested = rows.select(duckdb.ColumnExpression("_row_id"), self._expression.alias("met"))
            if (kinds := list(map(str, tested.types[1:]))) != ["BOOLEAN"]:
                raise self._refusal(f"must be true or false, and gives {', '.join(kinds)}.")
            return np.asarray(
                tested.filter("met IS NOT TRUE").select("_row_id").fetchnumpy()["_row_id"]
            )

    def holds(self, batches: Iterable[Sequence[Cells]]) -> np.ndarray[Any, Any]:
        """For each row. A window function must see them all, so their cells go to a file."""
        count = 0
        with tempfile.TemporaryDirectory(prefix="rollmill-") as scratch:
            file = Path(scratch, "cells.parquet")
            with pq.ParquetWriter(file, self._named_cells([], 0).schema) as writer:
                for rows in batches:
                    writer.write_table(self._named_cells(rows, count))
                    count += len(rows)
            found = np.ones(count, bool)
            found[self.not_met(self._database.read_parquet(str(file)))] = False
        return found

    def _named_cells(self, rows: Sequence[Cells], start: int) -> pa.Table:
        columns: dict[str, Any] = {}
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
        return pa.table(columns | {"_row_id": pa.arange(start, start + len(rows))})

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except duckdb.InterruptException:
            raise
        except duckdb.Error as error:
            message = str(error)
            first = message.partition("\n")[0]
            if self._names and ("not found" in first or "Could not find key" in first):
                message = f"{first}\nThe columns include {list_names(self._names)}."
            elif "Cannot compare" in first and "VARCHAR" in first:
                message = (
                    f"{first}\nA CSV file's columns are text: write NAME::DOUBLE or NAME::DATE."
                )
            raise self._refusal(f"failed: {message}") from error

    def _refusal(self, cause: str) -> InputError:
        return InputError(f"--where {self._text!r} {cause}")


def _nodes(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, dict):
        yield node
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from _nodes(child)
