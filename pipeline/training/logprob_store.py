"""The log-probabilities that a training computes before its updates, and keeps on disk."""

import sqlite3
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch

from rollmill.pipeline.training.checkpoints import LOGPROBS_FILE
from rollmill.pipeline.training.examples import Example

_Entry = tuple[str, bytes]


class LogprobStore:
    """Those of the proximal and reference policies, which are computed before any update.

    They are on disk: their size is that of the data, and a resumed training cannot recompute them.
    As in a stored rollout, each token of a completion has one, which is 0 outside the mask.
    """

    def __init__(self, folder: Path) -> None:
        self._database = sqlite3.connect(folder / LOGPROBS_FILE, timeout=600)
        self._database.execute(
            "CREATE TABLE IF NOT EXISTS logprobs (kind, id, floats, PRIMARY KEY (kind, id))"
        )

    def has(self, kind: str, example: Example) -> bool:
        query = "SELECT 1 FROM logprobs WHERE kind = ? AND id = ?"
        return bool(self._database.execute(query, (kind, example.id)).fetchall())

    def add(self, kind: str, entries: Iterable[_Entry]) -> None:
        with self._database:
            rows = ((kind, *entry) for entry in entries)
            self._database.executemany("INSERT OR REPLACE INTO logprobs VALUES (?, ?, ?)", rows)

    def get(self, kind: str, examples: Sequence[Example]) -> torch.Tensor | None:
        query = "SELECT floats FROM logprobs WHERE kind = ? AND id = ?"
        found = [self._database.execute(query, (kind, e.id)).fetchall() for e in examples]
        if not all(found):
            return None
        pairs = zip(found, examples, strict=True)
        parts = [np.frombuffer(rows[0][0], "<f4")[example.mask] for rows, example in pairs]
        return torch.from_numpy(np.concatenate(parts))

    def close(self) -> None:
        self._database.close()


def store_entries(examples: Sequence[Example], logprobs_T: torch.Tensor) -> list[_Entry]:
    entries, parts = [], logprobs_T.cpu().split([example.trained_tokens for example in examples])
    for example, part in zip(examples, parts, strict=True):
        values = np.zeros(len(example.mask), "<f4")
        values[example.mask] = part.numpy()
        entries.append((example.id, values.tobytes()))
    return entries
