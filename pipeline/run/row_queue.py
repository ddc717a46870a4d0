"""The rows of its file that `generate` has yet to sample, found by their `row_number`.

Each turn of a row gets a task index, from which its group's id and seed come.
An ordinary file is read first, and its rows come in the order of `env.task`. Sampling begins
before a large file is read, with rows drawn from all so far. So whatever is left of it lies evenly
spread, and a resume finds some at once.
"""

import dataclasses
import itertools
import logging
import random
import sys
from array import array
from collections import deque
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rollmill.pipeline.engines.batch.ledger import Ledger
from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.envs.row_environment import RowEnvironment
from rollmill.pipeline.envs.splits import shuffled_position
from rollmill.pipeline.envs.task import Task, repeat_in
from rollmill.pipeline.envs.task_file import TaskFile
from rollmill.pipeline.run.context import RunContext
from rollmill.pipeline.run.position import AGE_NOTE
from rollmill.pipeline.run.retries import retry_condition
from rollmill.pipeline.run.stored_turns import StoredTurns, stored_repeats
from rollmill.pipeline.store.writer import RunWriter

log = logging.getLogger(__name__)

NOTE = "row/"
"""With a task index, the journal's key for the row number and hash of a group in flight."""
_EARLY_SHARE = 0.01  # of a limit, which is to be a fair sample of the whole file
_BEYOND_ANY_ROW = 10**10


class Due(NamedTuple):
    task_index: int
    failed_tries: int
    task: Task


def file_of(env: Environment) -> TaskFile | None:
    """None where the tasks are generated."""
    if isinstance(env, RowEnvironment) and not env.levels and (env.settings.tasks or env.own_tasks):
        return env.file
    return None


def release_idle_notes(writer: RunWriter, ledger: Ledger) -> None:
    """With no reply in the journal or a batch, they only keep a failed start from being undone."""
    keys = writer.held_keys()
    if not ledger.roles() and all(key.startswith((NOTE, AGE_NOTE)) for key in keys):
        writer.commit([], release=keys, unless_failed=True)


def warn_of_other_reading(sampled: int, tasks: int) -> None:
    log.warning(
        "The task file is read otherwise than when this run began. %d of its %d tasks were sampled "
        "as they now read, and are not sampled again.",
        *(sampled, tasks),
    )


class RowQueue:
    def __init__(self, context: RunContext, file: TaskFile) -> None:
        self._context, self.file, self._seed = context, file, context.recipe.seed
        self._stored = stored = StoredTurns(context.folder, retry_condition(context))
        self.answered, self.kept = int(stored.answered.sum()), int(stored.kept.sum())
        self.next_seq = stored.next_seq

        self._repeats = stored_repeats(context.folder)
        self._in_flight: set[str] = set()
        """The hashes of the tasks that an earlier start left unfinished."""
        self._begun = self._unfinished()
        """By task index, the row and the failed tries."""
        begun_rows = np.array([row for row, _ in self._begun.values()], np.int64)
        turns = np.bincount(np.concatenate([stored.row[stored.settled], begun_rows]))
        self._turns = array("i", turns.astype(np.intc).tobytes())
        """By row number, how many task indices it has."""
        self._taken = bytearray(stored.taken.tobytes())
        bought = [index for index, _ in context.waves.bought.values()] if context.waves else []
        for index in (*self._begun, *bought):
            self._take(index)
        self._lowest_free = 0
        self._further = 0

    @property
    def groups_in_one_pass(self) -> int:
        """That the run has when every row has one. Without bound until the file is read."""
        return self._groups_in_one_pass if self.file.is_read else sys.maxsize

    def due(self, limit: int | None, further: int | None) -> Iterator[Due | None]:
        """None whenever more of the file has to be read first.

        `limit` is the least number of groups at which the run may end. `further` is the number of
        groups at which passes after the first end, and None for no end.
        """
        if self.file.is_large:
            yield from self._while_reading(limit)
        yield from filter(None, map(self.resume, sorted(self._begun)))
        size, stored = len(self.file.row_numbers), self._stored
        answers = stored.by_task(self.file, stored.answered)
        if answers.sum() < (stored.answered & (stored.row > 0)).sum():
            warn_of_other_reading(int((answers > 0).sum()), size)
        if further is not None:
            beyond_first = (np.array(self._turns)[1:] - 1).clip(0).sum()
            self._further = (
                further - size - int(beyond_first) - (self.answered - int(answers.sum()))
            )
        for number in itertools.count():
            for place in range(size):
                if number and further is not None and self._further <= 0:
                    return
                index = number * size + place
                position = shuffled_position(index, size, self._seed, "train")
                if self._turns_of(position) <= number:
                    self._further -= number > 0
                    is_large = self.file.is_large
                    yield self._new(position, number * size + position if is_large else index)

    def resume(self, index: int) -> Due | None:
        """A task index that an earlier start left unfinished, unless its row has gone."""
        row, failed_tries = self._begun.pop(index, (0, 0))
        task = self.file.task_at(row)
        return Due(index, failed_tries, self._with_own_hash(task)) if task else None

    def read_until_one_is_due(self) -> None:
        file, seen = self.file, 0
        first_begun = min((row for row, _ in self._begun.values()), default=sys.maxsize)
        while not file.is_read and file.row_numbers[-1] < first_begun:
            if not all(map(self._turns_of, range(seen, seen := len(file.row_numbers)))):
                return
            file.read_on()

    def note(self, index: int, task: Task) -> None:
        """Whose the replies in the journal are, should the file change before a resume."""
        self._context.writer.hold(f"{NOTE}{index}", [task.row_number, task.content_hash])

    def pass_over(self) -> None:
        """The last task is retired, and uses up none of the further groups that were asked for."""
        self._further += 1

    def _while_reading(self, limit: int | None) -> Iterator[Due | None]:
        file, rng = self.file, random.Random(self._seed)
        begun = deque(sorted(self._begun, key=self._begun.__getitem__))
        early = sys.maxsize if limit is None else max(1, int(limit * _EARLY_SHARE))
        waiting, seen = array("q"), 0
        # With a limit, what is drawn must not depend on how fast the file is read.
        while not file.is_read or (limit and early and (waiting or seen < (file.opening or 0))):
            end = len(file.row_numbers) if limit is None else file.opening or 0
            waiting.extend(own for own in range(seen, end) if not self._turns_of(own))
            seen = end
            if begun and self._begun[begun[0]][0] <= file.row_numbers[-1]:
                yield from filter(None, [self.resume(begun.popleft())])
            elif waiting and early:
                place, early = rng.randrange(len(waiting)), early - 1
                position, waiting[place] = waiting[place], waiting[-1]
                waiting.pop()
                yield self._new(position, position)
            elif not file.is_read:
                yield None

    def _new(self, position: int, index: int) -> Due:
        """Since the file changed, another row may have that index."""
        if index < len(self._taken) and self._taken[index]:
            free = self._taken.find(0, self._lowest_free)
            index = self._lowest_free = free if free >= 0 else len(self._taken)
        self._take(index)
        row = self.file.row_numbers[position]
        self._turns.extend(array("i", [0]) * (row + 1 - len(self._turns)))
        self._turns[row] += 1
        return Due(index, 0, self._with_own_hash(self.file.tasks["train"][position]))

    def _turns_of(self, position: int) -> int:
        row = self.file.row_numbers[position]
        return self._turns[row] if row < len(self._turns) else 0

    def _with_own_hash(self, task: Task) -> Task:
        """A row keeps the hash that it was stored under, and a new one takes none that is used."""
        row = task.row_number or 0
        self._repeats.extend(array("q", [-1]) * (row + 1 - len(self._repeats)))
        if (repeat := self._repeats[row]) >= 0:
            return task if repeat == task.repeat else dataclasses.replace(task, repeat=repeat)
        while (
            task.content_hash in self._context.stored_tasks or task.content_hash in self._in_flight
        ):
            task = dataclasses.replace(task, repeat=(task.repeat or row) + _BEYOND_ANY_ROW)
        self._repeats[row] = task.repeat
        return task

    def _take(self, index: int) -> None:
        self._taken.extend(bytes(max(0, index + 1 - len(self._taken))))
        self._taken[index] = True

    def _unfinished(self) -> dict[int, tuple[int, int]]:
        stored = self._stored
        begun = {
            index: (int(stored.row[index]), int(stored.failed_tries[index]))
            for index in np.flatnonzero(stored.failed).tolist()
        }
        writer = self._context.writer
        for key in writer.resumed():
            if key.startswith(NOTE):
                row, task_hash = writer.take_resumed(key)
                begun.setdefault(int(key.removeprefix(NOTE)), (row, 0))
                self._in_flight.add(task_hash)
                self._repeats.extend(array("q", [-1]) * (row + 1 - len(self._repeats)))
                self._repeats[row] = repeat_in(task_hash)
        return begun

    @cached_property
    def _groups_in_one_pass(self) -> int:
        lacking = self._stored.by_task(self.file, self._stored.answered) == 0
        return self.answered + int(lacking.sum())
