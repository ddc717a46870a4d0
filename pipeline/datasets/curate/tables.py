"""The new run's tables: the parents' rows with every column, new ids, and the steps' marks."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import polars as pl
import pyarrow as pa

from rollmill.pipeline.datasets.curate.database import CurationDatabase
from rollmill.pipeline.datasets.curate.parents import Parent
from rollmill.pipeline.progress import Progress
from rollmill.pipeline.store.sampled import BY_ROW, FIRST_VERDICT, OUTCOME
from rollmill.schemas.tables import SCHEMAS, TASK_COLUMNS

_OUTCOMES = "SELECT seq, kept, removed, drop_reason FROM outcomes ORDER BY row_id"
# Of the groups whose marks change for the first time. The others' are in the parents' metrics.
_FIRST_VERDICTS = f"""
SELECT _parent, min(round) AS round, group_id AS text, if(
    list_contains({{by_row}}, _parent) AND {OUTCOME} IN ('kept', 'cut_off', 'not_passed'),
    '{BY_ROW}', {OUTCOME}
) AS name
FROM rollouts
JOIN (SELECT row_id AS _row_id, removed AS goes, kept AS stays_kept FROM outcomes) USING (_row_id)
ANTI JOIN (SELECT _parent, text AS group_id FROM metrics WHERE stage = '{FIRST_VERDICT}')
    USING (_parent, group_id)
GROUP BY _parent, group_id
HAVING bool_or(goes OR stays_kept <> kept) AND NOT bool_or(removed)
ORDER BY min(_row_id)
"""

# A group's payload is with the task of its first row, which a copy of the group shares.
_REMOVED_BY_TASK = """
SELECT task_hash, max(size) AS size, list(sample_index) AS removed_samples FROM (
    SELECT task_hash, sample_index, max(group_size) AS size FROM (
        SELECT arg_min(task_hash, sample_index) OVER (PARTITION BY seq) AS task_hash,
               sample_index, group_size, outcomes.removed
        FROM rollouts JOIN outcomes ON row_id = _row_id
        WHERE source = 'imported'
    ) SEMI JOIN (SELECT task_hash FROM tasks WHERE payload IS NOT NULL) USING (task_hash)
    GROUP BY task_hash, sample_index
    HAVING bool_and(removed)
)
GROUP BY task_hash
"""
# A row that has left one run's file may still be in another's.
_TASK_MARKS = f"""
SELECT row_number() OVER (
           PARTITION BY task_hash ORDER BY row_number IS NULL AND columns IS NOT NULL, _row_id
       ) = 1 AS is_first,
       size, removed_samples
FROM tasks LEFT JOIN ({_REMOVED_BY_TASK}) USING (task_hash) ORDER BY _row_id
"""
_FIRST_WITHOUT_TASK = """
SELECT first IS NOT NULL AS is_first FROM row_info LEFT JOIN (
    SELECT min(_row_id) AS first FROM rollouts ANTI JOIN tasks USING (task_hash) GROUP BY task_hash
) ON row_id = first
ORDER BY row_id
"""
_STAGE = pl.col("stage")
_NAMES_A_GROUP = (_STAGE == FIRST_VERDICT) | ((_STAGE == "round") & (pl.col("name") == "too_stale"))


class CuratedTables:
    def __init__(self, db: CurationDatabase, run_id: str) -> None:
        self._db, self._run_id = db, run_id
        # Each run numbers its own policies, so the histories of several would read as one.
        self._has_history = len(db.parents) == 1

    def rollouts(self) -> Iterator[pa.RecordBatch]:
        outcomes, done = _AlignedRows(self._db.stream(_OUTCOMES)), 0
        with Progress("Writing", self._db.num_rows, "rollouts") as progress:
            for parent, batch in self._batches("rollouts"):
                own = outcomes.take(batch)
                marks = {name: own[name] for name in ("kept", "removed", "drop_reason")}
                yield self._with_new_ids(parent, batch, group_seq=own["seq"], **marks)
                progress.update(done := done + len(batch))

    def tasks(self) -> Iterator[pa.RecordBatch]:
        """Each once. A dataset may come without them, and then its rollouts say what they know."""
        marks = _AlignedRows(self._db.stream(_TASK_MARKS))
        for _, batch in self._batches("tasks"):
            own = marks.take(batch)
            changed = self._with_columns(batch, payload=_without_removed(batch["payload"], own))
            yield changed.filter(own["is_first"].to_numpy())
        if not any(parent.lacks_task_rows() for parent in self._db.parents):
            return
        firsts = _AlignedRows(self._db.stream(_FIRST_WITHOUT_TASK))
        for _, batch in self._batches("rollouts", TASK_COLUMNS):
            known = batch.filter(firsts.take(batch)["is_first"].to_numpy())
            task = _with_schema(pl.DataFrame(known), "tasks")
            yield self._with_columns(task, split=pa.repeat("train", len(task)))

    def judgements(self) -> Iterator[pa.RecordBatch]:
        held_out = self._db.connection.sql("SELECT DISTINCT group_id FROM evals").pl().to_series()
        for parent, batch in self._batches("judgements"):
            if not self._has_history:
                batch = batch.filter(
                    ~pl.Series(batch["group_id"]).is_in(held_out.implode()).to_numpy()
                )
            shown = pl.Series(batch["rollout_ids"]).list.eval(self._new_id(parent, pl.element()))
            ids = self._new_ids(parent, batch, "judgement_id", "group_id")
            yield self._with_columns(batch, rollout_ids=shown, **ids)

    def evals(self) -> Iterator[pa.RecordBatch]:
        if self._has_history:
            for parent, batch in self._batches("evals"):
                yield self._with_new_ids(parent, batch)

    def metrics(self) -> Iterator[pa.RecordBatch]:
        """The counts of an earlier curation are left to the caller, who counts again."""
        wanted = _STAGE != "curate" if self._has_history else _STAGE == FIRST_VERDICT
        for parent, batch in self._batches("metrics"):
            yield self._metrics(parent, pl.DataFrame(batch).filter(wanted))
        by_row = [n for n, own in enumerate(self._db.parents) if own.filter.keep == "passed"]
        for verdicts in self._db.stream(_FIRST_VERDICTS.format(by_row=by_row)):
            for (number,), own in verdicts.group_by("_parent", maintain_order=True):
                rows = own.with_columns(stage=pl.lit(FIRST_VERDICT), created_at=datetime.now(UTC))
                yield self._metrics(self._db.parents[number], rows)

    def _metrics(self, parent: Parent, rows: pl.DataFrame) -> pa.RecordBatch:
        text = pl.when(_NAMES_A_GROUP).then(self._new_id(parent, pl.col("text"))).otherwise("text")
        return self._with_columns(_with_schema(rows.with_columns(text=text), "metrics"))

    def _batches(
        self, table: str, columns: list[str] | None = None
    ) -> Iterator[tuple[Parent, pa.RecordBatch]]:
        for parent in self._db.parents:
            yield from ((parent, batch) for batch in parent.batches(table, columns or ()))

    def _with_new_ids(
        self, parent: Parent, batch: pa.RecordBatch, **columns: Any
    ) -> pa.RecordBatch:
        ids = self._new_ids(parent, batch, "rollout_id", "group_id")
        return self._with_columns(batch, parent_rollout_id=batch["rollout_id"], **ids, **columns)

    def _new_ids(self, parent: Parent, batch: pa.RecordBatch, *names: str) -> dict[str, pl.Series]:
        old = pl.DataFrame(batch.select(names))
        return old.select(
            self._new_id(parent, pl.col(name)).alias(name) for name in names
        ).to_dict()

    def _new_id(self, parent: Parent, old: pl.Expr) -> pl.Expr:
        """From the old id alone, so that tables which refer to each other need no join."""
        number = next(n for n, own in enumerate(self._db.parents) if own is parent)
        own_part = old.str.strip_prefix(f"{parent.description['run_id']}-")
        return pl.lit(f"{self._run_id}-{number}-") + own_part

    def _with_columns(self, batch: pa.RecordBatch, **columns: Any) -> pa.RecordBatch:
        for name, values in {"run_id": pa.repeat(self._run_id, len(batch)), **columns}.items():
            array = values.rechunk().to_arrow() if isinstance(values, pl.Series) else values
            field = batch.schema.field(name)
            batch = batch.set_column(batch.schema.names.index(name), field, array.cast(field.type))
        return batch


class _AlignedRows:
    """Hands out an ordered query's rows in pieces as long as the batches that they belong to."""

    def __init__(self, frames: Iterator[pl.DataFrame]) -> None:
        self._frames, self._waiting = frames, pl.DataFrame()

    def take(self, batch: pa.RecordBatch) -> pl.DataFrame:
        while len(self._waiting) < len(batch):
            more = next(self._frames)
            self._waiting = pl.concat([self._waiting, more]) if len(self._waiting) else more
        taken, self._waiting = self._waiting[: len(batch)], self._waiting[len(batch) :]
        return taken.rechunk()


def _with_schema(rows: pl.DataFrame, table: str) -> pa.RecordBatch:
    """Null in each of the table's columns that the rows lack."""
    columns = [
        rows[field.name].rechunk().to_arrow().cast(field.type)
        if field.name in rows
        else pa.nulls(len(rows), field.type)
        for field in SCHEMAS[table]
    ]
    return pa.record_batch(columns, schema=SCHEMAS[table])


def _without_removed(payloads: pa.Array, marks: pl.DataFrame) -> pa.Array:
    """An imported group's payload has lists with an entry for each rollout, such as its text.

    `marks` has each task's `size` and `removed_samples`.
    """
    if not marks["removed_samples"].count():
        return payloads
    rows = zip(payloads.to_pylist(), marks["size"], marks["removed_samples"].to_list(), strict=True)
    return pa.array([_null_entries(*row) if row[2] else row[0] for row in rows], payloads.type)


def _null_entries(payload: str | None, size: int, removed_samples: list[int]) -> str | None:
    try:
        content = json.loads(payload or "")
    except (ValueError, RecursionError):
        return payload
    for value in content.values() if isinstance(content, dict) else ():
        if isinstance(value, list) and len(value) == size:
            value[:] = [None if n in removed_samples else own for n, own in enumerate(value)]
    return json.dumps(content, ensure_ascii=False)
