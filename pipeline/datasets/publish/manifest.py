"""The list of the files that rollmill published, by which it knows them from anyone else's."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from rollmill.pipeline.durable import write_json
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.hashing import file_sha256
from rollmill.pipeline.store.sampled import REMOVED
from rollmill.schemas.tables import SCHEMAS

MANIFEST = "manifest.json"
_DATA_FOLDERS = (*SCHEMAS, "sft", "dpo", REMOVED)


def names_in(folder: Path) -> list[str]:
    files = (path for path in folder.rglob("*") if not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in files)


def write_manifest(draft: Path) -> None:
    """`files` is as in any run folder; `published` has the others."""
    manifest: dict[str, dict[str, Any]] = {"files": {}, "published": {}}
    for name in names_in(draft):
        path = draft / name
        rows = {"rows": pq.read_metadata(path).num_rows} if path.suffix == ".parquet" else {}
        section = "files" if name.partition("/")[0] in SCHEMAS else "published"
        manifest[section][name] = rows | {"bytes": path.stat().st_size, "sha256": file_sha256(path)}
    write_json(draft / MANIFEST, manifest)


def published_names(manifest: bytes) -> set[str]:
    """None, if this is the manifest of a run or of something else."""
    try:
        content = json.loads(manifest)
        return {MANIFEST, *content["files"], *content["published"]}
    except (ValueError, KeyError, TypeError):
        return set()


def stale_names(
    place: str, present: Collection[str], ours: Collection[str], new: Collection[str]
) -> list[str]:
    """Refuses where another's file would be replaced, or be read as part of the dataset."""
    for name in sorted(set(present) - set(ours)):
        if name in new or (name.endswith(".parquet") and name.partition("/")[0] in _DATA_FOLDERS):
            fate = "be replaced" if name in new else "be read as part of the dataset"
            raise InputError(
                f"{place} has a file {name} that `rollmill publish` did not put there, and it "
                f"would {fate}. Nothing was changed. Move it, or publish to another place."
            )
    return sorted(set(present).intersection(ours).difference(new))
