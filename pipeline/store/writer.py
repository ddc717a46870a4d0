"""The one writer of a run folder.

`commit` returns at once. A thread journals what has gathered, 4 to 20 times a second, and sooner if
it is much. Another turns segments into Parquet as they grow, so that neither sampling nor a
round's end waits for them. Whoever starts new work first calls `wait_for_disk`.
No caller's thread writes, since Ctrl-C may be raised in it, and would tear a frame.
"""

import asyncio
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import pyarrow as pa

from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.store.backlog import Backlog
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.formats import is_migrated
from rollmill.pipeline.store.journal import (
    GROWN,
    Destination,
    Frame,
    SegmentWriter,
    read_frames,
    segment_numbers,
    segment_path,
)
from rollmill.pipeline.store.migration import migrate
from rollmill.pipeline.store.notes import Notes, decode_note, encode_note
from rollmill.pipeline.store.replacing import (
    Change,
    finish_replacing,
    replace_file,
)
from rollmill.pipeline.store.sealer import SegmentSealer, last_sealed_segment
from rollmill.schemas.records import Record, Rollout, TaskRecord
from rollmill.schemas.tables import TABLE_OF, batch_of, to_structs

_Part = tuple[Destination, pa.StructArray]

_UNSTORABLE = (ValueError, TypeError, OverflowError)  # a value that fits no column
_COPIES_OF_A_TEXT, _ROW_BYTES = 3, 1024
_FLUSH_INTERVAL_S = 0.05
_MOST_INTERVALS = 5
_WAIT_PER_CPU_SECOND = 10  # so that small frames take at most a tenth of a core from sampling
_FLUSH_BYTES = 4 << 20  # a frame takes several times its size in each thread that handles it
_PARTS_OF_A_SEGMENT = 16  # each goes into the Parquet drafts as soon as it is full
_RELEASED_PER_ROW_BYTE = 4  # a token takes more in its notes than in its row


class RunWriter:
    """The caller holds the folder's lock.

    Opening migrates a run of an earlier format, and seals whatever a dead process left behind.
    """

    def __init__(
        self, folder: RunFolder, *, seal_bytes: int = 128 << 20, seal_after_s: float = 300
    ) -> None:
        self._folder = folder
        self._seal_bytes, self._seal_after_s = seal_bytes, seal_after_s

        self._queue_lock = threading.Lock()
        self._queue: list[_Part | list[Record]] = []
        """In the order committed. Lone replies wait as records and are converted together, as
        Arrow's cost for one row is that of ten."""
        self._queued_bytes = 0
        self._flush_is_due = threading.Event()
        self._held_changes = Notes()
        self._backlog = Backlog(folder.path)

        self._journal_lock = threading.Lock()
        self._held = Notes()
        self._segment: SegmentWriter | None = None
        self._first_row_at: float | None = None
        self._failure: Exception | None = None

        self._on_request = ThreadPoolExecutor(1, thread_name_prefix="journal")
        self._sealer_thread = ThreadPoolExecutor(1, thread_name_prefix="sealer")
        self._last_seal: Future[None] | None = None
        # Arrow's first conversion imports pandas, and replies would wait unjournalled meanwhile.
        to_structs("rollouts", [])
        self._recover()
        self._resumed = Notes(self._held.encoded)
        self._closing = threading.Event()
        self._flusher = threading.Thread(target=self._flush_regularly, name="journal", daemon=True)
        self._flusher.start()

    def commit(
        self,
        records: Iterable[Record],
        *,
        release: Iterable[str] = (),
        unless_failed: bool = False,
        is_grown: bool = False,
    ) -> None:
        """Stores the records, and drops the held notes in `release`, all together or not at all.

        The records must not change afterwards.
        `is_grown`: they are a whole group, which replaces the sealed one with its id.
        """
        if not unless_failed:
            self._raise_failure()
        records = list(records)
        queued: Sequence[_Part | list[Record]]
        if size := 0 if is_grown else _size_of_lone_reply(records):
            queued = [records]
        else:
            try:
                queued = rows = _converted(records, is_grown=is_grown)
            except _UNSTORABLE as error:
                raise self._write_error(error) from error
            size = sum(part.get_total_buffer_size() for _, part in rows)
        self._enqueue(queued, size, dict.fromkeys(release))

    def hold(self, key: str, note: object) -> None:
        """Keeps a JSON-compatible note on unfinished work until a commit releases it."""
        self._enqueue((), 0, {key: encode_note(note)})

    async def wait_for_disk(self) -> None:
        """Returns when there is room for more work. Work that has begun never waits."""
        while self._backlog.is_full:
            await asyncio.wrap_future(self._backlog.room())
        self._raise_failure()

    def block_for_disk(self) -> None:
        """The same, for a caller without an event loop."""
        if self._backlog.is_full:
            self._backlog.room().result()

    @property
    def is_behind(self) -> bool:
        """Whether new work is waiting for the disk."""
        return self._backlog.has_waiters

    def take_resumed(self, key: str) -> Any:
        """The note that an earlier process held under this key, if any."""
        return decode_note(self._resumed.take(key))

    def resumed(self) -> Mapping[str, Any]:
        """The notes of an earlier process that have not been taken."""
        return Notes(self._resumed.encoded)

    def change_resumed(self, key: str, note: object) -> None:
        """None drops it."""
        self.hold(key, note)
        self._resumed.apply(Notes({key: note}))

    def held_keys(self) -> list[str]:
        with self._journal_lock, self._queue_lock:
            notes = self._held.encoded | self._held_changes.encoded
        return [key for key, note in notes.items() if note is not None]

    def replace(self, file: Path, change: Change) -> None:
        """Returns when a changed copy has taken the place of this sealed file."""
        self._sealer_thread.submit(
            self._guarded, partial(replace_file, self._folder, file, change)
        ).result()
        self._raise_failure()

    def flush(self) -> None:
        """Returns when everything committed or held so far is in the journal."""
        self._on_request.submit(self._flush).result()
        self._raise_failure()

    def seal(self) -> None:
        """Returns when everything committed so far is in Parquet."""
        self._on_request.submit(self._flush, seal_now=True).result()
        if self._last_seal is not None:
            self._last_seal.result()
        self._raise_failure()

    def close(self) -> None:
        self._closing.set()
        self._flush_is_due.set()
        self._flusher.join()
        try:
            self.seal()
        finally:
            self._on_request.shutdown()
            self._sealer_thread.shutdown()
            if self._segment is not None:
                self._segment.close()
        if self._segment is not None and not self._held:
            segment_path(self._folder.journal, self._number).unlink()

    def _enqueue(
        self, rows: Sequence[_Part | list[Record]], size: int, notes: dict[str, bytes | None]
    ) -> None:
        with self._queue_lock:
            self._queue += rows
            size -= self._held_changes.size
            for key, note in notes.items():
                self._held_changes.put(key, note)
            size += self._held_changes.size
            self._queued_bytes += size
            if self._queued_bytes >= _FLUSH_BYTES:
                self._flush_is_due.set()
        self._backlog.add(unwritten=size)

    def _recover(self) -> None:
        if self._folder.is_run() and not is_migrated(self._folder.description()):
            migrate(self._folder)
        journal = self._folder.journal
        journal.mkdir(exist_ok=True)
        left_behind = segment_numbers(journal)
        for number in left_behind:
            for frame in read_frames(segment_path(journal, number)):
                self._held.apply(frame.held)
        self._number = max([last_sealed_segment(self._folder), *left_behind])
        self._start_segment()
        for number in left_behind:
            SegmentSealer(self._folder, number).finish()
        finish_replacing(self._folder)

    def _start_segment(self) -> None:
        if self._segment is not None:
            self._segment.close()
        self._number += 1
        self._segment = SegmentWriter(segment_path(self._folder.journal, self._number))
        self._segment_sealer, self._drafted_parts = SegmentSealer(self._folder, self._number), 0
        self._first_row_at = None
        if self._held:  # the segment that has them is about to be deleted
            self._segment.append(*(Frame(held=own) for own in self._held.in_parts(_FLUSH_BYTES)))
        self._carried_bytes = self._segment.size

    def _flush_regularly(self) -> None:
        wait_s = 0.0
        while not self._closing.is_set():
            wait_s = min(max(wait_s, _FLUSH_INTERVAL_S), _MOST_INTERVALS * _FLUSH_INTERVAL_S)
            self._flush_is_due.wait(wait_s)
            self._flush_is_due.clear()
            started = time.thread_time()
            self._flush()
            wait_s = (time.thread_time() - started) * _WAIT_PER_CPU_SECOND

    def _flush(self, *, seal_now: bool = False) -> None:
        with self._journal_lock:
            if self._failure is not None:  # nothing may follow a torn frame
                return
            try:
                self._journal_queue()
                if self._segment_is_due(seal_now=seal_now):
                    self._seal_segment()
                elif self._drafted_parts < (parts := self._filled_parts()):
                    self._drafted_parts = parts
                    self._sealer_thread.submit(self._guarded, self._segment_sealer.catch_up)
            except Exception as error:
                self._fail(error)

    def _seal_segment(self) -> None:
        assert self._segment is not None
        full, size = self._segment_sealer, self._segment.row_bytes
        self._start_segment()
        self._backlog.add(unsealed=size)
        self._last_seal = self._sealer_thread.submit(self._guarded, full.finish)
        self._last_seal.add_done_callback(lambda _: self._backlog.add(unsealed=-size))

    def _journal_queue(self) -> None:
        with self._queue_lock:
            queue, self._queue = self._queue, []
            changes, self._held_changes = self._held_changes, Notes()
            size, self._queued_bytes = self._queued_bytes, 0
        self._journal(queue, changes)
        self._backlog.add(unwritten=-size)

    def _journal(self, queue: list[_Part | list[Record]], changes: Notes) -> None:
        rows: list[_Part] = []
        for kind, neighbours in groupby(queue, type):
            same_kind: list[Any] = list(neighbours)
            rows += self._converted_together(same_kind) if kind is list else same_kind
        for key, note in list(changes.encoded.items()):
            if note is None and key not in self._held:
                changes.take(key)
        if not rows and not changes:
            return
        parts: dict[Destination, list[pa.StructArray]] = defaultdict(list)
        for destination, part in rows:
            parts[destination].append(part)
        batches = {key: batch_of(alike) for key, alike in parts.items()}
        assert self._segment is not None
        self._segment.append(Frame(batches, changes))
        self._held.apply(changes)
        if rows and self._first_row_at is None:
            self._first_row_at = time.monotonic()

    def _converted_together(self, lone_replies: list[list[Record]]) -> list[_Part]:
        with suppress(*_UNSTORABLE):
            return _converted(sorted(chain(*lone_replies), key=lambda own: TABLE_OF[type(own)]))
        rows = []
        for records in lone_replies:  # so that a bad one costs no other
            try:
                rows += _converted(records)
            except _UNSTORABLE as error:
                self._fail(error)
        return rows

    def _filled_parts(self) -> int:
        assert self._segment is not None
        return self._segment.row_bytes * _PARTS_OF_A_SEGMENT // self._seal_bytes

    def _segment_is_due(self, *, seal_now: bool) -> bool:
        """The next one begins with a copy of the held notes, so these never make one due."""
        segment = self._segment
        assert segment is not None
        released = segment.size - segment.row_bytes - max(self._held.size, self._carried_bytes)
        if released >= max(_RELEASED_PER_ROW_BYTE * self._seal_bytes, self._held.size):
            return True
        if self._first_row_at is None:
            return False
        age = time.monotonic() - self._first_row_at
        return seal_now or segment.row_bytes >= self._seal_bytes or age >= self._seal_after_s

    def _guarded(self, sealing_step: Callable[[], None]) -> None:
        if self._failure is not None:  # segments leave in order, or released notes would return
            return
        try:
            sealing_step()
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        self._failure = error
        self._backlog.abandon()

    def _raise_failure(self) -> None:
        if self._failure is not None:
            raise self._write_error(self._failure) from self._failure

    def _write_error(self, cause: Exception) -> RollmillError:
        return RollmillError(
            f"Cannot write to {self._folder.path}: {cause}. What was stored is safe, "
            "and the same command resumes."
        )


def _size_of_lone_reply(records: list[Record]) -> int:
    """Its rough bytes, if the records are one rollout without tokens, and perhaps its task."""
    match records:
        case [Rollout() as reply] | [TaskRecord(), Rollout() as reply] if not reply.logprobs:
            task = records[0]
            texts = [own["content"] for own in reply.messages or reply.prompt] * _COPIES_OF_A_TEXT
            texts += [task.columns, task.payload] if isinstance(task, TaskRecord) else []
            return sum(map(len, filter(None, texts))) + _ROW_BYTES
    return 0


def _converted(records: Iterable[Record], *, is_grown: bool = False) -> list[_Part]:
    rows = []
    for key, alike in groupby(records, _destination):
        is_replacing = is_grown and key.table == "rollouts"
        own = key._replace(table=GROWN) if is_replacing else key
        rows.append((own, to_structs(key.table, alike)))
    return rows


def _destination(record: Record) -> Destination:
    return Destination(TABLE_OF[type(record)], record.round if type(record) is Rollout else None)
