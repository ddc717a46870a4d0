"""A list in an unnamed temporary file, so that memory holds 8 bytes of each item."""

import os
import pickle
import tempfile
from array import array
from typing import Generic, TypeVar

_T = TypeVar("_T")


class DiskList(Generic[_T]):
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._ends = array("q", [0])

    def __len__(self) -> int:
        return len(self._ends) - 1

    def append(self, item: _T) -> int:
        """Returns its position."""
        content = pickle.dumps(item)
        if self._file.write(content) != len(content):
            raise OSError(f"{tempfile.gettempdir()} is full")
        self._ends.append(self._ends[-1] + len(content))
        return len(self) - 1

    def __getitem__(self, position: int) -> _T:
        start, end = self._ends[position : position + 2]
        item: _T = pickle.loads(os.pread(self._file.fileno(), end - start, start))
        return item

    def __del__(self) -> None:
        self._file.close()
