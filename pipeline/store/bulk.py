"""Writes a whole run in one go, straight from Arrow batches and with no journal.

It is staged in a hidden folder beside its place, and moved there when it is complete.
"""

import fcntl
import itertools
import shutil
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from rollmill.pipeline.durable import publish, write_json
from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.hashing import file_sha256
from rollmill.pipeline.store.folder import RunFolder
from rollmill.schemas.tables import ROW_GROUP_BYTES, SCHEMAS

FILE_BYTES = 128 << 20
"""In memory, as for a journal's segment: the trainer holds one file at a time."""
_ROW_GROUPS_WAITING = 3
_RARELY_REPEATED = ("rollout_id", "parent_rollout_id", "completion", "logprobs", "latency_s")


@dataclass(frozen=True)
class StagedRun:
    run: RunFolder
    scratch: Path
    final: Path

    def publish(self) -> None:
        publish(self.run.path, self.final)


@contextmanager
def staged_run(out: RunFolder) -> Iterator[StagedRun]:
    """`out` may hold a run, which the caller compares with its own. It is never written to."""
    final = out.path.resolve()
    if not out.is_run():
        _refuse_occupied(final)
    work = final.with_name(f".{final.name}.draft")
    try:
        work.mkdir(parents=True, exist_ok=True)
        lock = (work / "lock").open("a")
    except OSError as error:
        raise InputError(f"Cannot write to --out {out.path}: {error.strerror}.") from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another rollmill is working on {out.path}.") from None
        draft = StagedRun(RunFolder(work / "run"), work / "scratch", final)
        try:
            for folder in (draft.run.path, draft.scratch):
                shutil.rmtree(folder, ignore_errors=True)  # what a killed process left
                folder.mkdir()
            yield draft
        except OSError as error:
            raise RollmillError(f"Cannot write to {out.path}: {error}") from error
        finally:
            shutil.rmtree(work, ignore_errors=True)


def _refuse_occupied(path: Path) -> None:
    if path.exists() and not path.is_dir():
        raise InputError(f"--out {path} is a file, and a run is a folder.")
    if path.is_dir() and (names := sorted(own.name for own in path.iterdir())):
        raise InputError(
            f"--out {path} holds files that are not a run, such as {names[0]}. "
            "Choose a new or empty folder."
        )
    if path.is_mount() or path == Path.cwd():
        raise InputError(f"--out {path} is in use and cannot be replaced. Name a folder inside it.")


class BulkWriter:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._files: dict[str, dict[str, Any]] = {}

    def write(self, table: str, batches: Iterable[pa.RecordBatch]) -> None:
        """In their order. A group's rows must be adjacent, and then stay in one file."""
        for _, numbered in itertools.groupby(_by_file(table, batches), itemgetter(0)):
            pieces = map(itemgetter(1), numbered)
            first = next(pieces)
            path = self._folder.part(table, _round_of(table, first), len(self._files) + 1)
            _write_file(path, SCHEMAS[table], itertools.chain([first], pieces))
            self._files[path.relative_to(self._folder.path).as_posix()] = {
                "rows": pq.read_metadata(path).num_rows,
                "bytes": path.stat().st_size,
                "sha256": file_sha256(path),
            }

    def write_manifest(self) -> None:
        write_json(self._folder.manifest_file, {"files": self._files})


def _by_file(table: str, batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[int, pa.RecordBatch]]:
    number, size, before = 0, 0, None
    for piece in (piece for batch in batches for piece in _by_round(table, batch)):
        if before is not None and _round_of(table, piece) != _round_of(table, before):
            number, size = number + 1, 0
        elif size >= FILE_BYTES and (rest := _rest_of_group(before, piece)) < len(piece):
            yield number, piece[:rest]
            number, size, piece = number + 1, 0, piece[rest:]
        yield number, piece
        size, before = size + piece.nbytes, piece


def _round_of(table: str, piece: pa.RecordBatch) -> int | None:
    return piece["round"][0].as_py() if table == "rollouts" else None


def _by_round(table: str, batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Never an empty one."""
    if table != "rollouts":
        yield from [batch] * bool(len(batch))
        return
    start = 0
    for length in pl.Series(batch["round"]).rle().struct.field("len"):
        yield batch.slice(start, length)
        start += length


def _rest_of_group(before: pa.RecordBatch, batch: pa.RecordBatch) -> int:
    """How many of the batch's first rows belong to the group that was begun before it."""
    if "group_id" not in batch.schema.names:
        return 0
    others = (pl.Series(batch["group_id"]) != before["group_id"][-1].as_py()).arg_true()
    return int(others[0]) if len(others) else len(batch)


def _write_file(path: Path, schema: pa.Schema, pieces: Iterable[pa.RecordBatch]) -> None:
    """A thread encodes, while this one makes the next rows."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # Trying a dictionary on values that do not repeat takes much of the time of writing.
    repeated = [leaf for leaf in _leaves(schema) if leaf.split(".")[0] not in _RARELY_REPEATED]
    waiting: deque[Future[None]] = deque()
    with (
        pq.ParquetWriter(path, schema, compression="zstd", use_dictionary=repeated) as file,
        ThreadPoolExecutor(1, thread_name_prefix="parquet") as encoder,
    ):
        for rows in _row_groups(pieces):
            if len(waiting) == _ROW_GROUPS_WAITING:
                waiting.popleft().result()
            waiting.append(encoder.submit(file.write_table, rows))
        for written in waiting:
            written.result()


def _row_groups(pieces: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    gathered, size = [], 0
    for piece in filter(len, pieces):
        gathered.append(piece)
        if (size := size + piece.nbytes) >= ROW_GROUP_BYTES:
            yield pa.Table.from_batches(gathered)
            gathered, size = [], 0
    if gathered:
        yield pa.Table.from_batches(gathered)


def _leaves(fields: Iterable[pa.Field], prefix: str = "") -> Iterator[str]:
    """The columns as Parquet names them."""
    for field in fields:
        if pa.types.is_list(field.type):
            yield from _leaves(
                [pa.field("element", field.type.value_type)], f"{prefix}{field.name}.list."
            )
        elif pa.types.is_struct(field.type):
            yield from _leaves(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name
