"""The runs to curate, each as local Parquet files that no longer change."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rollmill.pipeline.errors import InputError, as_input_error
from rollmill.pipeline.recipe.schema import FilterSettings
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.journal import Destination, read_frames, segment_numbers, segment_path
from rollmill.pipeline.store.sampled import removed_files, whole_groups
from rollmill.pipeline.store.sources import RunSource, open_location, table_files
from rollmill.schemas.tables import SCHEMAS

log = logging.getLogger(__name__)

_BATCH_BYTES = 8 << 20
_MOST_BATCH_ROWS = 8192


@dataclass(frozen=True)
class Part:
    path: Path
    rows: int
    rows_at_once: int


@dataclass(frozen=True)
class Parent:
    source: RunSource
    description: dict[str, Any]
    parts: dict[str, list[Part]]
    """By table."""

    @property
    def filter(self) -> FilterSettings:
        with as_input_error(f"The filter in the recipe of {self.source.path} is damaged"):
            return FilterSettings.model_validate(self.description["recipe"].get("filter") or {})

    def rows(self, table: str = "rollouts") -> int:
        return sum(part.rows for part in self.parts[table])

    def lacks_tasks(self) -> bool:
        return not self.rows("tasks") or bool(removed_files(self.source, "rollouts"))

    def identity(self) -> object:
        """A run only ever grows, so its id and its counts of rows say what it holds."""
        files = [] if isinstance(self.source, RunFolder) else self.source.rollout_files()
        counts = [self.rows(table) for table in SCHEMAS]
        return [self.description["run_id"], counts, [file.name for file in files]]

    def batches(self, table: str, columns: Sequence[str] = ()) -> Iterator[pa.RecordBatch]:
        schema = pa.schema([SCHEMAS[table].field(name) for name in columns] or SCHEMAS[table])
        for part in self.parts[table]:
            with (
                as_input_error(f"Cannot read {part.path}"),
                pq.ParquetFile(part.path, buffer_size=1 << 20, pre_buffer=False) as file,
            ):
                for batch in file.iter_batches(part.rows_at_once, columns=schema.names):
                    yield batch.select(schema.names).cast(schema)


def snapshot(source: RunSource, scratch: Path) -> Parent:
    """A folder's sealed files are read in place. Its journal, and the Hub's files, are copied."""
    scratch.mkdir()
    unsealed = _journalled(source, scratch) if isinstance(source, RunFolder) else {}
    parts = {}
    # Tasks last: one is stored no later than its first group.
    for table in reversed(SCHEMAS):
        files = unsealed.get(table, {})
        removed = removed_files(source, table)
        if removed and table == "rollouts":
            files[str(source.path)] = _with_removed(source, scratch / table)
        else:
            for number, name in enumerate([*table_files(source, table), *removed]):
                copy = scratch / f"{table}-{number}"
                files[name] = _downloaded(name, copy) if "://" in name else Path(name)
        parts[table] = [_part(files[name], table, name) for name in sorted(files)]
    parent = Parent(source, source.description(), parts)
    if not parent.rows():
        raise InputError(f"{source.path} has no rollouts.")
    return parent


def _journalled(folder: RunFolder, scratch: Path) -> dict[str, dict[str, Path]]:
    """By table, and by the name that each file will have when it is sealed."""
    files: dict[str, dict[str, Path]] = {}
    for number in segment_numbers(folder.journal):
        writers: dict[Destination, pq.ParquetWriter] = {}
        # A segment that has vanished is among the sealed files, which are listed afterwards.
        with suppress(FileNotFoundError), ExitStack() as stack:
            for frame in read_frames(segment_path(folder.journal, number)):
                for to, batch in frame.batches.items():
                    if to not in writers:
                        path = scratch / f"{to.table}-{to.round}-{number}"
                        writers[to] = stack.enter_context(pq.ParquetWriter(path, batch.schema))
                        files.setdefault(to.table, {})[str(folder.part(*to, number))] = path
                    writers[to].write_batch(batch)
    if files:
        log.warning("%s is running or was killed: its rows so far are curated.", folder.path)
    return files


def _with_removed(source: RunSource, path: Path) -> Path:
    with (
        as_input_error(f"Cannot read {source.path}"),
        pq.ParquetWriter(path, SCHEMAS["rollouts"]) as writer,
    ):
        for batch in whole_groups(source):
            writer.write_batch(batch)
    return path


def _downloaded(location: str, path: Path) -> Path:
    log.info("Downloading %s", location)
    with path.open("wb") as local, open_location(location) as remote:
        shutil.copyfileobj(remote, local, 32 << 20)
    return path


def _part(path: Path, table: str, name: str) -> Part:
    with as_input_error(f"Cannot read {name}"):
        footer = pq.read_metadata(path)
    columns = footer.schema.to_arrow_schema().names
    if missing := [column for column in SCHEMAS[table].names if column not in columns]:
        raise InputError(f"{name} does not hold rollmill's {table}: it has no column {missing[0]}.")
    size = sum(footer.row_group(index).total_byte_size for index in range(footer.num_row_groups))
    fitting = footer.num_rows * _BATCH_BYTES // max(1, size)
    return Part(path, footer.num_rows, min(max(1, fitting), _MOST_BATCH_ROWS))
