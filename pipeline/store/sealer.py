"""Seals the journal: its segments become Parquet files."""

from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rollmill.pipeline.durable import publish, sync, write_json
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.formats import upgraded_rows
from rollmill.pipeline.store.journal import (
    GROWN,
    Destination,
    frames_from,
    segment_path,
)
from rollmill.pipeline.store.manifest import REPLACING, former_files, manifest_in
from rollmill.pipeline.store.replacing import (
    begin_replacing,
    move_into_place,
    parquet_entry,
)
from rollmill.schemas.tables import ROW_GROUP_BYTES, SCHEMAS

_MOST_WAITING_BATCHES = 256  # each has some kilobytes of objects beside its data


class SegmentSealer:
    """Turns a journal segment, which may grow until `finish`, into Parquet files in the manifest.

    A file's name comes from its segment's number, so sealing again after a crash finishes the job
    and never doubles a row. The segment is deleted last. A folder has one at work at a time.
    """

    def __init__(self, folder: RunFolder, number: int) -> None:
        self._folder, self._number = folder, number
        self._segment, self._offset = segment_path(folder.journal, number), 0
        self._drafts: dict[Destination, _ParquetDraft] = {}
        self._grown: list[pa.Array] = []

    def catch_up(self) -> None:
        for frame, end in frames_from(self._segment, self._offset):
            self._offset = end
            for written_to, batch in frame.batches.items():
                if written_to.table == GROWN:
                    self._grown.append(batch["group_id"].unique())
                destination = written_to._replace(table=written_to.table.replace(GROWN, "rollouts"))
                if destination not in self._drafts:
                    path = self._folder.journal / f"{destination.table}-{destination.round}.draft"
                    self._drafts[destination] = _ParquetDraft(path, destination.table)
                self._drafts[destination].add(batch)

    def finish(self) -> None:
        self.catch_up()
        for draft in self._drafts.values():
            draft.finish()
        if self._grown and REPLACING not in manifest_in(self._folder.path):
            self._take_out_grown_groups()
        _publish_all(self._folder, self._number, self._drafts)
        self._segment.unlink()
        sync(self._folder.journal)
        pa.default_memory_pool().release_unused()  # or freed gaps add up over a long run

    def _take_out_grown_groups(self) -> None:
        is_grown = pc.field("group_id").isin(pa.concat_arrays(self._grown))
        own = {self._folder.part(*destination, self._number) for destination in self._drafts}
        files = [
            file
            for file in self._folder.parts("rollouts")
            if file not in own and len(pq.ParquetFile(file).read(["group_id"]).filter(is_grown))
        ]
        begin_replacing(self._folder, files, lambda rows: rows.filter(~is_grown))


class _ParquetDraft:
    """A Parquet file in the making, where no glob over the tables can see it."""

    def __init__(self, path: Path, table: str) -> None:
        self.path, self._table = path, table
        path.unlink(missing_ok=True)  # a writer that failed may still have it open
        self._writer = pq.ParquetWriter(path, SCHEMAS[table], compression="zstd")
        self._waiting: list[pa.RecordBatch] = []
        self._waiting_bytes = 0

    def add(self, batch: pa.RecordBatch) -> None:
        self._waiting.append(batch)
        self._waiting_bytes += batch.nbytes
        if self._waiting_bytes >= ROW_GROUP_BYTES:
            self._write_row_group()
        elif len(self._waiting) >= _MOST_WAITING_BATCHES:
            self._waiting = [pa.concat_batches(self._waiting)]

    def finish(self) -> None:
        self._write_row_group()
        self._writer.close()

    def _write_row_group(self) -> None:
        if self._waiting:
            rows = pa.Table.from_batches(self._waiting)  # an earlier release may have left them
            self._writer.write_table(upgraded_rows(self._table, rows))
        self._waiting, self._waiting_bytes = [], 0


def _publish_all(folder: RunFolder, number: int, drafts: dict[Destination, _ParquetDraft]) -> None:
    manifest = manifest_in(folder.path)
    if drafts:
        move_into_place(folder, manifest)
    # In the schemas' order, so that a reader who sees a rollout also sees its task.
    for destination in sorted(drafts, key=lambda key: list(SCHEMAS).index(key.table)):
        draft, final = drafts[destination], folder.part(*destination, number)
        if final.exists():
            draft.path.unlink()
        else:
            publish(draft.path, final)
        name = final.relative_to(folder.path).as_posix()
        manifest["files"][name] = manifest["files"].get(name, {}) | parquet_entry(final)
    if drafts:
        write_json(folder.manifest_file, manifest)


def last_sealed_segment(folder: RunFolder) -> int:
    manifest = manifest_in(folder.path)
    names = [Path(name) for name in (*manifest["files"], *former_files(manifest))]
    names += [path for table in SCHEMAS for path in folder.parts(table)]
    numbers = (path.stem.removeprefix("part-") for path in names)
    return max((int(number) for number in numbers if number.isdecimal()), default=0)
