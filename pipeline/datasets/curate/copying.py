"""The parents' tables as those of the new run: new ids, and the ledger's decisions."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import polars as pl
import pyarrow as pa

from rollmill.pipeline.datasets.curate.ledger import InStep, Ledger
from rollmill.pipeline.datasets.curate.parents import Parent
from rollmill.pipeline.datasets.curate.payloads import GONE_BY_TASK, without_removed
from rollmill.pipeline.progress import Progress
from rollmill.pipeline.store.sampled import FIRST_VERDICT, OUTCOME
from rollmill.schemas.tables import SCHEMAS

_OUTCOMES = "SELECT seq, kept, removed, drop_reason FROM outcomes ORDER BY place"
# Of the groups that lose rows for the first time. The others' are in the parents' metrics.
_FIRST_VERDICTS = f"""
SELECT _parent, min(round) AS round, {OUTCOME} AS name, group_id AS text
FROM rollouts LEFT JOIN removals ON place = _place
GROUP BY _parent, group_id
HAVING count(reason) > 0 AND NOT bool_or(removed)
ORDER BY min(_place)
"""
_OF_TASKS = f"""
SELECT row_number() OVER (PARTITION BY task_hash ORDER BY _place) = 1 AS is_first, size, gone
FROM tasks LEFT JOIN ({GONE_BY_TASK}) USING (task_hash) ORDER BY _place
"""
_BRINGS_ITS_TASK = """
SELECT first IS NOT NULL AS is_first FROM facts LEFT JOIN (
    SELECT min(_place) AS first FROM rollouts ANTI JOIN tasks USING (task_hash) GROUP BY task_hash
) ON place = first
ORDER BY place
"""
_TASK_COLUMNS = [name for name in SCHEMAS["tasks"].names if name in SCHEMAS["rollouts"].names]
_STAGE = pl.col("stage")
_NAMES_A_GROUP = (_STAGE == FIRST_VERDICT) | ((_STAGE == "round") & (pl.col("name") == "too_stale"))


class Copier:
    def __init__(self, ledger: Ledger, run_id: str) -> None:
        self._ledger, self._run_id = ledger, run_id
        # Each run numbers its own policies, so the histories of several would read as one.
        self._has_history = len(ledger.parents) == 1

    def rollouts(self) -> Iterator[pa.RecordBatch]:
        outcomes, done = InStep(self._ledger.stream(_OUTCOMES)), 0
        with Progress("Writing", self._ledger.rows, "rollouts") as progress:
            for parent, batch in self._batches("rollouts"):
                own = outcomes.take(batch)
                marks = {name: own[name] for name in ("kept", "removed", "drop_reason")}
                yield self._answers(parent, batch, group_seq=own["seq"], **marks)
                progress.update(done := done + len(batch))

    def tasks(self) -> Iterator[pa.RecordBatch]:
        """Each once. A dataset may come without them, and then its rollouts say what they know."""
        marks = InStep(self._ledger.stream(_OF_TASKS))
        for _, batch in self._batches("tasks"):
            own = marks.take(batch)
            changed = self._changed(batch, payload=without_removed(batch["payload"], own))
            yield changed.filter(own["is_first"].to_numpy())
        if not any(parent.lacks_tasks() for parent in self._ledger.parents):
            return
        firsts = InStep(self._ledger.stream(_BRINGS_ITS_TASK))
        for _, batch in self._batches("rollouts", _TASK_COLUMNS):
            known = batch.filter(firsts.take(batch)["is_first"].to_numpy())
            task = _filled(pl.DataFrame(known), "tasks")
            yield self._changed(task, split=pa.repeat("train", len(task)))

    def judgements(self) -> Iterator[pa.RecordBatch]:
        held_out = self._ledger.database.sql("SELECT DISTINCT group_id FROM evals").pl().to_series()
        for parent, batch in self._batches("judgements"):
            if not self._has_history:
                batch = batch.filter(
                    ~pl.Series(batch["group_id"]).is_in(held_out.implode()).to_numpy()
                )
            shown = pl.Series(batch["rollout_ids"]).list.eval(self._new_id(parent, pl.element()))
            ids = self._new_ids(parent, batch, "judgement_id", "group_id")
            yield self._changed(batch, rollout_ids=shown, **ids)

    def evals(self) -> Iterator[pa.RecordBatch]:
        if self._has_history:
            yield from (self._answers(parent, batch) for parent, batch in self._batches("evals"))

    def metrics(self) -> Iterator[pa.RecordBatch]:
        """The counts of an earlier curation are left to the caller, who counts again."""
        wanted = _STAGE != "curate" if self._has_history else _STAGE == FIRST_VERDICT
        for parent, batch in self._batches("metrics"):
            yield self._metrics(parent, pl.DataFrame(batch).filter(wanted))
        for verdicts in self._ledger.stream(_FIRST_VERDICTS):
            for (number,), own in verdicts.group_by("_parent", maintain_order=True):
                rows = own.with_columns(stage=pl.lit(FIRST_VERDICT), created_at=datetime.now(UTC))
                yield self._metrics(self._ledger.parents[number], rows)

    def _metrics(self, parent: Parent, rows: pl.DataFrame) -> pa.RecordBatch:
        text = pl.when(_NAMES_A_GROUP).then(self._new_id(parent, pl.col("text"))).otherwise("text")
        return self._changed(_filled(rows.with_columns(text=text), "metrics"))

    def _batches(
        self, table: str, columns: list[str] | None = None
    ) -> Iterator[tuple[Parent, pa.RecordBatch]]:
        for parent in self._ledger.parents:
            yield from ((parent, batch) for batch in parent.batches(table, columns or ()))

    def _answers(self, parent: Parent, batch: pa.RecordBatch, **columns: Any) -> pa.RecordBatch:
        ids = self._new_ids(parent, batch, "rollout_id", "group_id")
        return self._changed(batch, parent_rollout_id=batch["rollout_id"], **ids, **columns)

    def _new_ids(self, parent: Parent, batch: pa.RecordBatch, *names: str) -> dict[str, pl.Series]:
        old = pl.DataFrame(batch.select(names))
        return old.select(
            self._new_id(parent, pl.col(name)).alias(name) for name in names
        ).to_dict()

    def _new_id(self, parent: Parent, old: pl.Expr) -> pl.Expr:
        """From the old id alone, so that tables which refer to each other need no join."""
        number = next(n for n, own in enumerate(self._ledger.parents) if own is parent)
        own_part = old.str.strip_prefix(f"{parent.description['run_id']}-")
        return pl.lit(f"{self._run_id}-{number}-") + own_part

    def _changed(self, batch: pa.RecordBatch, **columns: Any) -> pa.RecordBatch:
        for name, values in {"run_id": pa.repeat(self._run_id, len(batch)), **columns}.items():
            array = values.rechunk().to_arrow() if isinstance(values, pl.Series) else values
            field = batch.schema.field(name)
            batch = batch.set_column(batch.schema.names.index(name), field, array.cast(field.type))
        return batch


def _filled(rows: pl.DataFrame, table: str) -> pa.RecordBatch:
    """Null in each of the table's columns that the rows lack."""
    columns = [
        rows[field.name].rechunk().to_arrow().cast(field.type)
        if field.name in rows
        else pa.nulls(len(rows), field.type)
        for field in SCHEMAS[table]
    ]
    return pa.record_batch(columns, schema=SCHEMAS[table])
