"""Makes a run folder from its mirror. Until it is whole, its run.json says so."""

import shutil
from pathlib import Path
from typing import Any

from rollmill.pipeline.durable import write_json
from rollmill.pipeline.hashing import file_sha256
from rollmill.pipeline.progress import Progress
from rollmill.pipeline.store.folder import RESTORING, RunFolder
from rollmill.pipeline.store.manifest import DamagedRunError, Entry, Manifest
from rollmill.pipeline.store.remote import Remote


def restore(
    folder: RunFolder, remote: Remote, description: dict[str, Any], manifest: Manifest
) -> list[str]:
    """Gives the sealed files of which the mirror has no good copy, for a repair to deal with."""
    write_json(folder.description_file, description | {RESTORING: remote.url})
    write_json(folder.manifest_file, {k: own for k, own in manifest.items() if k != "mirrored"})
    shutil.rmtree(folder.checkpoints, ignore_errors=True)  # an earlier try's may be outdated
    entries, lost = manifest["files"] | manifest["mirrored"], []
    with Progress(f"Restoring from {remote.url}", len(entries), "files") as progress:
        for done, (name, entry) in enumerate(entries.items(), 1):
            if not (
                _is_there(folder.path / name, entry)
                or remote.fetch(name, entry, folder.path / name)
            ):
                lost.append(name)
            progress.update(done)
    if lost and remote.manifest() != manifest:
        raise DamagedRunError(remote.url, lost[0], "went meanwhile, as its run is still going on")
    if any(name.startswith("checkpoints/") for name in lost):
        shutil.rmtree(folder.checkpoints, ignore_errors=True)
    write_json(folder.description_file, description)
    return [name for name in lost if not name.startswith("checkpoints/")]


def _is_there(path: Path, entry: Entry) -> bool:
    return path.is_file() and file_sha256(path) == entry["sha256"]
