"""An imported group's payload has lists with an entry for each rollout, such as its whole text."""

import json

import polars as pl
import pyarrow as pa

# A group's payload is with the task of its first row, which a copy of the group shares.
GONE_BY_TASK = """
SELECT task_hash, max(size) AS size, list(sample_index) AS gone FROM (
    SELECT task_hash, sample_index, max(group_size) AS size FROM (
        SELECT arg_min(task_hash, sample_index) OVER (PARTITION BY seq) AS task_hash,
               sample_index, group_size, outcomes.removed
        FROM rollouts JOIN outcomes ON place = _place
        WHERE source = 'imported'
    ) SEMI JOIN (SELECT task_hash FROM tasks WHERE payload IS NOT NULL) USING (task_hash)
    GROUP BY task_hash, sample_index
    HAVING bool_and(removed)
)
GROUP BY task_hash
"""


def without_removed(payloads: pa.Array, marks: pl.DataFrame) -> pa.Array:
    """`marks` has each task's `size` and `gone`."""
    if not marks["gone"].count():
        return payloads
    rows = zip(payloads.to_pylist(), marks["size"], marks["gone"].to_list(), strict=True)
    return pa.array([_emptied(*row) if row[2] else row[0] for row in rows], payloads.type)


def _emptied(payload: str | None, size: int, gone: list[int]) -> str | None:
    try:
        content = json.loads(payload or "")
    except (ValueError, RecursionError):
        return payload
    for value in content.values() if isinstance(content, dict) else ():
        if isinstance(value, list) and len(value) == size:
            value[:] = [None if place in gone else own for place, own in enumerate(value)]
    return json.dumps(content, ensure_ascii=False)
