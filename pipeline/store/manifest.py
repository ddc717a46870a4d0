"""manifest.json, and the quick look at its files that every command takes before it reads them.

`files` has each sealed file, and `set_aside` those that a repair took out, whose names are never
used again. A mirror's manifest also has `mirrored`, its policies and checkpoints.
A migrated file's entry has its other `versions`, which hold the same rows and are as valid.
`replacing` and `replaced` have the files that give way to changed copies: see replacing.py.
"""

import hashlib
import json
import shlex
import time
from collections.abc import Collection
from pathlib import Path
from typing import IO, Any

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.hashing import file_sha256
from rollmill.schemas.tables import SCHEMAS

MANIFEST = "manifest.json"
DESCRIPTION = "run.json"
REPLACING, REPLACED = "replacing", "replaced"
TRAINING_FOLDERS = ("policies", "checkpoints")
_QUICKLY_HASHED_BYTES = 128 << 20
_REPLACING_TAKES_S = 10

Entry = dict[str, Any]
Manifest = dict[str, dict[str, Entry]]


class DamagedRunError(InputError):
    def __init__(self, run: Path | str, name: str, fault: str) -> None:
        super().__init__(
            f"Cannot read {run}: {name} {fault}. `rollmill check {shlex.quote(str(run))}` lists "
            "the damage, and says what --repair can do."
        )
        self.fault = fault


def parse_manifest(content: bytes, run: Path | str) -> Manifest:
    """Its names become paths, so none may lead out of the run."""
    try:
        manifest: Manifest = json.loads(content)
        is_valid = (
            _is_listing(manifest["files"], SCHEMAS)
            and all(_is_listing(manifest.get(key, {}), SCHEMAS) for key in (REPLACING, REPLACED))
            and _is_listing(manifest.get("mirrored", {}), TRAINING_FOLDERS)
            and _is_listing(manifest.get("published", {}), None)
            and all(isinstance(own, dict) for own in manifest.get("set_aside", {}).values())
        )
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        is_valid = False
    if not is_valid:
        raise DamagedRunError(run, MANIFEST, "is damaged")
    return manifest


def manifest_in(run: Path) -> Manifest:
    try:
        return parse_manifest((run / MANIFEST).read_bytes(), run)
    except FileNotFoundError:
        return {"files": {}}
    except OSError as error:
        raise DamagedRunError(run, MANIFEST, f"cannot be read ({error.strerror})") from error


def manifest_entry(stream: IO[bytes]) -> Entry:
    digest, size = hashlib.sha256(), 0
    while block := stream.read(8 << 20):
        digest.update(block)
        size += len(block)
    return {"bytes": size, "sha256": digest.hexdigest()}


def checksums(entry: Entry) -> set[str]:
    return {own["sha256"] for own in _versions(entry)}


def sizes_of(entry: Entry) -> set[int]:
    return {own["bytes"] for own in _versions(entry)}


def with_versions_of(entry: Entry, other: Entry) -> Entry:
    """Both are entries of one file."""
    sizes = {own["sha256"]: own["bytes"] for own in (*_versions(entry), *_versions(other))}
    del sizes[entry["sha256"]]
    return entry | {"versions": [{"bytes": size, "sha256": own} for own, size in sizes.items()]}


def _versions(entry: Entry) -> list[Entry]:
    return [entry, *entry.get("versions", [])]


def former_files(manifest: Manifest) -> dict[str, Entry]:
    """Those that the run has had, and has no more."""
    keys = ("set_aside", REPLACED, REPLACING)
    return {name: entry for key in keys for name, entry in manifest.get(key, {}).items()}


def refuse_half_replaced(run: Path) -> None:
    """For that moment, the groups that have grown are in no file."""
    deadline = time.monotonic() + _REPLACING_TAKES_S
    while REPLACING in manifest_in(run):
        if time.monotonic() > deadline:
            raise InputError(
                f"{run} was killed while it replaced a file. Nothing is lost: repeat its command."
            )
        time.sleep(0.05)


def refuse_wrong_size(run: Path | str, name: str, entry: Entry, size: int | None) -> None:
    if size not in sizes_of(entry):
        raise DamagedRunError(run, name, "is missing" if size is None else "is damaged")


def refuse_damaged(run: Path, *, thorough: bool = False) -> None:
    """Every file's size, and the checksums of those last written to, as far as that is quick."""
    files = manifest_in(run)["files"]
    try:
        _refuse_mismatch(run, files, thorough=thorough)
    except DamagedRunError:
        now = manifest_in(run)["files"]
        if all(now.get(name) == entry for name, entry in files.items()):
            raise
        refuse_damaged(run, thorough=thorough)  # its files are being migrated or replaced


def _refuse_mismatch(run: Path, files: dict[str, Entry], *, thorough: bool) -> None:
    written = {}
    try:
        for name, entry in files.items():
            status = (run / name).stat() if (run / name).is_file() else None
            refuse_wrong_size(run, name, entry, status.st_size if status else None)
            written[name] = status.st_mtime_ns if status else 0
        left = _QUICKLY_HASHED_BYTES
        for name in sorted(files, key=written.__getitem__, reverse=True):
            if (left := left - files[name]["bytes"]) < 0 and not thorough:
                break
            if file_sha256(run / name) not in checksums(files[name]):
                raise DamagedRunError(run, name, "is damaged")
    except OSError as error:
        raise DamagedRunError(run, name, f"cannot be read ({error.strerror})") from error


def _is_listing(listing: dict[str, Entry], folders: Collection[str] | None) -> bool:
    return all(
        (folders is None or name.partition("/")[0] in folders)
        and not {"", ".", ".."}.intersection(name.split("/"))
        and "\0" not in name
        and all(isinstance(own["bytes"], int) for own in _versions(entry))
        and all(isinstance(own["sha256"], str) for own in _versions(entry))
        for name, entry in listing.items()
    )
