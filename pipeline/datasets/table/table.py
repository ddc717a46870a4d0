"""The table of one run or several: a row a rollout, or a row a task, as a stream."""

import itertools
import logging
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, Literal, NamedTuple, TypeVar

import duckdb
import numpy as np
import pyarrow as pa

from rollmill.pipeline.datasets.parts import TablePart, parts_of, snapshot
from rollmill.pipeline.datasets.table.cells import FieldColumns, TaskCells, UserColumns
from rollmill.pipeline.datasets.table.column_types import as_array
from rollmill.pipeline.datasets.table.condition import Cells, Condition
from rollmill.pipeline.datasets.table.index import Entry, RowIndex
from rollmill.pipeline.datasets.table.names import Address, ColumnNames
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.progress import Progress
from rollmill.pipeline.scoring.verdict import after_thinking
from rollmill.pipeline.store.lineage import CHAIN, column_prefix
from rollmill.pipeline.store.sampled import removed_files
from rollmill.pipeline.store.sources import RunSource
from rollmill.pipeline.store.views import connect, interruptible
from rollmill.schemas.tables import SCHEMAS

log = logging.getLogger(__name__)

_OF_TASKS = {"samples": pa.int64(), "pass_rate": pa.float64(), "share_passed": pa.float64()}
_OF_TASKS["policy"] = pa.string()
_OF_ROLLOUTS = dict.fromkeys(("completion", "reasoning", "status"), pa.string())
_OF_ROLLOUTS |= {"passed": pa.bool_(), "item_index": pa.int64()}
_ADDED = _OF_TASKS | _OF_ROLLOUTS
_STORED = SCHEMAS["rollouts"]
_ALWAYS_READ = ("prompt_hash", "policy_id", "model", "status", "finish_reason", "score")
_TAG = re.compile(r"</?think>", re.IGNORECASE)
_BATCH_ROWS, _BATCH_BYTES = 2048, 4 << 20


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    by_task: bool = False
    """A row a task, with its pass rate. Otherwise a row a rollout."""
    where: str | None = None
    pass_score: float | None = None
    explode: str | None = None
    more_columns: Sequence[str] = ()
    """Of `rollouts`, or of those that `where` knows besides."""
    keeps_thinking: bool = False
    with_removed: bool = False
    as_shown: bool = True
    """A sheet's `50%` is that text, and not 0.5."""
    users_prefix: str | None = None
    """Where names clash, the user's column gets this prefix, as it always does in a chain.
    Otherwise ours gets a number."""
    only: Literal["passed", "answered"] | None = None
    """Leaves out the other rollouts, so that no column depends on whether some failed."""
    for_curation: bool = False
    """It writes `rollouts`, so in `where` no column of the user's hides one of those. The parts
    that it lists have the rows that publishing left out."""


class TableRow(NamedTuple):
    values: dict[str, Any]
    """By the table's names. A key that the user's row lacked is missing."""
    formats: Mapping[str, str]
    rollout: Mapping[str, Any]
    """Its ids, and the other stored columns that were read."""
    prompt_hash: str
    size: int
    """Roughly, in bytes."""


class _Candidate(NamedTuple):
    entry: Entry
    cells: Cells
    task: TaskCells
    size: int


_Sized = TypeVar("_Sized", TableRow, _Candidate)


@contextmanager
def open_table(
    sources: Sequence[RunSource],
    options: TableOptions,
    rollouts: Sequence[Sequence[TablePart]] | None = None,
) -> Iterator["RunTable"]:
    """Reads the runs once. `rollouts` are each run's parts, if the caller has listed them."""
    with ExitStack() as cleanup:
        condition = None
        if options.where is not None:
            tables = cleanup.enter_context(connect(*sources, bounded=False))
            cleanup.enter_context(interruptible(tables))
            # The condition may come from someone else's recipe, and must not reach the network.
            tables.execute("SET autoload_known_extensions = false")
            condition = Condition(options.where, tables)
        database = cleanup.enter_context(connect())
        cleanup.enter_context(interruptible(database))
        yield RunTable(sources, options, rollouts, database, condition)


class RunTable:
    def __init__(
        self,
        sources: Sequence[RunSource],
        options: TableOptions,
        rollouts: Sequence[Sequence[TablePart]] | None,
        database: duckdb.DuckDBPyConnection,
        condition: Condition | None,
    ) -> None:
        if not options.users_prefix and CHAIN in sources[0].description():
            options = replace(options, users_prefix=column_prefix(sources[0]))
        self._options = options
        self.left_out = Counter[str]()
        """By reason, once the rows have been read: rollouts, or else tasks."""
        self.failed = self._unrated = 0
        self._condition = condition
        for name in options.more_columns:
            if name not in _ADDED and name not in _STORED.names:
                listed = ", ".join(dict.fromkeys([*_ADDED, *_STORED.names]))
                raise InputError(f"--columns: there is no column {name!r}. There are: {listed}.")

        descriptions = [source.description() for source in sources]
        schemas = [schema for own in descriptions if (schema := own.get("fields_schema"))]
        columns = UserColumns(as_shown=options.as_shown)
        fields = FieldColumns(schemas, options.explode)
        self._index = RowIndex(database, columns, fields)
        self.rollouts = self.unsampled = 0
        """The latter are rows of the task files. A run that was killed may lack more."""
        self._read(sources, rollouts)

        types = {("columns", own.name): own for own in columns.schema()}
        types |= {("fields", own.name): own for own in fields.schema()}
        types |= {("run", name): pa.field(name, kind) for name, kind in _ADDED.items()}
        types |= {("rollouts", own.name): own for own in _STORED}
        names = ColumnNames(self._shown(types), options.users_prefix, options.explode)
        self._addresses, self.renamed = names.in_file, names.renamed
        self.schema = pa.schema(types[own].with_name(n) for n, own in self._addresses.items())
        self.users_columns = {n: key for n, (at, key) in self._addresses.items() if at == "columns"}
        """For each of their names here, the one that they had in the tasks."""
        self.is_scored = self._index.is_scored
        if self._condition:
            # The user's `model` or `status` is what they mean. Their old `pass_rate` may not be.
            ours = {*_ADDED, *["score"] * self.is_scored} - {"status", "policy", "reasoning"}
            rivals = [own for own in types if own[0] in ("columns", "fields")]
            rivals += map(_address_of, sorted(ours))
            known, ambiguous = names.in_condition(types), names.ambiguous(rivals)
            if options.for_curation:
                of_fields = {key.lower() for place, key in types if place == "fields"}
                first = [name for name in _STORED.names if name not in of_fields]
                known = {p: own for p, own in known.items() if p[1:] or p[0].lower() not in first}
                known |= {(name,): ("rollouts", name) for name in first}
                ambiguous = {name: own for name, own in ambiguous.items() if name not in first}
            self._condition.bind(types, known, ambiguous)

    def rows(self) -> Iterator[TableRow]:
        self.left_out.clear()
        self.failed = self._unrated = 0
        for candidate in self._of_tasks() if self._options.by_task else self._of_rollouts():
            cells, formats = candidate.cells, candidate.task.formats
            values = {
                name: cells[place].get(key)
                for name, (place, key) in self._addresses.items()
                if place != "columns" or key in cells[place]
            }
            stored = cells["rollouts"]
            self.failed += stored["status"] != "ok"
            self._unrated += candidate.entry.pass_rate is None
            yield TableRow(values, formats, stored, stored["prompt_hash"], candidate.size)

    def batches(self) -> Iterator[pa.RecordBatch]:
        return (as_batch(rows, self.schema) for rows in in_batches(self.rows()))

    def caveats(self) -> Iterator[str]:
        """What the rows that were read do not say themselves."""
        if self.unsampled:
            yield (
                f"{self.unsampled:,} rows of the task file are not in the export, as the run has "
                "not sampled them: it stopped before them, held them out, or skipped them as bad."
            )
        for old, new in self.renamed.items():
            whose = "earlier" if new in self.users_columns else "run's"
            yield f"The name {old!r} was taken, so the {whose} column is {new!r}."
        if self._options.by_task and self._unrated:
            yield (
                f"{self._unrated:,} tasks have no pass rate: their rollouts failed, are unscored, "
                "or were only compared with each other."
            )
        if self._options.by_task and self._index.policies > 1:
            yield (
                f"{self._index.policies} policies sampled these tasks. Each task has the pass rate "
                "of the last that sampled it, which the column `policy` names."
            )
        if not self._options.by_task and self.failed:
            yield (
                f"{self.failed:,} rows failed, and their status says how. --where passed leaves "
                "them out."
            )

    def meets_condition(self) -> np.ndarray[Any, Any]:
        """For each of the rollouts that the runs have stored, in their order."""
        assert self._condition
        positions = array("q")

        def entries() -> Iterator[Entry]:
            for entry in self._index.entries(by_task=False):
                if entry.cells < self.rollouts:
                    positions.append(entry.cells)
                    yield entry

        holds = self._holds(self._condition, entries())
        found = np.zeros(self.rollouts, bool)
        found[np.asarray(positions)[holds]] = True
        return found

    def _read(
        self, sources: Sequence[RunSource], listed: Sequence[Sequence[TablePart]] | None
    ) -> None:
        references = self._condition.references if self._condition else ()
        named = {*self._options.more_columns, *(name for own in references for name in own[:2])}
        if not self._options.by_task or self._condition:
            named |= {"completion", "fields"}
        if self._options.with_removed:
            named |= {"removed", "drop_reason"}
        if self._options.only:
            named.add("rollout_id")
        columns = [name for name in _STORED.names if name in named or name in _ALWAYS_READ]
        stored, pass_score = [], self._options.pass_score
        for run, source in enumerate(sources):
            held_out = listed is None and source.description().get("command") == "evaluate"
            table = "evals" if held_out else "rollouts"
            parts = snapshot(source, ["tasks", table])
            stored.append((parts["tasks"], listed[run] if listed else parts[table], held_out))
        total = sum(part.num_rows() for _, parts, _ in stored for part in parts)
        self._index.limit_memory(total)
        with Progress("Reading", total, "rollouts") as progress:
            for run, (tasks, rollouts, held_out) in enumerate(stored):
                self._index.add_rollouts(run, rollouts, columns, pass_score, progress.update)
                self._index.add_tasks(run, tasks, held_out=held_out)
                if len(self._index.lost_tasks(run)):  # a task in both splits is stored once
                    self._index.add_tasks(run, tasks, held_out=not held_out)
                    if lost := self._index.add_lost_tasks(run, rollouts):
                        log.warning("%d tasks are in no `tasks` table, so lack columns.", lost)
        self.rollouts = total
        for run, source in enumerate(sources):  # what publishing left out counts in pass rates
            removed = [TablePart("rollouts", file) for file in removed_files(source, "rollouts")]
            if not self._options.for_curation:
                self._index.add_rollouts(run, removed, columns, pass_score)
            self.unsampled += self._index.rows_missing(run, _rows_in_file(source))
        self._index.join()

    def _shown(self, types: Mapping[Address, pa.Field]) -> list[Address]:
        options, index = self._options, self._index
        shown = [address for address in types if address[0] == "columns"]
        if options.by_task:
            last = ["samples", "pass_rate", *["policy"] * (index.policies > 1)]
        else:
            shown += [("run", "completion"), *(own for own in types if own[0] == "fields")]
            last = ["score"] * index.is_scored
            last += ["status"] * (index.has_failures and not options.only)
            last += ["passed"] * (options.only == "answered")
        last += ["removed", "drop_reason"] * options.with_removed
        shown += [_address_of(name) for name in (*last, *options.more_columns)]
        return list(dict.fromkeys(shown))

    def _of_rollouts(self) -> Iterator[_Candidate]:
        def wanted(entry: Entry) -> bool:
            if reason := self._why_left_out(entry):
                self.left_out[reason] += 1
            return not reason

        tested = self._tested(lambda: filter(wanted, self._index.entries(by_task=False)))
        for _, items in itertools.groupby(tested, lambda own: own[0].entry.cells):
            chosen = [candidate for candidate, holds in items if holds]
            if not chosen:
                self.left_out["where"] += 1
            yield from chosen

    def _of_tasks(self) -> Iterator[_Candidate]:
        def wanted() -> Iterator[Entry]:
            for _, own in itertools.groupby(self._index.entries(by_task=True), attrgetter("task")):
                entries = list(own)
                reasons = list(map(self._why_left_out, entries))
                if all(reasons):
                    self.left_out[str(reasons[-1])] += 1
                left = [entry for entry, why in zip(entries, reasons, strict=True) if not why]
                yield from left if self._condition else left[:1]

        tested = self._tested(wanted)
        for _, own in itertools.groupby(tested, lambda own: own[0].entry.task):
            if chosen := next((candidate for candidate, holds in own if holds), None):
                yield chosen
            else:
                self.left_out["where"] += 1

    def _why_left_out(self, entry: Entry) -> str | None:
        if entry.is_gone or entry.is_made_again:
            return "left_the_file" if entry.is_gone else "made_again"
        is_published_without_text = entry.cells >= self.rollouts
        if entry.removed and (is_published_without_text or not self._options.with_removed):
            return "removed"
        if self._options.only and not entry.passed:
            if self._index.rollouts[entry.cells].values["status"] != "ok":
                return "failed"
            return "not_passed" if self._options.only == "passed" else None
        return None

    def _candidates(self, entries: Iterable[Entry]) -> Iterator[_Candidate]:
        index = self._index
        for position, own in itertools.groupby(entries, attrgetter("task_cells")):
            first = index.tasks[position or 0]
            for entry in own:
                task = first.other_rows.get(entry.place, first)
                stored, items, size = index.rollouts[entry.cells]
                if not items:
                    self.left_out["no_items"] += 1
                added = self._added(entry, stored)
                for number, fields in enumerate(items):
                    cells = {"columns": task.values, "fields": fields, "rollouts": stored}
                    cells["run"] = added | {"item_index": number if fields else None}
                    yield _Candidate(entry, cells, task, first.size + size)

    def _added(self, entry: Entry, stored: Mapping[str, Any]) -> dict[str, Any]:
        is_ok, is_cut_off = stored["status"] == "ok", stored["finish_reason"] == "length"
        completion = reply = stored.get("completion")
        reasoning = None
        if reply and _TAG.search(reply):
            answer = after_thinking(reply) or ""
            reasoning = _TAG.sub("", reply[: len(reply) - len(answer)]).strip()
            completion = reply if self._options.keeps_thinking else answer.lstrip()
        rated = stored
        if self._index.policies > 1 and entry.rated_cells is not None:
            rated = self._index.rollouts[entry.rated_cells].values
        return {
            "completion": completion,
            "reasoning": reasoning,
            "status": "cut_off" if is_ok and is_cut_off else stored["status"],
            "passed": entry.passed,
            "samples": entry.samples or 0,
            "pass_rate": entry.pass_rate,
            "share_passed": entry.share_passed,
            "policy": rated["policy_id"] or rated["model"],
        }

    def _tested(self, entries: Callable[[], Iterable[Entry]]) -> Iterator[tuple[_Candidate, bool]]:
        holds: Iterable[bool] = itertools.repeat(True)
        if self._condition:
            holds = self._holds(self._condition, entries())
            self.left_out.clear()  # they are counted again
        return zip(self._candidates(entries()), holds, strict=False)

    def _holds(self, condition: Condition, entries: Iterable[Entry]) -> np.ndarray[Any, Any]:
        batches = in_batches(self._candidates(entries))
        return condition.holds([own.cells for own in batch] for batch in batches)


def _rows_in_file(source: RunSource) -> int:
    """As `generate` noted them, which it does once some were left."""
    names = ("stage", "name", "value")
    frames = (rows for part in parts_of([source], "metrics") for rows in part.frames(names))
    noted = [value for rows in frames for value in rows.filter(stage="file", name="rows")["value"]]
    return int(noted[-1]) if noted else 0


def _address_of(name: str) -> Address:
    return "run" if name in _ADDED else "rollouts", name


def in_batches(rows: Iterable[_Sized]) -> Iterator[list[_Sized]]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += row.size
        if size >= _BATCH_BYTES or len(batch) >= _BATCH_ROWS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def as_batch(rows: Sequence[TableRow], schema: pa.Schema) -> pa.RecordBatch:
    arrays = [
        as_array([row.values.get(name) for row in rows], own)
        for name, own in zip(schema.names, schema, strict=True)
    ]
    return pa.record_batch(arrays, schema=schema)
