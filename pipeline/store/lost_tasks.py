"""Tasks whose file was lost, made again from the rows that refer to them."""

from collections.abc import Iterator
from typing import Any

from rollmill.pipeline.hashing import stable_hash
from rollmill.pipeline.store.check_rows import WITHOUT_TASK
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.views import connect
from rollmill.schemas.records import TaskRecord
from rollmill.schemas.tables import SCHEMAS

_SHARED = [name for name in SCHEMAS["tasks"].names if name in SCHEMAS["rollouts"].names]
_LOST = f"""
SELECT DISTINCT ON (task_hash) {", ".join(_SHARED)}, task_index,
       CASE WHEN eval_id IS NULL THEN 'train' ELSE 'eval' END AS split
FROM ({WITHOUT_TASK})
"""


def lost_tasks(folder: RunFolder) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each one's index, and the columns that its rows still have."""
    with connect(folder) as database:
        database.execute(_LOST)
        while rows := database.fetchmany(1024):
            for *shared, index, split in rows:
                yield index, {**dict(zip(_SHARED, shared, strict=True)), "split": split}


def tasks_known_from_rows(folder: RunFolder) -> Iterator[TaskRecord]:
    """Those whose hash proves that they had no payload, which only `tasks` holds."""
    for _, own in lost_tasks(folder):
        hashes = (
            stable_hash(own["prompt_hash"], own["answer"], name, own["level"], None)
            for name in (None, own["task_id"])
        )
        if own["task_hash"] in hashes:
            yield TaskRecord(**own, payload=None, original_prompt=None)
