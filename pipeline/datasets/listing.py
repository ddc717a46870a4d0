"""`rollmill runs`: finds the runs under a folder, and reads each one's state, size and cost."""

import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import duckdb

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.paths import expanded
from rollmill.pipeline.recipe.files import Tree, lookup
from rollmill.pipeline.rollouts.budget import spent_so_far
from rollmill.pipeline.store.folder import RESTORING, RunFolder
from rollmill.pipeline.store.journal import has_unsealed_rows
from rollmill.pipeline.store.lock import LOCK_FILE, is_locked
from rollmill.pipeline.store.manifest import DESCRIPTION, DamagedRunError, refuse_damaged
from rollmill.pipeline.store.status import State, Status, recorded_status
from rollmill.pipeline.store.views import connect, interruptible

log = logging.getLogger(__name__)

_COUNTS = """
SELECT count(*), count(*) FILTER (kept), (SELECT count(*) FROM evals) FROM rollouts
"""
# Each of these commands writes its stage's metrics last.
_HAS_ENDED = """
SELECT count(*) FROM metrics WHERE CASE $command
    WHEN 'run' THEN stage = 'round' AND name = 'finished' AND round >= $rounds
    ELSE stage = $command
END
"""


@dataclass
class ListedRun:
    """None stands for what could not be read."""

    path: str
    state: State = "damaged"
    note: str = ""
    command: str | None = None
    recipe: str | None = None
    model: str | None = None
    rollouts: int | None = None
    kept: int | None = None
    evals: int | None = None
    bytes: int = 0
    tokens: int | None = None
    dollars: float | None = None
    hours: float | None = None
    updated_at: str = ""


def list_runs(folder: str) -> list[ListedRun]:
    """The most recently written comes last."""
    if not (root := expanded(folder).absolute()).is_dir():
        raise InputError(f"There is no folder {folder}. Name the one that holds your runs.")
    return sorted(map(_listed, _find(root)), key=lambda run: (run.updated_at, run.path))


def _find(root: Path) -> Iterator[RunFolder]:
    """A link is listed if it is a run, and is not searched."""
    if _is_ours(root):
        yield RunFolder(root)
        return
    try:
        inner = sorted(own for own in root.iterdir() if os.path.isdir(own))  # noqa: PTH112
    except OSError as error:
        log.warning("Cannot look into %s: %s.", root, error.strerror)
        return
    for path in inner:
        if not path.name.startswith(".") and (not path.is_symlink() or _is_ours(path)):
            yield from _find(path)


def _is_ours(path: Path) -> bool:
    """Other programs write a run.json too, and a run may have lost its own."""
    folder = RunFolder(path)
    with suppress(OSError):
        has_data = folder.manifest_file.exists() and (folder.journal.is_dir() or folder.is_run())
        if has_data or (folder.is_run() and (path / LOCK_FILE).exists()):
            return True
        return b'"format_version"' in folder.description_file.read_bytes()
    return False


def _listed(folder: RunFolder) -> ListedRun:
    run = ListedRun(str(folder.path))
    run.bytes, written = _size_and_time(folder.path)
    run.updated_at = datetime.fromtimestamp(written, UTC).isoformat(timespec="seconds")
    was_running = is_locked(folder)
    try:
        run.state, run.note = _read(folder, run)
    except DamagedRunError as error:
        run.note = str(error).removeprefix(f"Cannot read {folder.path}: ")
    except Exception as error:  # each of the readers has its own kinds
        run.note = str(error) or type(error).__name__
    if was_running or is_locked(folder):  # its files may have changed under our hands
        run.state, run.note = "running", ""
    return run


def _read(folder: RunFolder, run: ListedRun) -> Status:
    """Fills in `run` as far as it gets."""
    if not folder.is_run():
        raise DamagedRunError(folder.path, DESCRIPTION, "is missing")
    description = folder.description()
    run.command, run.recipe = str(description["command"]), str(description.get("recipe_name") or "")
    run.model = str(lookup(description, "recipe.policy.model") or "")
    if RESTORING in description:
        return Status("stopped", "It is only partly restored from its mirror.")
    refuse_damaged(folder.path)
    with connect(folder) as database, interruptible(database):
        [(run.rollouts, run.kept, run.evals)] = database.execute(_COUNTS).fetchall()
        if run.command in ("curate", "import"):  # their rows were paid for elsewhere
            run.tokens, run.dollars = 0, 0.0
        else:
            spent = spent_so_far(folder, description["run_id"], database)
            run.tokens, run.dollars, run.hours = int(spent.tokens), spent.dollars, spent.hours
        return recorded_status(folder) or _inferred(folder, description, database)


def _inferred(folder: RunFolder, description: Tree, database: duckdb.DuckDBPyConnection) -> Status:
    """For a command that records none, a copy without the record, or an earlier release's run."""
    command = description["command"]
    if has_unsealed_rows(folder.journal):
        has_ended = False
    elif command == "import":
        has_ended = bool(lookup(description, "import.counts"))
    elif command in ("run", "generate", "evaluate", "train"):
        rounds = lookup(description, "recipe.rounds") or 1
        has_warm_start = bool(lookup(description, "recipe.warm_start.demonstrations"))
        last = rounds - (not (has_warm_start and lookup(description, "recipe.train.enabled")))
        found = database.execute(_HAS_ENDED, {"command": command, "rounds": last}).fetchall()
        has_ended = found != [(0,)]
    else:
        has_ended = folder.manifest_file.exists()
    return Status("finished" if has_ended else "stopped")


def _size_and_time(path: Path) -> tuple[int, float]:
    size, written = 0, 0.0
    for parent, _, names in os.walk(path):
        for name in names:
            with suppress(OSError):  # a running command has just removed it
                status = Path(parent, name).lstat()
                size, written = size + status.st_size, max(written, status.st_mtime)
    return size, written
