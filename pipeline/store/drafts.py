"""A run that is made in one go: in a hidden folder beside its place, and moved there when whole."""

import fcntl
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from rollmill.pipeline.durable import publish
from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.store.folder import RunFolder


@dataclass(frozen=True)
class Draft:
    run: RunFolder
    scratch: Path
    final: Path

    def publish(self) -> None:
        publish(self.run.path, self.final)


@contextmanager
def drafted(out: RunFolder) -> Iterator[Draft]:
    """`out` may hold a run, which the caller compares with its own. It is never written to."""
    final = out.path.resolve()
    if not out.is_run():
        _refuse_occupied(final)
    work = final.with_name(f".{final.name}.draft")
    try:
        work.mkdir(parents=True, exist_ok=True)
        lock = (work / "lock").open("a")
    except OSError as error:
        raise InputError(f"Cannot write to --out {out.path}: {error.strerror}.") from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another rollmill is working on {out.path}.") from None
        draft = Draft(RunFolder(work / "run"), work / "scratch", final)
        try:
            for folder in (draft.run.path, draft.scratch):
                shutil.rmtree(folder, ignore_errors=True)  # what a killed process left
                folder.mkdir()
            yield draft
        except OSError as error:
            raise RollmillError(f"Cannot write to {out.path}: {error}") from error
        finally:
            shutil.rmtree(work, ignore_errors=True)


def _refuse_occupied(path: Path) -> None:
    if path.exists() and not path.is_dir():
        raise InputError(f"--out {path} is a file, and a run is a folder.")
    if path.is_dir() and (names := sorted(own.name for own in path.iterdir())):
        raise InputError(
            f"--out {path} holds files that are not a run, such as {names[0]}. "
            "Choose a new or empty folder."
        )
    if path.is_mount() or path == Path.cwd():
        raise InputError(f"--out {path} is in use and cannot be replaced. Name a folder inside it.")
