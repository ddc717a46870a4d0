"""The cells of a stored task and of a rollout's structured output, with their columns' types."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from typing import Any, NamedTuple

import pyarrow as pa

from rollmill.pipeline.datasets.table.column_types import ColumnType, declared_shape, resolved
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.cell_types import (
    OTHER_ROWS,
    Notes,
    type_from,
    type_text,
    typed,
    without_notes,
)
from rollmill.pipeline.inputs.column_names import list_names
from rollmill.pipeline.inputs.records import text_size

TASK_COLUMNS = (
    *("columns", "task_id", "task_hash", "task_prompt", "original_prompt"),
    *("answer", "level", "metadata", "payload"),
)

_UTC = type_text(pa.timestamp("us", "UTC"))


class TaskCells(NamedTuple):
    values: dict[str, Any]
    formats: dict[str, str]
    """A sheet's number formats."""
    other_rows: Mapping[int, Any] = {}
    """By row number, the cells of the further rows that `score` made this task of."""
    size: int = 0


class UserColumns:
    """Reads rows of `tasks`, and learns their columns."""

    def __init__(self, *, as_shown: bool = True) -> None:
        """`as_shown` gives a sheet's `50%` or `1/3` as that text, and not as its number."""
        self._as_shown = as_shown
        self._types: dict[str, ColumnType] = defaultdict(ColumnType)

    def read(self, task: Mapping[str, Any], place: Sequence[float] = ()) -> TaskCells:
        """`place` is the row's, as JSON rows may bring their columns in different orders."""
        if task["columns"] is None:
            values = _columns_of_generated(task)
            return self._cells(values, {}, place)._replace(size=text_size(values))
        values, notes = without_notes(json.loads(task["columns"]))
        others = {
            int(number): self._cells(*without_notes(row), (*place[:-1], int(number)))
            for number, row in notes.get(OTHER_ROWS, {}).items()
        }
        values, formats, *_ = self._cells(values, notes, place)
        return TaskCells(values, formats, others, len(task["columns"]))

    def _cells(self, values: dict[str, Any], notes: Notes, place: Sequence[float]) -> TaskCells:
        formats = {}
        for position, (name, value) in enumerate(values.items()):
            stated = None
            if note := notes.get(name):
                stated = note.get("type")
                if "format" in note:
                    formats[name] = note["format"]
                if stated or not (self._as_shown and "format" in note):
                    value = note.get("value", value)
                values[name] = value = typed(value, type_from(stated)) if stated else value
            column = self._types[name]
            column.add(value, stated)
            column.place = min(column.place, (*place, position))
        return TaskCells(values, formats)

    def schema(self) -> pa.Schema:
        ordered = sorted(self._types.items(), key=lambda item: item[1].place)
        return pa.schema([column.field(name) for name, column in ordered])


def _columns_of_generated(task: Mapping[str, Any]) -> dict[str, Any]:
    """Of a task that was stored without a row, under the names that a task file has."""
    prompt = task["original_prompt"] or task["task_prompt"] or []
    is_text = len(prompt) == 1 and prompt[0]["role"] == "user"
    own = {
        "task_id": None if task["task_id"] == task["task_hash"] else task["task_id"],
        "prompt": prompt[0]["content"] if is_text else prompt,
        "answer": task["answer"],
        "level": task["level"],
    }
    own = {name: value for name, value in own.items() if value is not None}
    for more in (task["metadata"], task["payload"]):
        own |= {name: value for name, value in json.loads(more or "{}").items() if name not in own}
    return own


class FieldColumns:
    """Reads `rollouts.fields`, and learns its columns. An item's own key is `FIELD.KEY`."""

    def __init__(self, schemas: Sequence[Mapping[str, Any]], explode: str | None = None) -> None:
        self._explode = explode
        self._types: dict[str, ColumnType] = defaultdict(lambda: ColumnType(has_optional_keys=True))
        self._formats: dict[str, str] = {}
        self._is_declared = self._has_items = False
        for root in schemas:
            for name, part in resolved(root, root).get("properties", {}).items():
                if name == explode:
                    self._declare_items(name, resolved(part, root), root)
                else:
                    self._declare(name, part, root)
        if explode is not None and schemas and not self._is_declared:
            raise self._no_such_field()

    def read(self, fields: str | None) -> list[dict[str, Any]]:
        """One row, or one for each item."""
        if fields is None:
            return [{}]
        values = json.loads(fields)
        if (name := self._explode) is None:
            return [self._noted(values)]
        self._has_items |= name in values
        if not isinstance(items := values.pop(name, None) or [], list):
            raise self._no_list()
        values = self._noted(values)
        return [
            values
            | self._noted(
                {f"{name}.{key}": own for key, own in item.items()}
                if isinstance(item, dict)
                else ({} if item is None else {name: item})
            )
            for item in items
        ]

    def schema(self) -> pa.Schema:
        if self._explode is not None and not (self._is_declared or self._has_items):
            raise self._no_such_field()
        return pa.schema([column.field(name) for name, column in self._types.items()])

    def _declare_items(self, name: str, part: Mapping[str, Any], root: Mapping[str, Any]) -> None:
        if not isinstance(declared_shape(part, root), list | None):
            raise self._no_list()
        self._is_declared, item = True, resolved(part.get("items"), root)
        for key, own in item.get("properties", {}).items():
            self._declare(f"{name}.{key}", own, root)
        if "properties" not in item and item.get("type", "object") != "object":
            self._declare(name, item, root)

    def _declare(self, name: str, part: Any, root: Mapping[str, Any]) -> None:
        column = self._types[name]
        if (format := resolved(part, root).get("format")) in ("date", "date-time"):
            self._formats[name] = format
        else:
            column.add_shape(declared_shape(part, root))

    def _noted(self, values: dict[str, Any]) -> dict[str, Any]:
        for name, value in values.items():
            stated = None
            if name in self._formats:
                with suppress(TypeError, ValueError):
                    values[name], stated = _moment(value, self._formats[name])
            self._types[name].add(value, stated)
        return values

    def _no_such_field(self) -> InputError:
        has = f"It has: {list_names(self._types)}." if self._types else "It had no env.schema."
        return InputError(f"--explode: the run has no field {self._explode!r}. {has}")

    def _no_list(self) -> InputError:
        return InputError(f"--explode needs a list, and the field {self._explode!r} is none.")


def _moment(text: str, format: str) -> tuple[date, str]:
    if format == "date":
        return date.fromisoformat(text), "date32[day]"
    moment = datetime.fromisoformat(text)
    return moment, _UTC if moment.tzinfo else "timestamp[us]"
