"""Brings a mirror up to date with its run folder.

The mirror is what its manifest lists. Files go up first, the manifest follows in one write, and
only then do the files go that it no longer lists. A listed file is never written to.
"""

import uuid
from typing import Any

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.hashing import file_sha256
from rollmill.pipeline.models.policy import RECORD_FILE
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.manifest import (
    DESCRIPTION,
    MANIFEST,
    TRAINING_FOLDERS,
    DamagedRunError,
    Entry,
    Manifest,
    manifest_in,
)
from rollmill.pipeline.store.remote import Remote
from rollmill.pipeline.store.snapshot import Checksums, Snapshot
from rollmill.schemas.tables import SCHEMAS

_WRITER = ".writer"
_BEFORE_ANY_DATA = {
    own for name in (_WRITER, DESCRIPTION, MANIFEST) for own in (name, f".{name}.draft")
}


def mirrored_run(remote: Remote) -> tuple[dict[str, Any] | None, Manifest]:
    """Its description, or None where the place is free. Refuses what `--mirror` did not write."""
    description, manifest = remote.description(), remote.manifest()
    if manifest is not None and description is None:
        raise DamagedRunError(remote.url, DESCRIPTION, "is missing")
    if manifest is not None and "mirrored" in manifest:
        return description, manifest
    if others := remote.sizes().keys() - _BEFORE_ANY_DATA | ({MANIFEST} if manifest else set()):
        raise InputError(
            f"{remote.url} holds files that no mirror's manifest lists, such as {min(others)}. "
            "Nothing was changed. Choose an empty place for the mirror."
        )
    return description, {"files": {}, "mirrored": {}}


class Mirror:
    """The caller holds the folder's lock."""

    def __init__(self, folder: RunFolder, remote: Remote) -> None:
        self._folder, self.remote = folder, remote
        self._token = uuid.uuid4().hex
        self._checksums = Checksums(folder)
        self._is_claimed = False
        self._description: dict[str, Any] | None = None
        self._listed: Manifest | None = None
        """None where a failed write leaves it unknown."""
        self._uploaded: dict[str, str | None] = {}
        """The checksum of each file that lies there, listed or not, if it is known."""
        self._pushed: Snapshot | None = None

    def claim(self) -> Manifest:
        """From now on, a process that wrote to it before is turned away."""
        if self._is_claimed:
            self._require_claim()
        else:
            self._refuse_other_history(*mirrored_run(self.remote))
            self.remote.write(_WRITER, self._token)
            self._is_claimed = True
        self._description, listed = mirrored_run(self.remote)
        self._refuse_other_history(self._description, listed)
        sizes, entries = self.remote.sizes(), _entries(listed)
        self._uploaded = {
            name: self._uploaded.get(name)
            for name in sizes
            if name.partition("/")[0] in (*SCHEMAS, *TRAINING_FOLDERS)
        }
        for name, entry in entries.items():
            self._uploaded[name] = entry["sha256"] if sizes.get(name) == entry["bytes"] else None
        self._listed = listed
        return listed

    def push(self) -> bool:
        """Returns False if training removed a file meanwhile, so that another push is needed."""
        if not self._folder.is_run() or (now := Snapshot.of(self._folder)) == self._pushed:
            return True
        if now.is_empty():
            return True
        listed = self._listed or self.claim()
        if now.description != self._description:
            self._require_claim()
            self.remote.write(DESCRIPTION, now.description)
            self._description = now.description
        if not _entries(listed):  # files without any manifest would be taken for a stranger's
            self._list(listed)
        files = now.manifest["files"]
        for name, entry in files.items():
            if self._uploaded.get(name) != entry["sha256"]:
                path = self._folder.path / name
                if not path.is_file() or file_sha256(path) != entry["sha256"]:
                    raise DamagedRunError(self._folder.path, name, "is damaged or missing")
                self._upload(name, entry)
        if (policies := self._push_training(now, "policies/")) is None:
            return False
        # Checkpoints may come faster than they go up, and must not hold the rows back.
        checkpoint = self._push_training(now, "checkpoints/")
        wanted = now.manifest | {"mirrored": policies | (checkpoint or {})}
        if wanted != self._listed:
            self._list(wanted)
        for name in self._uploaded.keys() - _entries(wanted).keys():
            self._require_claim()
            self.remote.remove(name)
            del self._uploaded[name]
        self._pushed = None if checkpoint is None else now
        return checkpoint is not None

    def _push_training(self, now: Snapshot, prefix: str) -> dict[str, Entry] | None:
        entries = {}
        for name, stamp in now.training.items():
            if not name.startswith(prefix):
                continue
            try:
                entries[name] = self._checksums.of(name, stamp)
                if self._uploaded.get(name) != entries[name]["sha256"]:
                    try:
                        self._upload(name, entries[name])
                    finally:
                        self._checksums.require(name, stamp)
            except FileNotFoundError:
                self._uploaded[name] = None
                return None
        return entries

    def _upload(self, name: str, entry: Entry) -> None:
        listed = self._listed or self.claim()
        if listed["mirrored"].get(name, entry)["sha256"] != entry["sha256"]:
            # Each round's checkpoints have the same names, as has a policy that is trained again.
            gone = "checkpoints/" if name.startswith("checkpoints/") else name.rpartition("/")[0]
            rest = {n: own for n, own in listed["mirrored"].items() if not n.startswith(gone)}
            self._list(listed | {"mirrored": rest})
        self._require_claim()
        self._uploaded[name] = None
        self.remote.put(name, self._folder.path / name)
        self._uploaded[name] = entry["sha256"]

    def _list(self, manifest: Manifest) -> None:
        self._require_claim()
        self._listed = None
        self.remote.write(MANIFEST, manifest)
        self._listed = manifest

    def _require_claim(self) -> None:
        if self._token.encode() not in (self.remote.read(_WRITER) or b""):
            raise InputError(f"Another rollmill has taken over the mirror {self.remote.url}.")

    def _refuse_other_history(self, description: dict[str, Any] | None, theirs: Manifest) -> None:
        if description is None:
            return
        folder, url = self._folder, self.remote.url
        if not folder.is_run() or description["run_id"] != folder.description()["run_id"]:
            raise InputError(f"{url} mirrors another run, and was not changed. Choose a new place.")
        ours = manifest_in(folder.path)
        known = ours.get("set_aside", {}) | ours["files"]
        records = {n: own for n, own in theirs["mirrored"].items() if n.endswith(RECORD_FILE)}
        for name, entry in (theirs["files"] | records).items():
            own = {known.get(name, {}).get("sha256")}
            if name in records and (folder.path / name).is_file():
                own.add(file_sha256(folder.path / name))
            if entry["sha256"] not in own:
                how = "is ahead of" if own == {None} else "has diverged from"
                raise InputError(
                    f"The mirror {url} {how} {folder.path}, at {name}, and was not changed. To go "
                    "on from the mirror, give a new --out; from this folder, a new --mirror."
                )


def _entries(manifest: Manifest) -> dict[str, Entry]:
    return manifest["files"] | manifest["mirrored"]
