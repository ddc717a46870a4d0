"""The tasks of a file, which is read only as far as they are needed, and kept on disk."""

import dataclasses
import logging
import threading
import time
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator

from rollmill.pipeline.envs.disk_list import DiskList
from rollmill.pipeline.envs.hash_set import HashSet
from rollmill.pipeline.envs.task import Split, Task
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.records import text_size
from rollmill.pipeline.progress import SILENT_S, Progress

log = logging.getLogger(__name__)

OPENING_ROWS, OPENING_BYTES = 20_000, 128 << 20
"""A file beyond either is large. The bytes are those of its tasks, about twice the file's."""
_ROWS_AT_ONCE, _CHARACTERS_AT_ONCE = 250, 1 << 21


class TaskFile:
    def __init__(
        self,
        tasks: Iterable[Task],
        split_of: Callable[[Task], Split],
        check_columns: Callable[[], None],
    ) -> None:
        """`check_columns` raises InputError if the rows so far lack one that the recipe names."""
        self._unread, self._split_of = told_apart(tasks), split_of
        self._check_columns = check_columns
        self.tasks: dict[Split, DiskList[Task]] = {"train": DiskList(), "eval": DiskList()}
        self.row_numbers = array("q")
        """Of the training tasks so far."""
        self.opening: int | None = None
        """How many of those lie in the opening of a large file. None for any other file."""
        self.is_read = self._is_checked = False
        self._failure: BaseException | None = None
        self._lock = threading.Lock()
        self._seconds = 0.0
        self._progress: Progress | None = None

    @property
    def is_large(self) -> bool:
        """Ask after `read_opening`."""
        return self.opening is not None or not self.is_read

    def note_sampled(self, tasks: int) -> None:
        """An earlier start sampled so many of this very file, and may have checked its opening."""
        self._is_checked = tasks > 2 * OPENING_ROWS

    def read_opening(self) -> None:
        """All of an ordinary file, and of a large one whose opening leaves a column in doubt."""
        if self._is_checked:
            while not (self.row_numbers or self.is_read):
                self.read_on()
            return
        while self.opening is None and not self.is_read:
            self.read_on()
        try:
            self._check_columns()
        except InputError:
            self.read_all()
        if not self.row_numbers:
            self.read_all()

    def read_all(self) -> None:
        while not self.is_read:
            self.read_on()

    def read_on(self) -> None:
        with self._lock:
            if self._failure is not None:  # the rows would seem to have ended
                raise self._failure
            try:
                if not self.is_read:
                    self._read_some()
            except BaseException as failure:
                self._failure = failure
                self.close()
                raise

    def task_at(self, row_number: int) -> Task | None:
        """None where that row makes no training task. Only the rows read so far count."""
        place = bisect_left(self.row_numbers, row_number)
        is_there = place < len(self.row_numbers) and self.row_numbers[place] == row_number
        return self.tasks["train"][place] if is_there else None

    def close(self) -> None:
        if self._progress is not None:
            self._progress.close(finished=self.is_read)
            self._progress = None

    def _read_some(self) -> None:
        started, count, characters = time.monotonic(), 0, 0
        found: dict[Split, list[Task]] = {"train": [], "eval": []}
        for task in self._unread:
            found[self._split_of(task)].append(task)
            count, characters = count + 1, characters + text_size(task.columns)
            if count == _ROWS_AT_ONCE or characters > _CHARACTERS_AT_ONCE:
                has_ended = False
                break
        else:
            has_ended = True
        for split, tasks in found.items():
            self.tasks[split].extend(tasks)
        self.row_numbers.extend([task.row_number or 0 for task in found["train"]])
        self.is_read = has_ended
        rows = sum(map(len, self.tasks.values()))
        size = sum(own.bytes for own in self.tasks.values())
        is_large = rows > OPENING_ROWS or size > OPENING_BYTES
        if is_large and self.opening is None and not self.is_read:
            self.opening = len(self.row_numbers)

        self._seconds += time.monotonic() - started
        if self._progress is not None:
            self._progress.update(rows)
        elif self._seconds > SILENT_S and not self.is_read:
            self._progress = Progress("Reading", None, "rows", done=rows)
        if self.is_read:
            self.close()
            log.info("%d tasks to sample, and %d held out", *map(len, self.tasks.values()))


def told_apart(tasks: Iterable[Task]) -> Iterator[Task]:
    """Each row is a task of its own, also where an earlier row makes the same one."""
    seen = HashSet()
    for task in tasks:
        is_first = seen.add(task.content_hash)
        yield task if is_first else dataclasses.replace(task, repeat=task.row_number or 0)
