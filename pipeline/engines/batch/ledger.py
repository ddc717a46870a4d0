"""The record of a run's batches, and of their results until those are stored as rows.

It is an SQLite file, since results are looked up one by one. Each method that writes is one
transaction, which is on disk when the method returns.
"""

import json
import shutil
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from rollmill.pipeline.durable import sync
from rollmill.pipeline.errors import RollmillError

_FILE = "ledger.sqlite"
_TABLES = """
PRAGMA locking_mode = EXCLUSIVE;
CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, note TEXT);
CREATE TABLE IF NOT EXISTS batches (name TEXT PRIMARY KEY, record TEXT);
CREATE TABLE IF NOT EXISTS requests (
    key TEXT, seed INTEGER, samples INTEGER, role TEXT, batch TEXT, unsent TEXT,
    group_id TEXT, task_index INTEGER, level INTEGER, is_paid INTEGER, result BLOB,
    PRIMARY KEY (key, seed)
);
CREATE INDEX IF NOT EXISTS by_group ON requests (group_id);
CREATE INDEX IF NOT EXISTS by_batch ON requests (batch, is_paid);
"""


@dataclass
class BatchRecord:
    """Each step is recorded before the next is taken."""

    name: str
    role: str
    requests: int = 0
    prompt_tokens: int = 0
    """Estimated."""
    tokens: int = 0
    dollars: float = 0.0
    """With `tokens`: the most that it can cost, and once it is `collected`, what it did."""
    step: Literal["uploading", "creating", "running", "collected", "done"] = "uploading"
    """`creating`: it may or may not exist. `done`: only its files are left to delete."""
    files: list[str] = field(default_factory=list)
    """The input file's id comes first."""
    uploaded_at: int = 0
    """By the provider's clock."""
    batch_id: str = ""

    @property
    def is_open(self) -> bool:
        return self.step != "done"


class RequestRecord(NamedTuple):
    """One line of a batch. Its `custom_id` is KEY-SEED."""

    key: str
    seed: int
    samples: int
    role: str
    batch: str
    unsent: str
    """The sampling fields that it left to the endpoint."""
    group_id: str
    task_index: int | None
    level: int | None
    is_paid: bool = False

    @property
    def seeds(self) -> range:
        return range(self.seed, self.seed + self.samples)


class Ledger:
    """Its folder exists only while something is recorded. The caller holds the run's lock."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._connection: sqlite3.Connection | None = None
        if (folder / _FILE).exists():
            with self._transaction():
                pass
        stored = self._rows("SELECT name, record FROM batches ORDER BY rowid")
        self.batches = {name: BatchRecord(**json.loads(record)) for name, record in stored}

    def add(self, batch: BatchRecord, requests: Iterable[RequestRecord]) -> None:
        with self._transaction() as database:
            _write(database, batch)
            database.executemany(
                "INSERT OR REPLACE INTO requests VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, NULL)",
                requests,
            )
        self.batches[batch.name] = batch

    def update(self, batch: BatchRecord) -> None:
        with self._transaction() as database:
            _write(database, batch)

    def abandon(self, batch: BatchRecord) -> None:
        """For one that never ran: its requests count as not sent."""
        batch.step = "done"
        with self._transaction() as database:
            _write(database, batch)
            database.execute("DELETE FROM requests WHERE batch = ?", [batch.name])

    def remove(self, batch: BatchRecord) -> None:
        with self._transaction() as database:
            database.execute("DELETE FROM batches WHERE name = ?", [batch.name])
        del self.batches[batch.name]

    def add_results(self, batch: BatchRecord, results: Iterable[tuple[str, bool, bytes]]) -> None:
        """Each is a `custom_id`, whether it was billed, and its line of the provider's file."""
        with self._transaction() as database:
            database.executemany(
                "UPDATE requests SET is_paid = ?, result = ? "
                "WHERE key = ? AND seed = ? AND batch = ? AND NOT is_paid",
                (
                    (is_paid, line, *custom_id.partition("-")[::2], batch.name)
                    for custom_id, is_paid, line in results
                ),
            )

    def requests(self, key: str) -> list[RequestRecord]:
        columns = ", ".join(RequestRecord._fields)
        found = self._rows(f"SELECT {columns} FROM requests WHERE key = ? ORDER BY seed", key)
        return [RequestRecord(*row) for row in found]

    def result(self, request: RequestRecord) -> bytes | None:
        found = self._rows("SELECT result FROM requests WHERE key = ? AND seed = ?", *request[:2])
        return found[0][0] if found else None

    def has_requests(self) -> bool:
        return bool(self._rows("SELECT 1 FROM requests LIMIT 1"))

    def roles(self) -> set[str]:
        used = {role for (role,) in self._rows("SELECT DISTINCT role FROM requests")}
        return used | {batch.role for batch in self.batches.values()}

    def groups(self) -> dict[str, tuple[int, int | None]]:
        """Those with a recorded request, each with its task's index and level."""
        found = self._rows(
            "SELECT DISTINCT group_id, task_index, level FROM requests WHERE task_index IS NOT NULL"
        )
        return {group_id: (index, level) for group_id, index, level in found}

    def forget_groups(self, group_ids: Iterable[str]) -> None:
        self._delete("group_id = ?", ([group_id] for group_id in group_ids))

    def forget_requests(self, requests: Iterable[RequestRecord]) -> None:
        self._delete("key = ? AND seed = ?", (request[:2] for request in requests))

    def forget_failures(self) -> None:
        """A later start tries them afresh."""
        running = json.dumps([name for name, batch in self.batches.items() if batch.is_open])
        self._delete("NOT is_paid AND batch NOT IN (SELECT value FROM json_each(?))", [[running]])

    def note(self, name: str) -> Any:
        found = self._rows("SELECT note FROM notes WHERE name = ?", name)
        return json.loads(found[0][0]) if found else None

    def set_note(self, name: str, note: object) -> None:
        with self._transaction() as database:
            database.execute("INSERT OR REPLACE INTO notes VALUES (?, ?)", [name, json.dumps(note)])

    def close(self) -> None:
        if self._connection is None:
            return
        is_needed = self.batches or self.has_requests()
        self._connection.close()
        self._connection = None
        if not is_needed:
            shutil.rmtree(self.folder)

    def _delete(self, condition: str, values: Iterable[Any]) -> None:
        if self._connection is not None:
            with self._transaction() as database:
                database.executemany(f"DELETE FROM requests WHERE {condition}", values)

    def _rows(self, query: str, *values: object) -> list[Any]:
        if self._connection is None:
            return []
        with self._transaction() as database:
            return database.execute(query, values).fetchall()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            if self._connection is None:
                self.folder.mkdir(exist_ok=True)
                sync(self.folder.parent)
                connection = sqlite3.connect(self.folder / _FILE, check_same_thread=False)
                connection.executescript(_TABLES)
                self._connection = connection
            with self._connection:
                yield self._connection
        except sqlite3.Error as error:
            raise RollmillError(
                f"Cannot use {self.folder / _FILE}, the record of this run's batches: {error}."
            ) from error


def _write(database: sqlite3.Connection, batch: BatchRecord) -> None:
    record = json.dumps(asdict(batch))
    database.execute("INSERT OR REPLACE INTO batches VALUES (?, ?)", [batch.name, record])
