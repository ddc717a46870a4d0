"""Turns a journal segment into Parquet files, and lists them in the manifest.

A file's name comes from its segment's number, so sealing again after a crash finishes the job
and never doubles a row. The segment is deleted last.
"""

from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rollmill.pipeline.durable import publish, sync, write_json
from rollmill.pipeline.hashing import file_sha256
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.journal import Destination, frames_from, segment_path
from rollmill.pipeline.store.manifest import manifest_in
from rollmill.schemas.tables import SCHEMAS

_ROW_GROUP_BYTES = 16 << 20


class _Draft:
    """A Parquet file in the making, where no glob over the tables can see it."""

    def __init__(self, path: Path, table: str) -> None:
        self.path = path
        path.unlink(missing_ok=True)  # a writer that failed may still have it open
        self._writer = pq.ParquetWriter(path, SCHEMAS[table], compression="zstd")
        self._waiting: list[pa.RecordBatch] = []
        self._waiting_bytes = 0

    def add(self, batch: pa.RecordBatch) -> None:
        self._waiting.append(batch)
        self._waiting_bytes += batch.nbytes
        if self._waiting_bytes >= _ROW_GROUP_BYTES:
            self._write_row_group()

    def finish(self) -> None:
        self._write_row_group()
        self._writer.close()

    def _write_row_group(self) -> None:
        if self._waiting:
            self._writer.write_table(pa.Table.from_batches(self._waiting))
        self._waiting, self._waiting_bytes = [], 0


def read_manifest(folder: RunFolder) -> dict[str, Any]:
    return manifest_in(folder.path)


class Sealing:
    """Of one segment, which may still grow until `finish`. A folder has one going on at a time."""

    def __init__(self, folder: RunFolder, number: int) -> None:
        self._folder, self._number = folder, number
        self._segment, self._offset = segment_path(folder.journal, number), 0
        self._drafts: dict[Destination, _Draft] = {}

    def catch_up(self) -> None:
        for frame, end in frames_from(self._segment, self._offset):
            self._offset = end
            for destination, batch in frame.batches.items():
                if destination not in self._drafts:
                    path = self._folder.journal / f"{destination.table}-{destination.round}.draft"
                    self._drafts[destination] = _Draft(path, destination.table)
                self._drafts[destination].add(batch)

    def finish(self) -> None:
        self.catch_up()
        _publish_all(self._folder, self._number, self._drafts)
        self._segment.unlink()
        sync(self._folder.journal)
        pa.default_memory_pool().release_unused()  # or freed gaps add up over a long run


def _publish_all(folder: RunFolder, number: int, drafts: dict[Destination, _Draft]) -> None:
    manifest = read_manifest(folder)
    # In the schemas' order, so that a reader who sees a rollout also sees its task.
    for destination in sorted(drafts, key=lambda key: list(SCHEMAS).index(key.table)):
        draft, final = drafts[destination], folder.part(*destination, number)
        draft.finish()
        if final.exists():
            draft.path.unlink()
        else:
            publish(draft.path, final)
        manifest["files"][final.relative_to(folder.path).as_posix()] = {
            "rows": pq.read_metadata(final).num_rows,
            "bytes": final.stat().st_size,
            "sha256": file_sha256(final),
        }
    if drafts:
        write_json(folder.manifest_file, manifest)


def last_sealed_segment(folder: RunFolder) -> int:
    manifest = read_manifest(folder)
    names = [Path(name) for name in (*manifest["files"], *manifest.get("set_aside", {}))]
    names += [path for table in SCHEMAS for path in folder.parts(table)]
    numbers = (path.stem.removeprefix("part-") for path in names)
    return max((int(number) for number in numbers if number.isdecimal()), default=0)
