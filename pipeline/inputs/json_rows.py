"""JSON Lines and JSON. The content decides which it is, since the suffixes are often mixed up."""

import json
from collections.abc import Iterator
from typing import Any

from rollmill.pipeline import limits
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.column_names import KnownColumns
from rollmill.pipeline.inputs.json_cursor import JsonCursor
from rollmill.pipeline.inputs.lines import numbered_lines
from rollmill.pipeline.inputs.records import PLAIN_COLUMN, DataFile, Record, Unreadable
from rollmill.pipeline.inputs.text_files import DAMAGE_CAUSE, DAMAGE_MARK, open_text
from rollmill.pipeline.inputs.values import as_record

_LONGEST_LINE_PROBED = 1 << 22


def read_json(
    file: DataFile, known: KnownColumns, split: str | None, *, named_as_lines: bool
) -> Iterator[Record | Unreadable]:
    if split is None and _is_one_value_a_line(file, named_as_lines):
        return _read_lines(file)
    return _read_document(file, _find_array_key(file, known, split))


def _is_one_value_a_line(file: DataFile, named_as_lines: bool) -> bool:
    with open_text(file) as text:
        lines = filter(None, map(str.strip, iter(lambda: text.readline(_LONGEST_LINE_PROBED), "")))
        first, second = next(lines, ""), next(lines, "")
    if named_as_lines and first != "{" and not first.startswith("["):
        return True
    try:
        json.loads(first)
    except (ValueError, RecursionError):
        return False
    return bool(second)


def _read_lines(file: DataFile) -> Iterator[Record | Unreadable]:
    with open_text(file) as text:
        for number, line in numbered_lines(text):
            where = f"{file.name}, line {number}"
            if line is None:
                yield Unreadable(limits.row_too_large(), where)
                continue
            # Joined files have a byte-order mark at each joint.
            if not (line := line.strip().removeprefix("\ufeff")):
                continue
            try:
                value = json.loads(line.removesuffix(","))
            except json.JSONDecodeError as error:
                cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
                yield Unreadable(f"not valid JSON ({cause})", where)
            except RecursionError:
                yield Unreadable(limits.row_too_deep(), where)
            except ValueError as error:
                yield Unreadable(f"not valid JSON ({error})", where)
            else:
                yield _as_record(value, line, where)


def _read_document(file: DataFile, array_key: str | None) -> Iterator[Record | Unreadable]:
    with open_text(file) as text:
        cursor = JsonCursor(text, file.name)
        if array_key is not None:
            for key in cursor.members():
                if key == array_key:
                    yield from (_next_record(cursor) for _ in cursor.items())
                else:
                    _skip_value(cursor)
        elif cursor.peek() == "[":
            yield from (_next_record(cursor) for _ in cursor.items())
        else:
            while cursor.peek():
                yield _next_record(cursor)
        if cursor.peek():
            raise cursor.invalid("there is more after its end")


def _find_array_key(file: DataFile, known: KnownColumns, split: str | None) -> str | None:
    """The key under which the file's one object holds the rows; None if the file is not so."""
    first_items: dict[str, Any] = {}
    keys = []
    with open_text(file) as text:
        cursor = JsonCursor(text, file.name)
        if cursor.peek() == "{":
            for key in cursor.members():
                keys.append(key)
                if (first_item := _skip_value(cursor)) is not None:
                    first_items[key] = first_item
            if cursor.peek():
                first_items.clear()

    if split is not None:
        if split not in first_items:
            arrays = ", ".join(first_items) or "none"
            raise InputError(f"{file.name} has no array for `split` {split!r}. It has: {arrays}.")
        return split
    # An array under a column's name, such as `messages`, is a cell of a single row.
    arrays_by_key = {key: item for key, item in first_items.items() if key not in known}
    tables = [key for key, item in arrays_by_key.items() if isinstance(item, dict)]
    candidates = [key for key in tables if known.count_in(arrays_by_key[key])]
    if not candidates and not known.count_in(keys):
        candidates = tables or list(arrays_by_key)
    if len(candidates) > 1:
        raise InputError(
            f"{file.name} has several arrays that could hold the rows: {', '.join(candidates)}. "
            "Choose one with `split`."
        )
    return candidates[0] if candidates else None


def _skip_value(cursor: JsonCursor) -> Any:
    """Passes a value without holding all of an array. Returns an array's first item, else None."""
    if cursor.peek() != "[":
        cursor.value()
        return None
    first_item = None
    for _ in cursor.items():
        item, _text = cursor.value()
        first_item = item if first_item is None else first_item
    return first_item


def _next_record(cursor: JsonCursor) -> Record | Unreadable:
    where = cursor.where
    return _as_record(*cursor.value(), where)


def _as_record(value: Any, text: str, where: str) -> Record | Unreadable:
    if DAMAGE_MARK in text:
        return Unreadable(DAMAGE_CAUSE, where)
    if isinstance(value, str):
        value = {PLAIN_COLUMN: value}
    if not isinstance(value, dict):
        return Unreadable(f"a row must be a JSON object, not {text[:40]}", where)
    return as_record(value, where)
