"""Notes on work that is paid for but unfinished, such as the segments of replies in flight.

They may have millions of tokens, so each is encoded once, and decoded only when it is asked for.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import orjson


def as_json(value: object) -> bytes:
    try:
        # A copy, as orjson's own result keeps its whole buffer, which can be many times its size.
        return bytes(memoryview(orjson.dumps(value)))
    except TypeError:  # a user's or a provider's value, such as a huge integer, must stop no run
        return json.dumps(value, default=str, skipkeys=True).encode()


def encode_note(note: object) -> bytes | None:
    """Bytes are a note that is encoded already."""
    return note if note is None or isinstance(note, bytes) else as_json(note)


def decode_note(encoded: bytes | None) -> Any:
    return None if encoded is None else json.loads(encoded)  # orjson would round a huge integer


class Notes(Mapping[str, Any]):
    """By key. Among changes to the notes, None releases a key."""

    def __init__(self, notes: Mapping[str, object] | None = None) -> None:
        self.encoded: dict[str, bytes | None] = {}
        self.size = 0
        for key, note in (notes or {}).items():
            self.put(key, note)

    def __getitem__(self, key: str) -> Any:
        return decode_note(self.encoded[key])

    def __contains__(self, key: object) -> bool:
        return key in self.encoded

    def __iter__(self) -> Iterator[str]:
        return iter(self.encoded)

    def __len__(self) -> int:
        return len(self.encoded)

    def put(self, key: str, note: object) -> None:
        self.take(key)
        self.encoded[key] = encoded = encode_note(note)
        self.size += len(encoded or b"")

    def take(self, key: str) -> bytes | None:
        encoded = self.encoded.pop(key, None)
        self.size -= len(encoded or b"")
        return encoded

    def apply(self, changes: "Notes") -> None:
        for key, encoded in changes.encoded.items():
            if encoded is None:
                self.take(key)
            else:
                self.put(key, encoded)

    def in_parts(self, size: int) -> Iterator["Notes"]:
        """Each ends with the note that brings it to so many bytes."""
        part = Notes()
        for key, encoded in self.encoded.items():
            part.put(key, encoded)
            if part.size >= size:
                yield part
                part = Notes()
        if part:
            yield part
