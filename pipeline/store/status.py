"""How a folder's last command ended. Its lock file says so, which no mirror or dataset copies."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal, NamedTuple, get_args

from rollmill.pipeline.errors import RollmillError, StoppedShortError
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.journal import segment_numbers
from rollmill.pipeline.store.lock import LOCK_FILE
from rollmill.pipeline.store.policies import saved_policies

State = Literal["running", "finished", "stopped", "failed", "damaged"]


class Status(NamedTuple):
    state: State
    note: str = ""


# What stays in the file if the command gets no chance to say more.
_KILLED = Status("stopped", "It was killed.")


def recorded_status(folder: RunFolder) -> Status | None:
    with suppress(OSError, ValueError, TypeError, RecursionError):
        status = Status(**json.loads((folder.path / LOCK_FILE).read_bytes()))
        if status.state in get_args(State) and isinstance(status.note, str):
            return status
    return None


def record_shortfall(folder: RunFolder, why: str | None) -> None:
    """Under the lock, for work that ends in good order but is not complete."""
    if why:
        _record(folder, Status("stopped", why))


@contextmanager
def status_recorded(folder: RunFolder) -> Iterator[None]:
    """Under the lock. A start that is refused, or fails before it stores anything, leaves none."""
    earlier, stored = recorded_status(folder), _stored(folder)
    _record(folder, _KILLED)
    try:
        yield
    except BaseException as error:
        _record(folder, earlier if _stored(folder) == stored else _ended_by(error))
        raise
    if recorded_status(folder) == _KILLED:
        _record(folder, Status("finished"))


def _ended_by(error: BaseException) -> Status:
    if not isinstance(error, Exception):
        return Status("stopped", "It was interrupted.")
    # Only our own messages are known to hold no key.
    note = str(error) if isinstance(error, RollmillError) else type(error).__name__
    return Status("stopped" if isinstance(error, StoppedShortError) else "failed", note)


def _stored(folder: RunFolder) -> object:
    with suppress(OSError):
        sealed = folder.manifest_file.exists() and folder.manifest_file.stat().st_size
        return folder.is_run(), sealed, segment_numbers(folder.journal), saved_policies(folder)
    return None


def _record(folder: RunFolder, status: Status | None) -> None:
    """In place, since the lock is on this very file. A full disk must not hide the real error."""
    with suppress(OSError):
        (folder.path / LOCK_FILE).write_text(json.dumps(status._asdict()) if status else "")
