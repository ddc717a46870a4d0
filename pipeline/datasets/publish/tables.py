"""Copies a run's tables as shards, scrubbed, and without the rows that are not to be shared.

Of a removed row the numbers are published, under `removed/`, so that figures on sampling stay true.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Self

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rollmill.pipeline.datasets.parts import TablePart, snapshot
from rollmill.pipeline.datasets.publish.columns import CONTENT, LABELS, MESSAGES, NAMES, PRIVATE
from rollmill.pipeline.datasets.publish.scrubber import Scrubber
from rollmill.pipeline.datasets.publish.withheld import Withheld
from rollmill.pipeline.errors import as_input_error
from rollmill.pipeline.progress import Progress
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.sampled import REMOVED, UNPUBLISHED_TASK, removed_files
from rollmill.schemas.tables import ROW_GROUP_BYTES, SCHEMAS

_ORDER = list(dict.fromkeys(["rollouts", "evals", *SCHEMAS]))  # the first two decide the rest
_MIN_KEY_CHARS = 16
_BATCH_BYTES, _MAX_BATCH_ROWS = 2 << 20, 2048

_TASK_IDS = ("task_id", "task_hash", "prompt_hash")
_EMPTY: dict[str, object] = {"prompt": [], "task_prompt": [], "prefill": "", "metadata": "{}"}
# These two may quote the reply, unless they are one of a few words.
_FORMAT_ERROR = pl.col("format_error").str.replace(r"(?s)\A(?:.*[^a-z_].*|.{33,})\z", "other")
_VERDICT = pl.when(pl.col("verdict").is_in(['"A"', '"B"'])).then("verdict")


@dataclass(frozen=True)
class RowSelection:
    removed_rows: bool = False
    evals: bool = True
    columns: Sequence[str] = ()
    """The user's that are published though no prompt has them."""


@dataclass
class CopyStats:
    removed: int = 0
    """Rollouts that were left out."""
    removed_earlier: int = 0
    """Those that the run, itself a published one, lacked already."""
    columns_with_key: set[str] = field(default_factory=set)
    """The columns of data in which one of this machine's keys stands."""
    private_in_tools: set[str] = field(default_factory=set)


def copy_tables(
    run: RunFolder,
    staging: Path,
    scrubber: Scrubber,
    selection: RowSelection,
    withheld: Withheld,
    shard_bytes: int,
) -> CopyStats:
    parts, row_filter, copied, done = snapshot(run), _RowFilter(selection), CopyStats(), 0
    total = sum(part.num_rows() for own in parts.values() for part in own)
    with Progress("Writing shards", total, "rows") as progress:
        for table in _ORDER:
            for folder, own in groupby(parts[table], lambda part: Path(part.location).parent):
                target = staging / folder.relative_to(run.path)
                with ShardWriter(target, SCHEMAS[table], shard_bytes) as shards:
                    for part in own:
                        for batch in _batches(part, table):
                            published = withheld.applied_to(row_filter.published_rows(table, batch))
                            copied.removed += (len(batch) - len(published)) * (table == "rollouts")
                            with_key = columns_with_key(published, CONTENT, scrubber)
                            copied.columns_with_key |= {f"{table}.{name}" for name in with_key}
                            copied.private_in_tools |= _private_in_tools(published, scrubber)
                            shards.add(_scrubbed(published, scrubber))
                            progress.update(done := done + len(batch))
                        shards.end_file_if_full()
    for table in ("rollouts", "judgements"):
        # A dataset that is published again has such rows already.
        earlier = [TablePart(table, file) for file in removed_files(run, table)]
        with ShardWriter(staging / REMOVED / table, SCHEMAS[table], shard_bytes) as shards:
            for part in [*earlier, *(parts[table] if copied.removed else [])]:
                for batch in _batches(part, table):
                    if table == "rollouts" or part not in earlier:
                        batch = withheld.applied_to(row_filter.removed_numbers(table, batch))
                    shards.add(_scrubbed(batch, scrubber))
                    shards.end_file_if_full()
        if table == "rollouts":
            copied.removed_earlier = sum(part.num_rows() for part in earlier)
    return copied


def _batches(part: TablePart, table: str) -> Iterator[pa.RecordBatch]:
    """With no metadata but the schema's, and without the columns of the user's own file."""
    schema = SCHEMAS[table]
    names = [name for name in schema.names if name not in PRIVATE]
    with as_input_error(f"Cannot read {part.location}"):
        for batch in part.batches(names, _BATCH_BYTES, _MAX_BATCH_ROWS):
            columns = [
                batch[own.name] if own.name in names else pa.nulls(len(batch), own.type)
                for own in schema
            ]
            yield pa.record_batch(columns, schema=schema)


class _RowFilter:
    """A row that is left out takes its task along, and each judgement that quotes it."""

    def __init__(self, selection: RowSelection) -> None:
        self._selection = selection
        self._left_out, self._tasks, self._groups = _IdSet(), _IdSet(), _IdSet()
        self._removed_from = _IdSet()

    def published_rows(self, table: str, batch: pa.RecordBatch) -> pa.RecordBatch:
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
            batch = batch.filter(self._tasks.contains(batch["task_hash"]))
        elif table == "judgements" and self._left_out:
            batch = batch.filter(pc.invert(self._is_left_out(batch)))
        return batch

    def removed_numbers(self, table: str, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Once every row has been through `published_rows`."""
        if table == "judgements":
            is_of_removed = self._removed_from.contains(batch["group_id"])
            batch = batch.filter(pc.and_(is_of_removed, self._is_left_out(batch)))
            return _without_text(batch, None)
        batch = batch.filter(batch["removed"])
        return _without_text(batch, self._tasks.contains(batch["task_hash"]))

    def _is_left_out(self, judgements: pa.RecordBatch) -> pa.Array:
        shown = judgements["rollout_ids"]
        quoting = pc.list_parent_indices(shown).filter(self._left_out.contains(shown.flatten()))
        is_quoting = pc.is_in(pa.arange(0, len(judgements)), quoting)
        return pc.or_(is_quoting, pc.invert(self._groups.contains(judgements["group_id"])))


class _IdSet:
    """Eight bytes an id, as a run may have many millions."""

    def __init__(self) -> None:
        self._hashes, self._is_sorted = pl.Series(dtype=pl.UInt64), True

    def __bool__(self) -> bool:
        return len(self._hashes) > 0

    def add(self, ids: pa.Array) -> None:
        self._hashes.append(pl.Series(ids).hash().unique())
        self._is_sorted = False

    def contains(self, ids: pa.Array) -> pa.Array:
        if not self:
            return pa.repeat(False, len(ids))
        if not self._is_sorted:
            self._hashes, self._is_sorted = self._hashes.rechunk().sort(), True
        hashes = pl.Series(ids).hash()
        places = self._hashes.search_sorted(hashes).clip(upper_bound=len(self._hashes) - 1)
        return (self._hashes.gather(places) == hashes).to_arrow()


def _without_text(batch: pa.RecordBatch, of_published_task: pa.Array | None) -> pa.RecordBatch:
    """For rollouts, or, without `of_published_task`, judgements."""
    if of_published_task is None:
        changed = pl.DataFrame(batch.select(["verdict"])).select(_VERDICT)
    else:
        task = pl.when(pl.Series(of_published_task)).then(pl.col(*_TASK_IDS))
        rows = pl.DataFrame(batch.select([*_TASK_IDS, "format_error"]))
        changed = rows.select(task.otherwise(pl.lit(UNPUBLISHED_TASK)), _FORMAT_ERROR)
    columns = []
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if name in changed:
            column = changed[name].rechunk().to_arrow().cast(column.type)
        elif name not in NAMES | LABELS and not pa.types.is_primitive(column.type):
            column = pa.array([_EMPTY.get(name)] * len(batch), column.type)
        columns.append(column)
    return pa.record_batch(columns, schema=batch.schema)


def _scrubbed(batch: pa.RecordBatch, scrubber: Scrubber) -> pa.RecordBatch:
    columns = []
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if name in MESSAGES or name in NAMES:
            column = _map_values(column, scrubber.name if name in NAMES else scrubber.message)
        elif name not in CONTENT and column.type == pa.string():
            suspect = pc.match_substring_regex(column, scrubber.prefilter).fill_null(False)
            if suspect.true_count:
                changed = _map_values(column.filter(suspect), scrubber.field)
                column = pc.replace_with_mask(column, suspect, changed)
        columns.append(column)
    return pa.record_batch(columns, schema=batch.schema)


def _map_values(column: pa.Array, change: Callable[[str], str]) -> pa.Array:
    encoded = column.dictionary_encode()
    values = pa.array([change(text) for text in encoded.dictionary.to_pylist()], pa.string())
    return values.take(encoded.indices)


def columns_with_key(batch: pa.RecordBatch, names: Iterable[str], scrubber: Scrubber) -> list[str]:
    keys = [key for key in scrubber.keys if len(key) >= _MIN_KEY_CHARS]
    keys += [json.dumps(key)[1:-1] for key in keys]  # as in a tool call's arguments
    return [
        name
        for name in set(names).intersection(batch.schema.names)
        if keys and any(pl.Series(own).str.contains_any(keys).any() for own in _texts(batch[name]))
    ]


def _private_in_tools(batch: pa.RecordBatch, scrubber: Scrubber) -> set[str]:
    """Tools run on this machine, so unlike a prompt or a reply they can tell of it."""
    if "tools" not in batch.schema.names:
        return set()
    messages = batch["messages"].flatten()
    results = messages.field("content").filter(messages.field("tool_call_id").is_valid())
    found: set[str] = set()
    for texts in (batch["tools"].unique(), results, *_texts(messages.field("tool_calls"))):
        suspect = texts.filter(pc.match_substring_regex(texts, scrubber.private_prefilter))
        found.update(*map(scrubber.private_in, suspect.to_pylist()))
    return found


def _texts(column: pa.Array) -> Iterator[pa.Array]:
    """At any depth of lists and structs."""
    if pa.types.is_list(column.type):
        yield from _texts(column.flatten())
    elif pa.types.is_struct(column.type):
        for child in column.flatten():
            yield from _texts(child)
    elif isinstance(column, pa.ExtensionArray):
        yield from _texts(column.storage)
    elif pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        yield column


class ShardWriter:
    """The same rows give the same bytes, so a repeated upload finds them on the Hub."""

    def __init__(self, folder: Path, schema: pa.Schema, shard_bytes: int) -> None:
        self._folder, self._schema, self._shard_bytes = folder, schema, shard_bytes
        self._writer: pq.ParquetWriter | None = None
        self._waiting: list[pa.RecordBatch] = []
        self._waiting_bytes = self._finished = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self._finish_file()

    def add(self, batch: pa.RecordBatch) -> None:
        if batch.num_rows:
            self._waiting.append(batch)
            self._waiting_bytes += batch.nbytes
        if self._waiting_bytes >= min(ROW_GROUP_BYTES, self._shard_bytes):
            self._write_row_group()

    def end_file_if_full(self) -> None:
        if self._writer is not None and self._path.stat().st_size >= self._shard_bytes:
            self._finish_file()

    @property
    def _path(self) -> Path:
        return self._folder / f"part-{self._finished + 1:06d}.parquet"

    def _write_row_group(self) -> None:
        if not self._waiting:
            return
        if self._writer is None:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._writer = pq.ParquetWriter(self._path, self._schema, compression="zstd")
        self._writer.write_table(pa.Table.from_batches(self._waiting).combine_chunks())
        self._waiting, self._waiting_bytes = [], 0

    def _finish_file(self) -> None:
        self._write_row_group()
        if self._writer is not None:
            self._writer.close()
            self._writer, self._finished = None, self._finished + 1
