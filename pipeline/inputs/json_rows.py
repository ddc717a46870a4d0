"""JSON Lines and JSON. The content decides which it is, since the suffixes are often mixed up."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from rollmill.pipeline import limits
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.column_names import KnownColumns
from rollmill.pipeline.inputs.records import (
    PLAIN_COLUMN,
    DataFile,
    RawRow,
    UnreadableRow,
    as_raw_row,
)
from rollmill.pipeline.inputs.text_files import DAMAGE_CAUSE, DAMAGE_MARK, numbered_lines, open_text

_WINDOW = 1 << 16
_LONGEST_TOKEN = 16  # What ends nearer than this to the window's edge may only be cut off.
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder()
_LONGEST_LINE_PROBED = 1 << 22


def read_json(
    file: DataFile, known: KnownColumns, split: str | None, *, named_as_lines: bool
) -> Iterator[RawRow | UnreadableRow]:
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


def _read_lines(file: DataFile) -> Iterator[RawRow | UnreadableRow]:
    with open_text(file) as text:
        for number, line in numbered_lines(text):
            where = f"{file.name}, line {number}"
            if line is None:
                yield UnreadableRow(limits.row_too_large(), where)
                continue
            # Joined files have a byte-order mark at each joint.
            if not (line := line.strip().removeprefix("\ufeff")):
                continue
            try:
                value = json.loads(line.removesuffix(","))
            except json.JSONDecodeError as error:
                cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
                yield UnreadableRow(f"not valid JSON ({cause})", where)
            except RecursionError:
                yield UnreadableRow(limits.row_too_deep(), where)
            except ValueError as error:
                yield UnreadableRow(f"not valid JSON ({error})", where)
            else:
                yield _as_record(value, line, where)


def _read_document(file: DataFile, array_key: str | None) -> Iterator[RawRow | UnreadableRow]:
    with open_text(file) as text:
        cursor = _JsonCursor(text, file.name)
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
        cursor = _JsonCursor(text, file.name)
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


class _JsonCursor:
    """Steps through JSON text of any size, a value at a time, and knows what line it is on.

    Streaming parsers give no line numbers, and refuse the NaN and very long integers that Python
    writes. So this slides a window over the text and leaves the parsing to the standard library.
    """

    def __init__(self, text: TextIO, name: str) -> None:
        self._text = text
        self._name = name
        self._window = ""
        self._position = 0
        self._line = 1

    @property
    def where(self) -> str:
        self.peek()
        return f"{self._name}, line {self._line}"

    def peek(self) -> str:
        """The next character that is not white space; empty at the end."""
        while True:
            space = _SPACE.match(self._window, self._position)
            self._move_to(space.end() if space else self._position)
            if self._position < len(self._window) or not self._read_more():
                return self._window[self._position : self._position + 1]

    def value(self) -> tuple[Any, str]:
        """The next value, and its text."""
        self.peek()
        while True:
            edge = len(self._window) - _LONGEST_TOKEN
            try:
                value, end = _DECODER.raw_decode(self._window, self._position)
            except json.JSONDecodeError as error:
                cut_off = error.pos > edge or error.msg.startswith("Unterminated string")
                if cut_off and self._read_more():
                    continue
                self._move_to(error.pos)
                raise self.invalid(error.msg.removesuffix(" at")) from error
            except RecursionError:
                raise self._refusal(limits.row_too_deep()) from None
            except ValueError as error:
                raise self.invalid(str(error)) from error
            if end - self._position > limits.ROW_CHARS:
                raise self._refusal(limits.row_too_large())
            if end <= edge or not self._read_more():
                text = self._window[self._position : end]
                self._move_to(end)
                return value, text

    def items(self) -> Iterator[None]:
        """Stops before each item of the array or object that comes next; the caller reads it."""
        closer = "]" if self._take("[{") == "[" else "}"
        while self.peek() != closer:
            yield
            if self.peek() != closer:
                self._take(",")
        self._take(closer)

    def members(self) -> Iterator[str]:
        """Stops before each value of the object that comes next; the caller reads it."""
        for _ in self.items():
            if self.peek() != '"':
                raise self.invalid("expected a name in double quotes")
            key, _text = self.value()
            self._take(":")
            yield key

    def invalid(self, cause: str) -> InputError:
        return self._refusal(f"not valid JSON ({cause})")

    def _refusal(self, cause: str) -> InputError:
        return InputError(f"{self._name}, line {self._line}: {cause}.")

    def _take(self, allowed: str) -> str:
        found = self.peek()
        if not found or found not in allowed:
            raise self.invalid(f"expected {allowed!r}" if found else "the file ends too early")
        self._position += 1
        return found

    def _move_to(self, position: int) -> None:
        self._line += self._window.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        held = len(self._window) - self._position
        if (room := limits.ROW_CHARS + 2 * _LONGEST_TOKEN - held) <= 0:
            raise self._refusal(limits.row_too_large())
        # Doubling keeps the repeated attempts at one very large value linear in its size.
        more = self._text.read(min(room, max(_WINDOW, held)))
        if more:
            self._window, self._position = self._window[self._position :] + more, 0
        return bool(more)


def _skip_value(cursor: _JsonCursor) -> Any:
    """Passes a value without holding all of an array. Returns an array's first item, else None."""
    if cursor.peek() != "[":
        cursor.value()
        return None
    first_item = None
    for _ in cursor.items():
        item, _text = cursor.value()
        first_item = item if first_item is None else first_item
    return first_item


def _next_record(cursor: _JsonCursor) -> RawRow | UnreadableRow:
    where = cursor.where
    return _as_record(*cursor.value(), where)


def _as_record(value: Any, text: str, where: str) -> RawRow | UnreadableRow:
    if DAMAGE_MARK in text:
        return UnreadableRow(DAMAGE_CAUSE, where)
    if isinstance(value, str):
        value = {PLAIN_COLUMN: value}
    if not isinstance(value, dict):
        return UnreadableRow(f"a row must be a JSON object, not {text[:40]}", where)
    return as_raw_row(value, where)
