"""What a run has stored for each task index, in a few bytes, so that a million take little room.

A task index is one turn of one row of the file. Its tries share it.
"""

from array import array

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from rollmill.pipeline.envs.task import repeat_in
from rollmill.pipeline.envs.task_file import TaskFile
from rollmill.pipeline.rollouts.group import UNANSWERED
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.views import connect

Flags = NDArray[np.bool_]

_ROWS_AT_ONCE = 1 << 15
_ENDS = "SELECT coalesce(max(task_index) + 1, 0), coalesce(max(group_seq) + 1, 0) FROM rollouts"
_ROLLOUTS = f"""
SELECT task_index, group_seq, coalesce(row_number, 0) AS row, NOT ({{retried}}) AS settled,
       settled AND status NOT IN {UNANSWERED} AND NOT removed AS answered,
       status = 'ok' AS scored, kept,
       if(settled, 0, 1 + coalesce(try_cast(regexp_extract(group_id, 'r([0-9]+)$', 1) AS INT), 0))
FROM rollouts
"""


class StoredTurns:
    def __init__(self, folder: RunFolder, retried: str = "false") -> None:
        """A turn is `settled` unless all its rollouts meet the condition `retried`."""
        with connect(folder) as database:
            database.execute("SET threads = 1")  # each has buffers of its own
            [(size, self.next_seq)] = database.execute(_ENDS).fetchall()
            self.row = np.zeros(size, np.int32)
            """0 where there is none, or it has left the file."""
            self.last_seq = np.zeros(size, np.int32)
            self.failed_tries = np.zeros(size, np.int32)
            self.taken, self.settled, self.answered, self.scored, self.kept = np.zeros(
                (5, size), bool
            )
            marked = (self.settled, self.answered, self.scored, self.kept)
            for batch in database.sql(_ROLLOUTS.format(retried=retried)).to_arrow_reader(
                _ROWS_AT_ONCE
            ):
                index, seq, row, *flags, tries = (
                    own.to_numpy(zero_copy_only=False) for own in batch
                )
                self.row[index], self.taken[index] = row, True
                np.maximum.at(self.last_seq, index, seq.astype(np.int32))
                np.maximum.at(self.failed_tries, index, tries)
                for own, flag in zip(marked, flags, strict=True):
                    own[index[flag]] = True

    @property
    def failed(self) -> Flags:
        """Those that are to have another try."""
        failed: Flags = ~self.settled & (self.row > 0)
        return failed

    def by_task(self, file: TaskFile, chosen: Flags) -> NDArray[np.int64]:
        """For each task of the file, how many of its turns are chosen."""
        rows = np.frombuffer(file.row_numbers, np.int64)
        return np.bincount(self.row[chosen], minlength=rows.max(initial=0) + 1)[rows]


def stored_repeats(folder: RunFolder) -> "array[int]":
    """By row number, the `repeat` in its task's hash, or -1 for a row without a stored task."""
    repeats = array("q")
    for file in folder.parts("tasks"):
        tasks = (
            pq.ParquetFile(file).read(["row_number", "task_hash"], use_threads=False).drop_null()
        )
        rows = tasks["row_number"].to_numpy()
        repeats.extend(array("q", [-1]) * int(rows.max(initial=0) + 1 - len(repeats)))
        np.frombuffer(repeats, np.int64)[rows] = 0
        for own in tasks.filter(pc.match_substring(tasks["task_hash"], "-")).to_pylist():
            repeats[own["row_number"]] = repeat_in(own["task_hash"])
    return repeats
