"""The journal: append-only segments of checksummed frames.

A frame is stored whole or not at all. It carries Arrow batches of finished rows, and notes on
work that is paid for but unfinished ("held"), such as answers that wait for their judge. Its
header lists both with their sizes, so that a reader decodes no note that it does not need.
"""

import json
import os
import struct
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from rollmill.pipeline.durable import sync
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.formats import upgraded_rows
from rollmill.pipeline.store.notes import Notes, as_json

_PREFIX = struct.Struct("<QQI")  # header bytes, body bytes, CRC-32 of both
GROWN = "grown"
"""In place of the table `rollouts`: groups that will replace stored ones, and that no reader sees
until then."""


class Destination(NamedTuple):
    table: str
    round: int | None  # only rollouts are kept in a folder a round


@dataclass
class Frame:
    batches: dict[Destination, pa.RecordBatch] = field(default_factory=dict)
    held: Notes = field(default_factory=Notes)


def segment_numbers(journal: Path) -> list[int]:
    return sorted(int(path.stem) for path in journal.glob("[0-9]*.journal"))


def segment_path(journal: Path, number: int) -> Path:
    return journal / f"{number:06d}.journal"


def has_unsealed_rows(journal: Path) -> bool:
    """A finished run may still hold notes on answers that it turned out not to need."""
    try:
        segments = (segment_path(journal, number) for number in segment_numbers(journal))
        return any(frame.batches for segment in segments for frame in read_frames(segment))
    except FileNotFoundError:  # sealed this moment, so its run is going on
        return True


def unsealed_rows(folder: RunFolder, tables: Collection[str]) -> dict[str, dict[str, pa.Table]]:
    """By table, and by the name that each file will have when it is sealed."""
    batches = defaultdict(list)
    for number in segment_numbers(folder.journal):
        with suppress(FileNotFoundError):
            for frame in read_frames(segment_path(folder.journal, number)):
                for destination, batch in frame.batches.items():
                    if destination.table in tables:
                        batches[destination, number].append(batch)
    found: dict[str, dict[str, pa.Table]] = {table: {} for table in tables}
    for ((table, round_number), number), own in batches.items():
        name = str(folder.part(table, round_number, number))
        found[table][name] = upgraded_rows(table, pa.Table.from_batches(own))
    return found


class SegmentWriter:
    def __init__(self, path: Path) -> None:
        self._file = path.open("xb", buffering=0)
        sync(path.parent)
        self.size = self.row_bytes = 0

    def append(self, *frames: Frame) -> None:
        for frame in frames:
            self._write(frame)
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    def _write(self, frame: Frame) -> None:
        streams = [_serialise(batch) for batch in frame.batches.values()]
        sizes = [[*key, len(stream)] for key, stream in zip(frame.batches, streams, strict=True)]
        self.row_bytes += sum(map(len, streams))
        notes = frame.held.encoded
        header = as_json(
            {"batches": sizes, "notes": {key: own and len(own) for key, own in notes.items()}}
        )
        streams.append(b"".join(filter(None, notes.values())))
        checksum = zlib.crc32(header)
        for stream in streams:
            checksum = zlib.crc32(stream, checksum)
        prefix = _PREFIX.pack(len(header), sum(map(len, streams)), checksum)
        for piece in (prefix + header, *streams):  # to join them would hold the GIL
            self.size += len(unwritten := memoryview(piece))
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]


def read_frames(path: Path) -> Iterator[Frame]:
    """Every whole frame. A segment is never reopened, so a torn frame can only be its last."""
    return (frame for frame, _ in frames_from(path, 0))


def frames_from(path: Path, offset: int) -> Iterator[tuple[Frame, int]]:
    """Each with the offset of the next."""
    with path.open("rb") as file:
        file.seek(offset)
        end = os.fstat(file.fileno()).st_size
        while len(prefix := file.read(_PREFIX.size)) == _PREFIX.size:
            header_size, body_size, checksum = _PREFIX.unpack(prefix)
            if header_size == 0 or file.tell() + header_size + body_size > end:
                return
            header, body = file.read(header_size), file.read(body_size)
            if zlib.crc32(body, zlib.crc32(header)) != checksum:
                return
            yield _parse(json.loads(header), body), file.tell()


def _serialise(batch: pa.RecordBatch) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as stream:
        stream.write_batch(batch)
    return sink.getvalue()


def _parse(header: dict[str, Any], body: bytes) -> Frame:
    frame, offset = Frame(), 0
    for table, round_number, size in header["batches"]:
        # A copy, or a small table's batch would keep the whole frame in memory.
        stream = pa.ipc.open_stream(body[offset : offset + size])
        frame.batches[Destination(table, round_number)] = stream.read_next_batch()
        offset += size
    for key, size in header.get("notes", {}).items():
        frame.held.put(key, size and body[offset : offset + size])
        offset += size or 0
    for key, note in header.get("held", {}).items():  # as earlier releases wrote them
        frame.held.put(key, None if note is None else json.dumps(note).encode())
    return frame
