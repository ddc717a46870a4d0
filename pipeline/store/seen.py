"""A set of hashes in 8 bytes each, so that a long run's memory hardly grows."""

from bisect import bisect_left

import numpy as np
import pyarrow.parquet as pq

from rollmill.pipeline.store.folder import RunFolder

_LEAST_TO_MERGE = 1 << 14


class SeenTasks:
    def __init__(self, folder: RunFolder) -> None:
        stored = [
            np.array([_key(text) for text in batch["task_hash"].to_pylist()], np.uint64)
            for file in folder.parts("tasks")
            for batch in pq.ParquetFile(file).iter_batches(columns=["task_hash"])
        ]
        self._sorted = np.concatenate([np.empty(0, np.uint64), *stored])
        self._sorted.sort()
        self._recent: set[int] = set()

    def add(self, task_hash: str) -> bool:
        """Returns whether it is new."""
        key = _key(task_hash)
        if key in self._recent:
            return False
        keys = self._sorted.data  # NumPy's own search would give up the GIL
        if (place := bisect_left(keys, key)) < len(keys) and keys[place] == key:
            return False
        self._recent.add(key)
        if len(self._recent) >= max(_LEAST_TO_MERGE, len(self._sorted) >> 6):
            recent = np.array(sorted(self._recent), np.uint64)
            self._sorted = np.insert(self._sorted, self._sorted.searchsorted(recent), recent)
            self._recent = set()
        return True


def _key(task_hash: str) -> int:
    return int(task_hash[:16], 16)
