"""The one writer of a run folder.

`commit` returns at once. A thread journals what has gathered four times a second, and another
seals full segments, so neither the disk nor Parquet encoding holds up sampling. No caller's thread
writes, since Ctrl-C is raised in the main one at any moment, and would tear a frame.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.journal import (
    Destination,
    Frame,
    SegmentWriter,
    read_frames,
    segment_numbers,
    segment_path,
)
from rollmill.pipeline.store.sealing import last_sealed_segment, seal_segment
from rollmill.schemas.records import Record, Rollout
from rollmill.schemas.tables import TABLE_OF, to_arrow

_FLUSH_INTERVAL_S = 0.25


class RunWriter:
    """The caller holds the folder's lock. Opening seals whatever a dead process left behind."""

    def __init__(
        self, folder: RunFolder, *, seal_bytes: int = 128 << 20, seal_after_s: float = 300
    ) -> None:
        self._folder = folder
        self._seal_bytes, self._seal_after_s = seal_bytes, seal_after_s

        self._queue_lock = threading.Lock()
        self._records: list[Record] = []
        self._held_changes: dict[str, Any] = {}

        self._journal_lock = threading.Lock()
        self._held: dict[str, Any] = {}
        self._segment: SegmentWriter | None = None
        self._first_row_at: float | None = None
        self._failure: Exception | None = None

        self._on_request = ThreadPoolExecutor(1, thread_name_prefix="journal")
        self._sealer = ThreadPoolExecutor(1, thread_name_prefix="sealer")
        self._last_seal: Future[None] | None = None
        self._recover()
        self._resumed = dict(self._held)
        self._closing = threading.Event()
        self._flusher = threading.Thread(target=self._flush_regularly, name="journal", daemon=True)
        self._flusher.start()

    def commit(
        self, records: Iterable[Record], *, release: Iterable[str] = (), unless_failed: bool = False
    ) -> None:
        """Stores the records, and drops the held notes in `release`, all together or not at all."""
        if not unless_failed:
            self._raise_failure()
        with self._queue_lock:
            self._records.extend(records)
            self._held_changes.update(dict.fromkeys(release))

    def hold(self, key: str, note: object) -> None:
        """Keeps a JSON-compatible note on unfinished work until a commit releases it."""
        with self._queue_lock:
            self._held_changes[key] = note

    def take_resumed(self, key: str) -> Any:
        """The note that an earlier process held under this key, if any."""
        return self._resumed.pop(key, None)

    def seal(self) -> None:
        """Returns when everything committed so far is in Parquet."""
        self._on_request.submit(self._flush, seal_now=True).result()
        if self._last_seal is not None:
            self._last_seal.result()
        self._raise_failure()

    def close(self) -> None:
        self._closing.set()
        self._flusher.join()
        try:
            self.seal()
        finally:
            self._on_request.shutdown()
            self._sealer.shutdown()
            if self._segment is not None:
                self._segment.close()
        if self._segment is not None and not self._held:
            segment_path(self._folder.journal, self._number).unlink()

    def _recover(self) -> None:
        journal = self._folder.journal
        journal.mkdir(exist_ok=True)
        left_behind = segment_numbers(journal)
        for number in left_behind:
            for frame in read_frames(segment_path(journal, number)):
                self._apply(frame.held)
        self._number = max([last_sealed_segment(self._folder), *left_behind])
        self._start_segment()
        for number in left_behind:
            seal_segment(self._folder, number)

    def _start_segment(self) -> None:
        if self._segment is not None:
            self._segment.close()
        self._number += 1
        self._segment = SegmentWriter(segment_path(self._folder.journal, self._number))
        self._first_row_at = None
        if self._held:  # the segment that has them is about to be deleted
            self._segment.append(Frame(held=self._held))

    def _apply(self, changes: dict[str, Any]) -> None:
        for key, note in changes.items():
            if note is None:
                self._held.pop(key, None)
            else:
                self._held[key] = note

    def _flush_regularly(self) -> None:
        while not self._closing.wait(_FLUSH_INTERVAL_S):
            self._flush()

    def _flush(self, *, seal_now: bool = False) -> None:
        with self._journal_lock:
            if self._failure is not None:  # nothing may follow a torn frame
                return
            try:
                self._journal_queue()
                if self._first_row_at is not None and (seal_now or self._segment_is_due()):
                    full = self._number
                    self._start_segment()
                    self._last_seal = self._sealer.submit(self._seal, full)
            except Exception as error:
                self._failure = error

    def _journal_queue(self) -> None:
        with self._queue_lock:
            records, self._records = self._records, []
            changes, self._held_changes = self._held_changes, {}
        changes = {
            key: note for key, note in changes.items() if note is not None or key in self._held
        }
        if not records and not changes:
            return
        by_destination: dict[Destination, list[Record]] = defaultdict(list)
        for record in records:
            round_number = record.round if type(record) is Rollout else None
            by_destination[Destination(TABLE_OF[type(record)], round_number)].append(record)
        batches = {key: to_arrow(key.table, rows) for key, rows in by_destination.items()}
        assert self._segment is not None
        self._segment.append(Frame(batches, changes))
        self._apply(changes)
        if records and self._first_row_at is None:
            self._first_row_at = time.monotonic()

    def _segment_is_due(self) -> bool:
        assert self._segment is not None and self._first_row_at is not None
        age = time.monotonic() - self._first_row_at
        return self._segment.size >= self._seal_bytes or age >= self._seal_after_s

    def _seal(self, number: int) -> None:
        if self._failure is not None:  # segments leave in order, or released notes would return
            return
        try:
            seal_segment(self._folder, number)
        except Exception as error:
            self._failure = error

    def _raise_failure(self) -> None:
        if self._failure is not None:
            raise RollmillError(
                f"Cannot write to {self._folder.path}: {self._failure}. What was stored is safe, "
                "and the same command resumes."
            ) from self._failure
