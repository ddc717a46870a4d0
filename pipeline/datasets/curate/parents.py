"""The runs to curate, each as local Parquet files that no longer change."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rollmill.pipeline.datasets.parts import TablePart, snapshot
from rollmill.pipeline.errors import InputError, as_input_error
from rollmill.pipeline.recipe.schema import FilterSettings
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.formats import missing_columns, read_batches
from rollmill.pipeline.store.sampled import removed_files, whole_groups
from rollmill.pipeline.store.sources import RunSource, open_location
from rollmill.schemas.tables import SCHEMAS

log = logging.getLogger(__name__)

_BATCH_BYTES = 8 << 20
_MAX_BATCH_ROWS = 8192


@dataclass(frozen=True)
class LocalFile:
    path: Path
    rows: int
    batch_rows: int


@dataclass(frozen=True)
class Parent:
    source: RunSource
    description: dict[str, Any]
    files: dict[str, list[LocalFile]]
    """By table."""

    @property
    def filter(self) -> FilterSettings:
        with as_input_error(f"The filter in the recipe of {self.source.path} is damaged"):
            return FilterSettings.model_validate(self.description["recipe"].get("filter") or {})

    def rows(self, table: str = "rollouts") -> int:
        return sum(file.rows for file in self.files[table])

    def lacks_task_rows(self) -> bool:
        return not self.rows("tasks") or bool(removed_files(self.source, "rollouts"))

    def identity(self) -> object:
        """A run only ever grows, or follows its task file, so these say what it holds."""
        files = [] if isinstance(self.source, RunFolder) else self.source.rollout_files()
        counts = [self.rows(table) for table in SCHEMAS]
        changes = self.description.get("changes", ())
        versions = [own["to"] for own in changes if own["field"] == "tasks_hash"]
        return [self.description["run_id"], counts, [file.name for file in files], *versions]

    def batches(self, table: str, columns: Sequence[str] = ()) -> Iterator[pa.RecordBatch]:
        schema = pa.schema([SCHEMAS[table].field(name) for name in columns] or SCHEMAS[table])
        for local in self.files[table]:
            with (
                as_input_error(f"Cannot read {local.path}"),
                pq.ParquetFile(local.path, buffer_size=1 << 20, pre_buffer=False) as file,
            ):
                for batch in read_batches(file, table, local.batch_rows, schema.names):
                    yield batch.select(schema.names).cast(schema)


def load_parent(source: RunSource, scratch: Path) -> Parent:
    """A folder's sealed files are read in place. Its journal, and the Hub's files, are copied."""
    scratch.mkdir()
    tables = snapshot(source)
    if any(part.journalled for parts in tables.values() for part in parts):
        log.warning("%s is running or was killed: its rows so far are curated.", source.path)
    files = {}
    for table, parts in tables.items():
        removed = [TablePart(table, name) for name in removed_files(source, table)]
        if removed and table == "rollouts":
            paths = {str(source.path): _with_removed(source, scratch / table)}
            parts = [part for part in parts if part.journalled]
        else:
            paths, parts = {}, [*parts, *removed]
        for number, part in enumerate(parts):
            paths[part.location] = _on_disk(part, scratch / f"{table}-{number}")
        files[table] = [_local_file(paths[name], table, name) for name in sorted(paths)]
    parent = Parent(source, source.description(), files)
    if not parent.rows():
        raise InputError(f"{source.path} has no rollouts.")
    return parent


def _with_removed(source: RunSource, path: Path) -> Path:
    with (
        as_input_error(f"Cannot read {source.path}"),
        pq.ParquetWriter(path, SCHEMAS["rollouts"]) as writer,
    ):
        for batch in whole_groups(source):
            writer.write_batch(batch)
    return path


def _on_disk(part: TablePart, copy: Path) -> Path:
    if part.journalled:
        pq.write_table(pa.Table.from_batches(part.journalled), copy)
    elif "://" in part.location:
        log.info("Downloading %s", part.location)
        with copy.open("wb") as local, open_location(part.location) as remote:
            shutil.copyfileobj(remote, local, 32 << 20)
    else:
        return Path(part.location)
    return copy


def _local_file(path: Path, table: str, name: str) -> LocalFile:
    with as_input_error(f"Cannot read {name}"):
        footer = pq.read_metadata(path)
    columns = footer.schema.to_arrow_schema().names
    if missing := missing_columns(table, columns, SCHEMAS[table].names):
        raise InputError(f"{name} does not hold rollmill's {table}: it has no column {missing[0]}.")
    size = sum(footer.row_group(index).total_byte_size for index in range(footer.num_row_groups))
    fitting = footer.num_rows * _BATCH_BYTES // max(1, size)
    return LocalFile(path, footer.num_rows, min(max(1, fitting), _MAX_BATCH_ROWS))
