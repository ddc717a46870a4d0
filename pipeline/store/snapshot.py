"""What a run folder holds at one moment, while its writer and its trainer go on."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.manifest import Entry, Manifest, entry_of, manifest_in

Stamp = tuple[int, int, int]


@dataclass(frozen=True)
class Snapshot:
    description: dict[str, Any]
    manifest: Manifest
    training: dict[str, Stamp]
    """The files of the policies, and of the newest checkpoint."""

    @classmethod
    def of(cls, folder: RunFolder) -> "Snapshot":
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


class Checksums:
    """Each version of a file is read once."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._known: dict[str, tuple[Stamp, Entry]] = {}

    def of(self, name: str, stamp: Stamp) -> Entry:
        if name not in self._known or self._known[name][0] != stamp:
            with (self._folder.path / name).open("rb") as file:
                entry = entry_of(file)
            self.require(name, stamp)
            self._known[name] = stamp, entry
        return self._known[name][1]

    def require(self, name: str, stamp: Stamp) -> None:
        if _stamp(self._folder.path / name) != stamp:
            raise FileNotFoundError(f"{name} was replaced")


def _training_files(folder: RunFolder) -> dict[str, Stamp]:
    paths = list(folder.policies.glob("[0-9]*/*"))
    if steps := sorted(folder.checkpoints.glob("step-*")):
        paths += [*steps[-1].iterdir(), *folder.checkpoints.glob("[!.]*")]
    # A link could lead to any file of the user's.
    files = (path for path in paths if path.is_file() and not path.is_symlink())
    return {path.relative_to(folder.path).as_posix(): _stamp(path) for path in sorted(files)}


def _stamp(path: Path) -> Stamp:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
