"""Which tasks a run has stored, and which its rows refer to though their file was lost."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Any

import duckdb
import numpy as np
import pyarrow.parquet as pq

from rollmill.pipeline.hashing import stable_hash
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.views import connect
from rollmill.schemas.records import TaskRecord
from rollmill.schemas.tables import TASK_COLUMNS

_LEAST_TO_MERGE = 1 << 14
_WITHOUT_TASK = """
SELECT * FROM (FROM rollouts UNION ALL BY NAME FROM evals) ANTI JOIN tasks USING (task_hash)
"""
_LOST = f"""
SELECT DISTINCT ON (task_hash) {", ".join(TASK_COLUMNS)}, task_index,
       CASE WHEN eval_id IS NULL THEN 'train' ELSE 'eval' END AS split
FROM ({_WITHOUT_TASK})
"""


class SeenTasks:
    """The stored tasks' hashes in 8 bytes each, so that a long run's memory hardly grows."""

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


def lost_tasks(folder: RunFolder) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each one's index, and the columns that its rows still have."""
    with connect(folder) as database:
        database.execute(_LOST)
        while rows := database.fetchmany(1024):
            for *shared, index, split in rows:
                yield index, {**dict(zip(TASK_COLUMNS, shared, strict=True)), "split": split}


def tasks_known_from_rows(folder: RunFolder) -> Iterator[TaskRecord]:
    """Those whose hash proves that they had no payload, which only `tasks` holds."""
    for _, own in lost_tasks(folder):
        hashes = (
            stable_hash(own["prompt_hash"], own["answer"], name, own["level"], None)
            for name in (None, own["task_id"])
        )
        if own["task_hash"] in hashes:
            yield TaskRecord(**own, payload=None, original_prompt=None)


def count_lost_tasks(database: duckdb.DuckDBPyConnection) -> int:
    [(count,)] = database.sql(f"SELECT count(DISTINCT task_hash) FROM ({_WITHOUT_TASK})").fetchall()
    return int(count)
