"""Copies a run's tables, scrubbed, and without the rows that are not to be shared."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from rollmill.pipeline.datasets.parts import TablePart, snapshot
from rollmill.pipeline.datasets.publish.removed import without_text
from rollmill.pipeline.datasets.publish.scrubbing import Scrubber
from rollmill.pipeline.datasets.publish.shards import Shards
from rollmill.pipeline.errors import as_input_error
from rollmill.pipeline.progress import Progress
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.sampled import REMOVED, removed_files
from rollmill.schemas.tables import SCHEMAS

_DATA = {"prompt", "task_prompt", "original_prompt", "prefill", "completion", "reply", "verdict"}
_DATA |= {"answer", "given_answer", "payload"}
_MESSAGES = {"error", "format_error", "text"}
_NAMES = {"model", "env", "name", "drop_reason"}
_ORDER = ("rollouts", "evals", "tasks", "judgements", "metrics")  # the first two decide the rest
_UNMISTAKABLE_KEY = 16
_BATCH_BYTES, _MAX_BATCH_ROWS = 2 << 20, 2048


@dataclass(frozen=True)
class Selection:
    removed_rows: bool = False
    evals: bool = True


@dataclass
class Copied:
    removed: int = 0
    """Rollouts that were left out."""
    removed_earlier: int = 0
    """Those that the run, itself a published one, lacked already."""
    with_a_key: set[str] = field(default_factory=set)
    """The columns of data in which one of this machine's keys stands."""


class _Ids:
    """Eight bytes an id, as a run may have many millions."""

    def __init__(self) -> None:
        self._hashes, self._is_sorted = pl.Series(dtype=pl.UInt64), True

    def __bool__(self) -> bool:
        return len(self._hashes) > 0

    def add(self, ids: pa.Array) -> None:
        self._hashes.append(pl.Series(ids).hash().unique())
        self._is_sorted = False

    def holds(self, ids: pa.Array) -> pa.Array:
        if not self:
            return pa.repeat(False, len(ids))
        if not self._is_sorted:
            self._hashes, self._is_sorted = self._hashes.rechunk().sort(), True
        hashes = pl.Series(ids).hash()
        places = self._hashes.search_sorted(hashes).clip(upper_bound=len(self._hashes) - 1)
        return (self._hashes.gather(places) == hashes).to_arrow()


class _Sieve:
    """A row that is left out takes its task along, and each judgement that quotes it."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._left_out, self._tasks, self._groups = _Ids(), _Ids(), _Ids()
        self._removed_from = _Ids()

    def passed(self, table: str, batch: pa.RecordBatch) -> pa.RecordBatch:
        if table in ("rollouts", "evals"):
            out = pc.and_(batch["removed"].fill_null(False), not self._selection.removed_rows)
            out = pc.or_(out, table == "evals" and not self._selection.evals)
            if out.true_count:
                if table == "rollouts":
                    self._removed_from.add(batch["group_id"].filter(out))
                self._left_out.add(batch["rollout_id"].filter(out))
                batch = batch.filter(pc.invert(out))
            self._tasks.add(batch["task_hash"])
            self._groups.add(batch["group_id"])
        elif table == "tasks" and self._left_out:
            batch = batch.filter(self._tasks.holds(batch["task_hash"]))
        elif table == "judgements" and self._left_out:
            batch = batch.filter(pc.invert(self._is_left_out(batch)))
        return batch

    def numbers_of_removed(self, table: str, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Once every row has been through `passed`."""
        if table == "judgements":
            is_of_removed = self._removed_from.holds(batch["group_id"])
            batch = batch.filter(pc.and_(is_of_removed, self._is_left_out(batch)))
            return without_text(batch, None)
        batch = batch.filter(batch["removed"])
        return without_text(batch, self._tasks.holds(batch["task_hash"]))

    def _is_left_out(self, judgements: pa.RecordBatch) -> pa.Array:
        shown = judgements["rollout_ids"]
        quoting = pc.list_parent_indices(shown).filter(self._left_out.holds(shown.flatten()))
        is_quoting = pc.is_in(pa.arange(0, len(judgements)), quoting)
        return pc.or_(is_quoting, pc.invert(self._groups.holds(judgements["group_id"])))


def copy_tables(
    run: RunFolder, draft: Path, scrubber: Scrubber, selection: Selection, shard_bytes: int
) -> Copied:
    parts, sieve, copied, done = snapshot(run), _Sieve(selection), Copied(), 0
    keys = [key for key in scrubber.keys if len(key) >= _UNMISTAKABLE_KEY]
    total = sum(part.num_rows() for own in parts.values() for part in own)
    with Progress("Writing shards", total, "rows") as progress:
        for table in _ORDER:
            for folder, own in groupby(parts[table], lambda part: Path(part.location).parent):
                target = draft / folder.relative_to(run.path)
                with Shards(target, SCHEMAS[table], shard_bytes) as shards:
                    for part in own:
                        for batch in _batches(part, table):
                            passed = sieve.passed(table, batch)
                            copied.removed += (len(batch) - len(passed)) * (table == "rollouts")
                            copied.with_a_key |= {f"{table}.{n}" for n in _holding(passed, keys)}
                            shards.add(_scrubbed(passed, scrubber))
                            progress.update(done := done + len(batch))
                        shards.end_file_if_full()
    for table in ("rollouts", "judgements"):
        # A dataset that is published again has such rows already.
        earlier = [TablePart(file) for file in removed_files(run, table)]
        with Shards(draft / REMOVED / table, SCHEMAS[table], shard_bytes) as shards:
            for part in [*earlier, *(parts[table] if copied.removed else [])]:
                for batch in _batches(part, table):
                    if table == "rollouts" or part not in earlier:
                        batch = sieve.numbers_of_removed(table, batch)
                    shards.add(_scrubbed(batch, scrubber))
                    shards.end_file_if_full()
                copied.removed_earlier += part.num_rows() * (
                    table == "rollouts" and part in earlier
                )
    return copied


def _batches(part: TablePart, table: str) -> Iterator[pa.RecordBatch]:
    """With no metadata but the schema's."""
    schema = SCHEMAS[table]
    with as_input_error(f"Cannot read {part.location}"):
        for batch in part.batches(schema.names, _BATCH_BYTES, _MAX_BATCH_ROWS):
            yield pa.record_batch([batch[name] for name in schema.names], schema=schema)


def _scrubbed(batch: pa.RecordBatch, scrubber: Scrubber) -> pa.RecordBatch:
    columns = []
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if name in _MESSAGES or name in _NAMES:
            column = _changed(column, scrubber.name if name in _NAMES else scrubber.message)
        elif name not in _DATA and column.type == pa.string():
            suspect = pc.match_substring_regex(column, scrubber.signs).fill_null(False)
            if suspect.true_count:
                changed = _changed(column.filter(suspect), scrubber.field)
                column = pc.replace_with_mask(column, suspect, changed)
        columns.append(column)
    return pa.record_batch(columns, schema=batch.schema)


def _changed(column: pa.Array, change: Callable[[str], str]) -> pa.Array:
    encoded = column.dictionary_encode()
    values = pa.array([change(text) for text in encoded.dictionary.to_pylist()], pa.string())
    return values.take(encoded.indices)


def _holding(batch: pa.RecordBatch, keys: list[str]) -> list[str]:
    def holds(column: pa.Array) -> bool:
        texts = column.flatten().field("content") if pa.types.is_list(column.type) else column
        return bool(pl.Series(texts).str.contains_any(keys).any())

    return [name for name in _DATA.intersection(batch.schema.names) if keys and holds(batch[name])]
