"""Keeps a copy of a run folder at a URL, and restores the folder from it.

The mirror is what its manifest lists. Files go up first, the manifest follows in one write, and
only then do the files go that it no longer lists. A listed file is written to only when it is
migrated, and the manifest then has both its checksums.
"""

import logging
import shutil
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollmill.pipeline.durable import write_json
from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.hashing import file_sha256
from rollmill.pipeline.models.policy import RECORD_FILE
from rollmill.pipeline.progress import Progress
from rollmill.pipeline.store.folder import RESTORING, RunFolder
from rollmill.pipeline.store.formats import as_migrating, is_migrated
from rollmill.pipeline.store.manifest import (
    DESCRIPTION,
    MANIFEST,
    REPLACING,
    TRAINING_FOLDERS,
    DamagedRunError,
    Entry,
    Manifest,
    checksums,
    former_files,
    manifest_entry,
    manifest_in,
    with_versions_of,
)
from rollmill.pipeline.store.remote import Remote, RemoteError
from rollmill.schemas.tables import SCHEMAS

log = logging.getLogger(__name__)

_Stamp = tuple[int, int, int]
_WRITER = ".writer"
_BEFORE_ANY_DATA = {
    own for name in (_WRITER, DESCRIPTION, MANIFEST) for own in (name, f".{name}.draft")
}
POLL_S = 2.0
RETRY_AT_END_S = 120.0
"""For a store that keeps failing when the work is done."""
_WAIT_WHEN_STOPPED_S = 8.0


def read_mirror(remote: Remote) -> tuple[dict[str, Any] | None, Manifest]:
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


@contextmanager
def keep_mirrored(folder: RunFolder, remote: Remote, *, is_proven: bool) -> Iterator[None]:
    """Uploads in the background, and waits for the mirror when the block ends.

    `is_proven`: the run has used this mirror before, so a failure now is not a typing error.
    """
    mirror = Mirror(folder, remote)
    try:
        mirror.claim()
    except RemoteError:
        if not is_proven:
            raise
    uploader = _Uploader(mirror)
    try:
        yield
    except BaseException as stop:
        if lag := uploader.finish(None if isinstance(stop, Exception) else _WAIT_WHEN_STOPPED_S):
            log.warning("%s", lag)
        raise
    if lag := uploader.finish(None):
        raise RollmillError(lag)


def restore(
    folder: RunFolder, remote: Remote, description: dict[str, Any], manifest: Manifest
) -> list[str]:
    """Fills the folder from its mirror. Until it is whole, its run.json says so.

    Returns the sealed files of which the mirror has no good copy, for a repair to deal with.
    """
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


@dataclass(frozen=True)
class _Snapshot:
    """What a run folder holds at one moment, while its writer and its trainer go on."""

    description: dict[str, Any]
    manifest: Manifest
    training: dict[str, _Stamp]
    """The files of the policies, and of the newest checkpoint."""

    @classmethod
    def of(cls, folder: RunFolder) -> "_Snapshot":
        """A policy needs the rows before it, and a finished round its policy."""
        while True:
            try:
                training = _training_files(folder)
                taken = cls(folder.description(), manifest_in(folder.path), training)
                if training == _training_files(folder):
                    return taken
            except FileNotFoundError:
                if not folder.is_run():
                    raise

    def is_empty(self) -> bool:
        """Such a run is undone if it fails, so it must leave nothing in a mirror."""
        trained = any(not name.startswith("policies/0000/") for name in self.training)
        return not (self.manifest["files"] or self.manifest.get("set_aside") or trained)


class _Checksums:
    """Each version of a file is read once."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._known: dict[str, tuple[_Stamp, Entry]] = {}

    def of(self, name: str, stamp: _Stamp) -> Entry:
        if name not in self._known or self._known[name][0] != stamp:
            with (self._folder.path / name).open("rb") as file:
                entry = manifest_entry(file)
            self.require(name, stamp)
            self._known[name] = stamp, entry
        return self._known[name][1]

    def require(self, name: str, stamp: _Stamp) -> None:
        if _stamp(self._folder.path / name) != stamp:
            raise FileNotFoundError(f"{name} was replaced")


class Mirror:
    """The caller holds the folder's lock."""

    def __init__(self, folder: RunFolder, remote: Remote) -> None:
        self._folder, self.remote = folder, remote
        self._token = uuid.uuid4().hex
        self._checksums = _Checksums(folder)
        self._is_claimed = False
        self._description: dict[str, Any] | None = None
        self._listed: Manifest | None = None
        """None where a failed write leaves it unknown."""
        self._uploaded: dict[str, str | None] = {}
        """The checksum of each file that lies there, listed or not, if it is known."""
        self._pushed: _Snapshot | None = None

    def claim(self) -> Manifest:
        """From now on, a process that wrote to it before is turned away."""
        if self._is_claimed:
            self._require_claim()
        else:
            self._refuse_other_history(*read_mirror(self.remote))
            self.remote.write(_WRITER, self._token)
            self._is_claimed = True
        self._description, listed = read_mirror(self.remote)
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
        """Returns False if the run removed a file meanwhile, so that another push is needed."""
        if not self._folder.is_run() or (now := _Snapshot.of(self._folder)) == self._pushed:
            return True
        if REPLACING in now.manifest:
            return False
        if now.is_empty() or not is_migrated(now.description):
            return True
        listed = self._listed or self.claim()
        has_older_files = self._description is not None and not is_migrated(self._description)
        self._describe(as_migrating(now.description) if has_older_files else now.description)
        if not _entries(listed):  # files without any manifest would be taken for a stranger's
            self._list(listed)
        files = now.manifest["files"]
        if replaced := {
            name: with_versions_of(entry, files[name])
            for name, entry in listed["files"].items()
            if name in files and files[name]["sha256"] not in checksums(entry)
        }:
            self._list(listed | {"files": listed["files"] | replaced})
        for name, entry in files.items():
            if self._uploaded.get(name) != entry["sha256"]:
                try:
                    self._upload_sealed(name, entry)
                except (DamagedRunError, RemoteError, FileNotFoundError):
                    if not self._is_replaced(name):
                        raise
                if self._is_replaced(name):  # what went up may be its copy
                    self._uploaded[name] = None
                    return False
        if (policies := self._push_training(now, "policies/")) is None:
            return False
        # Checkpoints may come faster than they go up, and must not hold the rows back.
        checkpoint = self._push_training(now, "checkpoints/")
        wanted = now.manifest | {"mirrored": policies | (checkpoint or {})}
        if wanted != self._listed:
            self._list(wanted)
        self._describe(now.description)
        for name in self._uploaded.keys() - _entries(wanted).keys():
            self._require_claim()
            self.remote.remove(name)
            del self._uploaded[name]
        self._pushed = None if checkpoint is None else now
        return checkpoint is not None

    def is_half_replaced(self) -> bool:
        return REPLACING in manifest_in(self._folder.path)

    def _upload_sealed(self, name: str, entry: Entry) -> None:
        path = self._folder.path / name
        if not path.is_file() or file_sha256(path) != entry["sha256"]:
            raise DamagedRunError(self._folder.path, name, "is damaged or missing")
        self._upload(name, entry)

    def _is_replaced(self, name: str) -> bool:
        return name in former_files(manifest_in(self._folder.path))

    def _describe(self, description: dict[str, Any]) -> None:
        if description != self._description:
            self._require_claim()
            self.remote.write(DESCRIPTION, description)
            self._description = description

    def _push_training(self, now: _Snapshot, prefix: str) -> dict[str, Entry] | None:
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
        known = former_files(ours) | ours["files"]
        records = {n: own for n, own in theirs["mirrored"].items() if n.endswith(RECORD_FILE)}
        for name, entry in (theirs["files"] | records).items():
            own = checksums(known[name]) if known.get(name) else set()
            if name in records and (folder.path / name).is_file():
                own.add(file_sha256(folder.path / name))
            if own.isdisjoint(checksums(entry)):
                how = "has diverged from" if own else "is ahead of"
                raise InputError(
                    f"The mirror {url} {how} {folder.path}, at {name}, and was not changed. To go "
                    "on from the mirror, give a new --out; from this folder, a new --mirror."
                )


class _Uploader:
    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror
        self._ending, self._abandoned = threading.Event(), threading.Event()
        self._ended_at = 0.0
        self._failure: Exception | None = None
        self._is_in_sync = False
        # A daemon, so that a store that hangs cannot keep a stopped process alive.
        self._thread = threading.Thread(target=self._work, name="mirror", daemon=True)
        self._thread.start()

    def finish(self, timeout_s: float | None) -> str | None:
        """Says why the mirror is behind, if it is."""
        self._ended_at = time.monotonic()
        self._ending.set()
        try:
            self._thread.join(1)
            if self._thread.is_alive():
                log.info("Waiting for the mirror %s", self._mirror.remote.url)
                self._thread.join(timeout_s)
        finally:
            self._abandoned.set()
        if self._is_in_sync:
            return None
        return (
            f"The mirror is behind. {self._failure or 'Its upload was cut short.'} The run's "
            "folder has everything, and the same command uploads the rest."
        )

    def _work(self) -> None:
        while not self._abandoned.is_set():
            is_last = self._ending.is_set()
            try:
                is_in_sync = self._mirror.push()
            except RemoteError as error:
                if self._failure is None:
                    log.warning("%s The run goes on, and the mirror is tried again.", error)
                self._failure = error
                if is_last and time.monotonic() - self._ended_at >= RETRY_AT_END_S:
                    return
            except Exception as error:
                log.warning("The run is no longer mirrored. %s", error)
                self._failure = error
                return
            else:
                if self._failure is not None:
                    log.info("The mirror answers again.")
                self._failure = None
                if is_last and (is_in_sync or self._mirror.is_half_replaced()):
                    self._is_in_sync = is_in_sync
                    return
            (self._abandoned if is_last else self._ending).wait(POLL_S)


def _is_there(path: Path, entry: Entry) -> bool:
    return path.is_file() and file_sha256(path) in checksums(entry)


def _training_files(folder: RunFolder) -> dict[str, _Stamp]:
    paths = list(folder.policies.glob("[0-9]*/*"))
    if steps := sorted(folder.checkpoints.glob("step-*")):
        paths += [*steps[-1].iterdir(), *folder.checkpoints.glob("[!.]*")]
    # A link could lead to any file of the user's.
    files = (path for path in paths if path.is_file() and not path.is_symlink())
    return {path.relative_to(folder.path).as_posix(): _stamp(path) for path in sorted(files)}


def _stamp(path: Path) -> _Stamp:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _entries(manifest: Manifest) -> dict[str, Entry]:
    return manifest["files"] | manifest["mirrored"]
