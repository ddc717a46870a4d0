"""Replaces sealed files with changed copies, when a run's groups grow or its file's rows move.

A copy gets a new name, so that a mirror changes over with one write of its manifest. It may be
killed at any point, and no glob sees a row twice:
1. The copies are drafted.
2. The manifest moves the old files from `files` to `replacing`.
3. Each draft takes its old file's place, and then its new name.
4. The manifest lists the copies, and has the old files under `replaced`.
"""

from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rollmill.pipeline.durable import sync, write_json
from rollmill.pipeline.hashing import file_sha256
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.manifest import (
    REPLACED,
    REPLACING,
    DamagedRunError,
    Manifest,
    checksums,
    manifest_in,
)

Change = Callable[[pa.Table], pa.Table]
"""It is given a row group at a time."""


def replace_file(folder: RunFolder, file: Path, change: Change) -> None:
    begin_replacing(folder, [file], change)
    finish_replacing(folder)


def begin_replacing(folder: RunFolder, files: Iterable[Path], change: Change) -> None:
    """Steps 1 and 2."""
    manifest, old = manifest_in(folder.path), {}
    for file in files:
        name = file.relative_to(folder.path).as_posix()
        old[name] = manifest["files"].pop(name, {}) or parquet_entry(file)
        if file_sha256(file) not in checksums(old[name]):  # the copy's checksum would hide that
            raise DamagedRunError(folder.path, name, "is damaged")
        _write_draft(file, _draft_of(folder, name), change)
    if old:
        sync(folder.journal)
        write_json(folder.manifest_file, manifest | {REPLACING: old})


def finish_replacing(folder: RunFolder) -> None:
    if REPLACING in (manifest := manifest_in(folder.path)):
        move_into_place(folder, manifest)
        write_json(folder.manifest_file, manifest)


def move_into_place(folder: RunFolder, manifest: Manifest) -> None:
    """Step 3. The caller writes the manifest, which this brings up to date."""
    for name, entry in manifest.pop(REPLACING, {}).items():
        old, new = folder.path / name, folder.path / name_of_copy(name)
        if (draft := _draft_of(folder, name)).exists():
            draft.replace(old)
        if old.exists():
            old.replace(new)
        if new.exists() and (listed := parquet_entry(new))["rows"]:
            manifest["files"][name_of_copy(name)] = listed
        else:
            new.unlink(missing_ok=True)
        sync(old.parent)
        manifest.setdefault(REPLACED, {})[name] = entry


def name_of_copy(name: str) -> str:
    """part-000003, then part-000003-1, and so on, which keeps the files' order."""
    path = PurePosixPath(name)
    number, _, copies = path.stem.removeprefix("part-").partition("-")
    return str(path.with_stem(f"part-{number}-{int(copies or 0) + 1}"))


def parquet_entry(file: Path) -> dict[str, Any]:
    rows = pq.read_metadata(file).num_rows
    return {"rows": rows, "bytes": file.stat().st_size, "sha256": file_sha256(file)}


def _draft_of(folder: RunFolder, name: str) -> Path:
    return folder.journal / f"{name.replace('/', '-')}.draft"


def _write_draft(file: Path, draft: Path, change: Change) -> None:
    with (
        pq.ParquetFile(file) as old,
        pq.ParquetWriter(draft, old.schema_arrow, compression="zstd") as new,
    ):
        for group in range(old.num_row_groups):
            if len(rows := change(old.read_row_group(group, use_threads=False))):
                new.write_table(rows)
    sync(draft)
