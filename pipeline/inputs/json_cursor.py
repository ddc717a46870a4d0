"""Steps through JSON text of any size, a value at a time, and knows what line it is on.

Streaming parsers give no line numbers, and refuse the NaN and very long integers that Python
writes. So this slides a window over the text and leaves the parsing to the standard library.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from rollmill.pipeline import limits
from rollmill.pipeline.errors import InputError

_WINDOW = 1 << 16
_LONGEST_TOKEN = 16  # What ends nearer than this to the window's edge may only be cut off.
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder()


class JsonCursor:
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
