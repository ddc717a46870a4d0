"""Compares a run's policies with the hashes of their weights, which their ids are made of."""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollmill.pipeline.durable import read_json
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.models.policy import (
    OPTIMIZER_FILE,
    RECORD_FILE,
    Policy,
    base_model_of,
    weights_hash,
)
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.manifest import DamagedRunError

_QUICKLY_HASHED_BYTES = 1 << 30


def versions_in(folder: RunFolder) -> list[int]:
    names = (path.name for path in folder.policies.glob("[0-9]*"))
    return sorted(int(name) for name in names if name.isdecimal())


def policy_faults(
    folder: RunFolder, description: dict[str, Any], at_least: int = 0
) -> Iterator[tuple[str, str]]:
    """A file or a policy's folder, and its fault. `at_least` is a version that the run has had."""
    newest = max([at_least, *versions_in(folder)])
    for version in range(0 if description.get("adapter_hash") else 1, newest + 1):
        # Twice, since a live run may be removing these weights.
        if _fault(folder, description, version) and (found := _fault(folder, description, version)):
            yield found
    for step in folder.checkpoints.glob("step-*"):
        broken = [path for path in step.glob("*.pt") if not _is_sound_archive(path)]
        if broken and broken[0].exists():
            yield "checkpoints", f"has a damaged file, {step.name}/{broken[0].name}"


def refuse_damaged_policy(folder: RunFolder) -> None:
    """The one that a resumed run goes on from, unless hashing it would hold up the start."""
    if versions := versions_in(folder):
        size = sum(path.stat().st_size for path in folder.policy(versions[-1]).glob("*"))
        if size <= _QUICKLY_HASHED_BYTES and (
            found := _fault(folder, folder.description(), versions[-1])
        ):
            raise DamagedRunError(folder.path, *found)


def _fault(folder: RunFolder, description: dict[str, Any], version: int) -> tuple[str, str] | None:
    policy = folder.policy(version)
    name = policy.relative_to(folder.path).as_posix()
    if not policy.is_dir():
        return name, "is missing"
    try:
        wanted = read_json(policy / RECORD_FILE)["policy_id"] if version else None
    except (InputError, KeyError):
        return name, f"has no readable {RECORD_FILE}"
    if not any(policy.glob("*.safetensors")):
        is_needed = version in (0, versions_in(folder)[-1])
        return (name, "has no weights") if is_needed else None
    try:
        base_model_of(policy)
        if version:
            is_same = Policy.of(version, description["model_revision"], policy).policy_id == wanted
        else:
            is_same = weights_hash(policy) == description["adapter_hash"]
    except (InputError, OSError):
        return name, "has a config or weights that cannot be read"
    if not is_same:
        return name, "has other weights than were saved"
    optimizer = policy / OPTIMIZER_FILE
    if optimizer.exists() and not _is_sound_archive(optimizer):
        return f"{name}/{optimizer.name}", "is damaged"
    return None


def _is_sound_archive(path: Path) -> bool:
    """torch saves a zip file, with a CRC for each tensor."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (OSError, ValueError, EOFError, NotImplementedError, RuntimeError, zipfile.BadZipFile):
        return False
