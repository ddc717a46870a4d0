"""File operations that a crash or a power cut leaves either done or not done."""

import errno
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rollmill.pipeline.errors import InputError, RollmillError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def full_disk_explained(folder: Path | None = None) -> Iterator[None]:
    """`folder` is the run that is being written, if there is one."""
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        place = error.filename or folder
        advice = " What was stored is safe: free some room, and the same command resumes."
        raise RollmillError(
            f"Cannot write{f' to {place}' * bool(place)}: {os.strerror(error.errno)}."
            + advice * bool(folder)
        ) from error


def sync(path: Path) -> None:
    """Forces a file, or a folder's list of names, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(draft: Path, final: Path) -> None:
    """Moves a finished file or folder into place."""
    for path in [*draft.rglob("*"), draft] if draft.is_dir() else [draft]:
        sync(path)
    final.parent.mkdir(parents=True, exist_ok=True)
    draft.replace(final)
    sync(final.parent)


def remove(folder: Path) -> None:
    """Out of sight first, so that no reader finds half of it."""
    hidden = folder.with_name(f".{folder.name}.removed")
    shutil.rmtree(hidden, ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.replace(hidden))


def write_json(path: Path, content: object) -> None:
    draft = path.with_name(f".{path.name}.draft")
    try:
        draft.write_text(json.dumps(content, indent=2) + "\n")
    except OSError:
        with suppress(OSError):
            draft.unlink()
        raise
    publish(draft, path)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"Cannot read {path}: it does not hold a JSON object.")
    return content
