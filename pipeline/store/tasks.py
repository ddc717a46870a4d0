"""Which tasks a run has stored, and which its rows refer to though their file was lost."""

from collections.abc import Iterator
from typing import Any

import duckdb
import pyarrow.parquet as pq

from rollmill.pipeline.envs.hash_set import HashSet
from rollmill.pipeline.envs.task import without_repeat
from rollmill.pipeline.hashing import stable_hash
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.views import connect
from rollmill.schemas.records import TaskRecord
from rollmill.schemas.tables import TASK_COLUMNS

_WITHOUT_TASK = """
SELECT * FROM (FROM rollouts UNION ALL BY NAME FROM evals) ANTI JOIN tasks USING (task_hash)
"""
_LOST = f"""
SELECT DISTINCT ON (task_hash) {", ".join(TASK_COLUMNS)}, task_index,
       CASE WHEN eval_id IS NULL THEN 'train' ELSE 'eval' END AS split
FROM ({_WITHOUT_TASK})
"""


class SeenTasks(HashSet):
    def __init__(self, folder: RunFolder) -> None:
        super().__init__(
            batch["task_hash"].to_pylist()
            for file in folder.parts("tasks")
            for batch in pq.ParquetFile(file).iter_batches(columns=["task_hash"])
        )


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
        if without_repeat(own["task_hash"]) in hashes:
            yield TaskRecord(**own, payload=None, original_prompt=None)


def count_lost_tasks(database: duckdb.DuckDBPyConnection) -> int:
    [(count,)] = database.sql(f"SELECT count(DISTINCT task_hash) FROM ({_WITHOUT_TASK})").fetchall()
    return int(count)
