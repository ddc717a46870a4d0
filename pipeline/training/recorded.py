"""Log-probabilities of the proximal and reference policies, which are computed before any update.

They lie on disk: their size is that of the data, and a resumed training cannot compute them again.
"""

import sqlite3
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch

from rollmill.pipeline.training.checkpoints import LOGPROBS_FILE
from rollmill.pipeline.training.examples import Example

Entry = tuple[str, bytes]


class RecordedLogprobs:
    def __init__(self, folder: Path) -> None:
        self._database = sqlite3.connect(folder / LOGPROBS_FILE, timeout=600)
        self._database.execute(
            "CREATE TABLE IF NOT EXISTS logprobs (kind, id, floats, PRIMARY KEY (kind, id))"
        )

    def has(self, kind: str, example: Example) -> bool:
        query = "SELECT 1 FROM logprobs WHERE kind = ? AND id = ?"
        return bool(self._database.execute(query, (kind, example.id)).fetchall())

    def add(self, kind: str, entries: Iterable[Entry]) -> None:
        with self._database:
            rows = ((kind, *entry) for entry in entries)
            self._database.executemany("INSERT OR REPLACE INTO logprobs VALUES (?, ?, ?)", rows)

    def get(self, kind: str, examples: Sequence[Example]) -> torch.Tensor | None:
        query = "SELECT floats FROM logprobs WHERE kind = ? AND id = ?"
        found = [self._database.execute(query, (kind, e.id)).fetchall() for e in examples]
        if not all(found):
            return None
        return torch.from_numpy(np.concatenate([np.frombuffer(f[0][0], "<f4") for f in found]))

    def close(self) -> None:
        self._database.close()


def entries_of(examples: Sequence[Example], logprobs_T: torch.Tensor) -> list[Entry]:
    parts = logprobs_T.cpu().split([len(example.completion) for example in examples])
    pairs = zip(examples, parts, strict=True)
    return [(example.id, part.numpy().astype("<f4").tobytes()) for example, part in pairs]
