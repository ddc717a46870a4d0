"""Rewrites a folder of an earlier format, so that a plain glob finds the same columns in each file.

It may be killed at any point, and readers go on meanwhile:
1. run.json gets the new version, which turns earlier releases away, and the key `migrating`.
2. A file at a time is drafted, listed in the manifest beside its old checksum, and moved in place.
3. The key goes.
"""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rollmill.pipeline.durable import publish, write_json
from rollmill.pipeline.progress import Progress
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.formats import (
    as_migrated,
    as_migrating,
    has_known_columns,
    is_older,
    upgraded_rows,
)
from rollmill.pipeline.store.manifest import (
    DamagedRunError,
    Manifest,
    checksums,
    manifest_entry,
    manifest_in,
    with_versions_of,
)
from rollmill.pipeline.store.sampled import REMOVED
from rollmill.pipeline.store.sources import stored_schema
from rollmill.schemas.tables import SCHEMAS


def migrate(folder: RunFolder) -> None:
    """The caller holds the folder's lock. The journal is left to the writer that seals it."""
    description, manifest = folder.description(), manifest_in(folder.path)
    write_json(folder.description_file, as_migrating(description))
    files = [(table, path) for table in SCHEMAS for path in folder.parts(table)]
    files += [("rollouts", path) for path in folder.parts(f"{REMOVED}/rollouts")]
    with Progress("Migrating to the current format", len(files), "files") as progress:
        for done, (table, path) in enumerate(files, 1):
            _migrate_file(folder, manifest, table, path)
            progress.update(done)
    write_json(folder.description_file, as_migrated(description))
    pa.default_memory_pool().release_unused()


def _migrate_file(folder: RunFolder, manifest: Manifest, table: str, path: Path) -> None:
    name, draft = path.relative_to(folder.path).as_posix(), folder.path / ".migration.draft"
    listing = manifest.get("published", {}) if name.startswith(REMOVED) else manifest["files"]
    listed = listing.get(name)  # or it was being sealed, and the writer will list it
    with path.open("rb") as stream:
        content = manifest_entry(stream)
    if listed and content["sha256"] not in checksums(listed):  # a new checksum would hide that
        raise DamagedRunError(folder.path, name, "is damaged")
    schema = stored_schema(str(path))
    is_due = is_older(table, schema.names) and has_known_columns(table, schema)
    try:
        if is_due:
            _write_upgraded(table, path, draft)
            with draft.open("rb") as stream:
                content = manifest_entry(stream)
        if listed and content["sha256"] != listed["sha256"]:
            listing[name] = with_versions_of(listed | content, listed)
            write_json(folder.manifest_file, manifest)
        if is_due:
            publish(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _write_upgraded(table: str, path: Path, draft: Path) -> None:
    with (
        pq.ParquetFile(path) as old,
        pq.ParquetWriter(draft, SCHEMAS[table], compression="zstd") as new,
    ):
        for group in range(old.num_row_groups):
            new.write_table(upgraded_rows(table, old.read_row_group(group)))
