"""A run's rows at one moment, a file at a time. A group never spans parts."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rollmill.pipeline.errors import as_input_error
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.journal import read_frames, segment_numbers, segment_path
from rollmill.schemas.tables import SCHEMAS

_BATCH_BYTES, _MOST_ROWS = 2 << 20, 2048


@dataclass(frozen=True)
class Part:
    path: Path
    journalled: list[pa.RecordBatch] | None = None
    """Its rows, if it is not sealed yet."""

    def rows(self) -> int:
        if self.journalled is not None:
            return sum(batch.num_rows for batch in self.journalled)
        with as_input_error(f"Cannot read {self.path}"):
            return int(pq.read_metadata(self.path).num_rows)

    def batches(self, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        """With no metadata but the schema's."""
        with as_input_error(f"Cannot read {self.path}"):
            for batch in self.journalled or self._sealed():
                yield pa.record_batch([batch[name] for name in schema.names], schema=schema)

    def _sealed(self) -> Iterator[pa.RecordBatch]:
        with pq.ParquetFile(self.path) as file:
            for number in range(file.num_row_groups):
                group = file.metadata.row_group(number)
                rows = _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)
                yield from file.iter_batches(min(max(rows, 1), _MOST_ROWS), row_groups=[number])


def parts_of(folder: RunFolder) -> dict[str, list[Part]]:
    # The journal is read first: a segment that vanishes meanwhile is in the files listed after.
    journalled: dict[str, dict[Path, list[pa.RecordBatch]]] = defaultdict(dict)
    for number in segment_numbers(folder.journal):
        with suppress(FileNotFoundError):
            for frame in read_frames(segment_path(folder.journal, number)):
                for destination, batch in frame.batches.items():
                    path = folder.part(*destination, number)
                    journalled[destination.table].setdefault(path, []).append(batch)
    parts = {}
    for table in reversed(SCHEMAS):  # tasks are sealed first, so no rollout lacks its task
        found = {path: Part(path, batches) for path, batches in journalled[table].items()}
        found |= {path: Part(path) for path in folder.parts(table)}
        parts[table] = [found[path] for path in sorted(found)]
    return parts
