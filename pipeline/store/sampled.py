"""A run's rows as they were sampled, whatever curation and publishing selected later.

Curation judges a group again when it loses rows, and notes the filter's first verdict in `metrics`.
Publishing leaves removed rows out, and puts their numbers, without any text, under `removed/`.
"""

from collections.abc import Iterator
from typing import Literal

import duckdb
import pyarrow as pa

from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.sources import RunSource
from rollmill.pipeline.store.views import connect, file_queries, union
from rollmill.schemas.tables import SCHEMAS

REMOVED = "removed"
"""The folder."""
UNPUBLISHED_TASK = "0" * 32
"""In its rows, the id and the hashes of every task that is not published."""
FIRST_VERDICT = "sampled"
"""The stage of such a metric. Its name is `kept` or the drop reason, and its text the group."""
BY_ROW = "passed"
"""Its name where the filter judged each row by itself."""
OUTCOME = """
CASE WHEN bool_or(kept) THEN 'kept'
     ELSE coalesce(max(drop_reason) FILTER (status = 'ok'), 'error') END
"""
"""Aggregates rows to what the filter made of them."""

POLICY = "coalesce(policy_id, model, '')"
HAS_PASS_RATE = "status = 'ok' AND source <> 'demonstration' AND score_kind <> 'relative'"
SAMPLES = """
CASE WHEN source = 'imported' AND completion_tokens IS NULL AND pass_rate > 0
     THEN 1 / pass_rate ELSE 1 END
"""
"""How many a row stands for: an imported dump holds only its right answers."""
TURN = "hash(task_index, round, regexp_replace(group_id, '-[0-9]+(r[0-9]+)?$', ''))"
"""The same for a group and its later tries, also among the groups of other runs."""
CUT_OFF_AND_MADE_AGAIN = f"""group_id IN (
    SELECT group_id FROM (
        SELECT group_id, group_seq, task_hash, {TURN} AS turn,
               bool_or(finish_reason = 'length') AS cut
        FROM rollouts
        WHERE task_hash IN (SELECT task_hash FROM rollouts WHERE finish_reason = 'length')
        GROUP BY ALL
    ) QUALIFY cut AND group_seq < max(group_seq) OVER (PARTITION BY task_hash, turn)
)"""
"""Such a try has a score, but its task's pass rate is that under the higher token limit."""

_FIRST_VERDICTS = f"""
SELECT text AS group_id, arg_max(name, created_at) AS name
FROM metrics WHERE stage = '{FIRST_VERDICT}' GROUP BY ALL
"""
_FIRST_REASON = f"""CASE
    WHEN status <> 'ok' THEN 'error'
    WHEN name <> '{BY_ROW}' THEN nullif(name, 'kept')
    WHEN finish_reason = 'length' THEN 'cut_off'
    WHEN NOT coalesce(correct, if(score_kind = 'relative', score > 0, score >= 0.5))
        THEN 'not_passed'
END"""
_AS_FIRST_JUDGED = f"""
SELECT with_removed.* REPLACE (
    if(name IS NULL, kept, {_FIRST_REASON} IS NULL) AS kept,
    if(name IS NULL, drop_reason, {_FIRST_REASON}) AS drop_reason,
    removed AND name IS NULL AS removed
)
FROM with_removed LEFT JOIN ({_FIRST_VERDICTS}) USING (group_id)
"""
_UNACCOUNTED = """
SELECT removed - (SELECT count(*) FROM with_removed WHERE removed)
FROM (SELECT sum(value)::BIGINT AS removed FROM metrics WHERE stage = 'curate')
WHERE removed > 0
"""
_ROWS_AT_ONCE = 2048


def removed_files(source: RunSource, table: str) -> list[str]:
    if isinstance(source, RunFolder):
        return [str(path) for path in source.parts(f"{REMOVED}/{table}")]
    own = (name for name in source.names if name.startswith(f"{REMOVED}/{table}/"))
    return [f"{source.path}/{name}" for name in own if name.endswith(".parquet")]


def connect_sampled(
    *sources: RunSource,
    rollouts: Literal["stored", "with_removed", "sampled"] = "sampled",
    bounded: bool = True,
) -> duckdb.DuckDBPyConnection:
    """As `connect`, with three more views, one of which takes the place of `rollouts`.

    stored         the table as it is
    with_removed   and the rows that publishing left out
    sampled        those rows, with the marks that they had before curation
    """
    connection = connect(*sources, bounded=bounded)
    connection.execute("ALTER VIEW rollouts RENAME TO stored")
    connection.execute("ALTER VIEW judgements RENAME TO stored_judgements")

    def whole(view: str, table: str) -> str:
        listed = {source: removed_files(source, table) for source in sources}
        return union([f"FROM {view}", *file_queries(table, listed)])

    is_curated = connection.execute(f"{_FIRST_VERDICTS} LIMIT 1").fetchall()
    views = {
        "with_removed": whole("stored", "rollouts"),
        "sampled": _AS_FIRST_JUDGED if is_curated else "FROM with_removed",
        "rollouts": f"FROM {rollouts}",
        "judgements": "FROM stored_judgements"
        if rollouts == "stored"
        else whole("stored_judgements", "judgements"),
    }
    for name, select in views.items():
        connection.execute(f"CREATE VIEW {name} AS {select}")
    return connection


def incomplete_figures(connection: duckdb.DuckDBPyConnection) -> str | None:
    """A warning, for a dataset that has neither its removed rows nor their numbers."""
    for (count,) in connection.execute(_UNACCOUNTED).fetchall():
        if count > 0:
            return (
                f"Curation removed {count:,} rows of which this dataset holds nothing, so figures "
                "about sampling cover only the rest. Curate its parents and publish it again."
            )
    return None


def whole_groups(source: RunSource) -> Iterator[pa.RecordBatch]:
    """A published run's rollouts, with the removed ones back in their groups."""
    with connect_sampled(source, rollouts="with_removed") as connection:
        ordered = connection.sql("FROM rollouts ORDER BY group_seq, sample_index")
        for batch in ordered.to_arrow_reader(_ROWS_AT_ONCE):
            yield batch.cast(SCHEMAS["rollouts"])
