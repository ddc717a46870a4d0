"""A set of hashes in 8 bytes each, so that a million tasks take little memory."""

from bisect import bisect_left
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from rollmill.pipeline.envs.task import repeat_in

_LEAST_TO_MERGE = 1 << 14


class HashSet:
    def __init__(self, batches: Iterable[list[str]] = ()) -> None:
        self._sorted = np.concatenate([np.empty(0, np.uint64), *map(_short_hashes, batches)])
        self._sorted.sort()
        self._recent: set[int] = set()

    def __contains__(self, text: str) -> bool:
        return self._has(short_hash(text))

    def add(self, text: str) -> bool:
        """Returns whether it is new."""
        if self._has(key := short_hash(text)):
            return False
        self._recent.add(key)
        if len(self._recent) >= max(_LEAST_TO_MERGE, len(self._sorted) >> 6):
            recent = np.array(sorted(self._recent), np.uint64)
            self._sorted = np.insert(self._sorted, self._sorted.searchsorted(recent), recent)
            self._recent = set()
        return True

    def _has(self, key: int) -> bool:
        keys = self._sorted.data  # NumPy's own search would give up the GIL
        place = bisect_left(keys, key)
        return key in self._recent or (place < len(keys) and keys[place] == key)


def short_hash(text: str) -> int:
    """Of a task's hash, with its `repeat`."""
    return int(text[:16], 16) ^ repeat_in(text)


def _short_hashes(texts: list[str]) -> NDArray[np.uint64]:
    """`short_hash` of each. It is quick where none has a `repeat`."""
    joined = "".join(texts)
    if "-" in joined or len(joined) != 32 * len(texts):
        return np.fromiter(map(short_hash, texts), np.uint64)
    return np.frombuffer(bytes.fromhex(joined), ">u8")[::2].astype(np.uint64)
