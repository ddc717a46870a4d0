"""One end of the two pipes between the program and its tests. A message is a line of JSON.

An instance that the tests make of their own class, such as a list's node, has a twin in the
program. Its attributes go with each message that reaches it, so either side may change them.
"""

import contextlib
import json
from typing import Any, BinaryIO

from . import plain_data


class Connection:
    def __init__(self, incoming: BinaryIO, outgoing: BinaryIO) -> None:
        self._incoming, self._outgoing = incoming, outgoing
        self._twins: dict[int, Any] = {}
        self._twin_numbers: dict[int, int] = {}
        self._reached: list[int] = []
        self._is_reached: set[int] = set()
        self.twins_received: list[Any] = []

    def send(self, value: object) -> None:
        outer = self._reached, self._is_reached  # An iterator in `value` may call the program.
        self._reached, self._is_reached = [], set()
        try:
            encoded, states = self.encode(value), []
            for number in self._reached:  # It grows meanwhile. Recursion would fail on a long list.
                twin = self._twins[number]
                states.append([self.encode(twin), self.encode(attributes(twin))])
        finally:
            self._reached, self._is_reached = outer
        self._outgoing.write(json.dumps([encoded, states]).encode() + b"\n")
        self._outgoing.flush()

    def receive(self) -> Any:
        if not (line := self._incoming.readline()):
            raise EOFError
        encoded, states = json.loads(line)
        self.twins_received = [self.decode(twin) for twin, _ in states]
        for (_, number, _), state in reversed(states):  # A set needs its members to be complete.
            for name, value in self.decode(state).items():
                if not name.startswith("__"):
                    object.__setattr__(self._twins[number], name, value)
        return self.decode(encoded)

    def encode(self, value: Any) -> Any:
        if type(value) in plain_data.SCALARS:
            return value
        if (number := self._twin_numbers.get(id(value))) is None:
            return self.encode_other(value)
        if number not in self._is_reached:
            self._is_reached.add(number)
            self._reached.append(number)
        return ["twin", number, type(value).__name__]

    def decode(self, encoded: Any) -> Any:
        if type(encoded) in plain_data.SCALARS:
            return encoded
        if encoded[0] == "twin" and encoded[1] in self._twins:
            return self._twins[encoded[1]]
        return self.decode_other(encoded)

    def encode_other(self, value: Any) -> Any:
        return plain_data.encode(value, self.encode)

    def decode_other(self, encoded: Any) -> Any:
        return plain_data.decode(encoded, self.decode)

    def add_twin(self, instance: Any, number: int | None = None) -> Any:
        number = len(self._twins) if number is None else number
        self._twins[number], self._twin_numbers[id(instance)] = instance, number
        return instance


def attributes(instance: Any) -> dict[str, Any]:
    found = dict(getattr(instance, "__dict__", {}))
    for kind in type(instance).__mro__:
        for name, member in vars(kind).items():
            if type(member).__name__ == "member_descriptor":  # One of `__slots__`.
                with contextlib.suppress(AttributeError):
                    found[name] = member.__get__(instance)
    return found
