"""A list in an unnamed temporary file, so that memory holds 8 bytes of each item."""

import os
import pickle
import tempfile
from array import array
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, TypeVar, overload

_T = TypeVar("_T")


class DiskList(Sequence[_T]):
    def __init__(self, items: Iterable[_T] = ()) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._ends = array("q", [0])
        for item in items:
            self.append(item)

    def __len__(self) -> int:
        return len(self._ends) - 1

    @property
    def bytes(self) -> int:
        return self._ends[-1]

    def append(self, item: _T) -> int:
        """Returns its position."""
        self.extend([item])
        return len(self) - 1

    def extend(self, items: Iterable[_T]) -> None:
        """Another thread may read meanwhile, so they count only when they are written."""
        pieces = list(map(pickle.dumps, items))
        if self._file.write(content := b"".join(pieces)) != len(content):
            raise OSError(f"{tempfile.gettempdir()} is full")
        self._ends.extend(list(accumulate(map(len, pieces), initial=self.bytes))[1:])

    @overload
    def __getitem__(self, index: int) -> _T: ...
    @overload
    def __getitem__(self, index: slice) -> list[_T]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(position := range(len(self))[index], range):
            return [self[own] for own in position]
        start, end = self._ends[position : position + 2]
        return pickle.loads(os.pread(self._file.fileno(), end - start, start))

    def __del__(self) -> None:
        self._file.close()
