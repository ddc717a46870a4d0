"""One process at a time writes a run folder. The kernel frees the lock when its holder dies."""

import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from rollmill.pipeline.durable import full_disk_explained
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.processes.forks import not_inherited_by_forks
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.journal import segment_numbers
from rollmill.pipeline.store.policies import saved_policies

LOCK_FILE = ".lock"
_OUTLASTS_A_LOOK_S = 0.2
_QUICKLY_REDONE_BYTES = 1 << 18  # of the log-probabilities that precede a training


def refuse_foreign(folder: RunFolder) -> None:
    """A run may only start in an empty folder, or in what a failed start left behind."""
    if folder.path.exists() and not folder.path.is_dir():
        raise InputError(f"--out {folder.path} is a file, and a run is a folder.")
    if folder.path.is_dir() and not folder.is_run():
        names = {path.name for path in folder.path.iterdir()} - {"lost+found", ".DS_Store"}
        ours = (
            {LOCK_FILE, "logs", folder.imports.name, ".run.json.draft"}
            if LOCK_FILE in names
            else set()
        )
        if names - ours:
            raise InputError(
                f"--out {folder.path} holds files that are not a run, such as "
                f"{min(names - ours)}. Choose a new or empty folder."
            )


@contextmanager
def locked(folder: RunFolder) -> Iterator[None]:
    """A new run that fails before it stores anything is undone, so that a fixed command works."""
    refuse_foreign(folder)
    folder_is_new = not folder.path.exists()
    with exclusive(folder.path):
        run_is_new = not folder.is_run()
        try:
            with full_disk_explained(folder.path):
                yield
        except BaseException:
            if run_is_new and not _has_data(folder):
                _undo(folder, remove_folder=folder_is_new)
            raise


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = not_inherited_by_forks((folder / LOCK_FILE).open("a"))
    except OSError as error:
        raise InputError(f"Cannot write to --out {folder}: {error.strerror}.") from error
    with lock:
        if not _takes(lock):
            time.sleep(_OUTLASTS_A_LOOK_S)  # `is_locked` holds it for a moment
            if not _takes(lock):
                raise InputError(f"Another rollmill is working in {folder}.")
        yield


def is_locked(folder: RunFolder) -> bool:
    with suppress(OSError), (folder.path / LOCK_FILE).open("rb") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _takes(lock: IO[str]) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # A failed start may have removed this file meanwhile, and a lock on it would bar no one.
        return os.path.samestat(os.fstat(lock.fileno()), Path(lock.name).stat())
    except (BlockingIOError, FileNotFoundError):
        return False


def _has_data(folder: RunFolder) -> bool:
    journalled = segment_numbers(folder.journal)
    computed = sum(path.stat().st_size for path in folder.checkpoints.glob("*"))
    trained = computed > _QUICKLY_REDONE_BYTES or any(folder.checkpoints.glob("step-*"))
    is_recorded = folder.manifest_file.exists() or folder.batches.exists()
    return bool(is_recorded or journalled or trained or saved_policies(folder))


def _undo(folder: RunFolder, *, remove_folder: bool) -> None:
    for part in (folder.imports, folder.policies, folder.checkpoints, folder.journal):
        shutil.rmtree(part, ignore_errors=True)
    folder.description_file.unlink(missing_ok=True)
    if not folder.logs.exists():  # a server's log is what explains the failure
        (folder.path / LOCK_FILE).unlink()
        if remove_folder:
            with suppress(OSError):
                folder.path.rmdir()
