"""Follows a rollout back through the runs of its chain, to the row of the file that began it."""

from dataclasses import dataclass
from pathlib import Path

from rollmill.pipeline.recipe.files import Tree, lookup
from rollmill.pipeline.store.lineage import CHAIN, earlier_folders, step_name
from rollmill.pipeline.store.sources import RunSource
from rollmill.pipeline.store.views import connect

_TASK_OF = """
SELECT tasks.parent_rollout_id, tasks.row_number, completion
FROM (FROM rollouts UNION ALL BY NAME FROM evals) LEFT JOIN tasks USING (task_hash)
WHERE rollout_id = ? LIMIT 1
"""


@dataclass(frozen=True)
class Ancestor:
    source: str
    """A step, or the file."""
    rollout_id: str | None = None
    completion: str | None = None
    folder: str | None = None
    """None for the file, and for a step whose folder cannot be found."""
    row_number: int | None = None
    """In the file."""


def ancestors(source: RunSource, rollout_id: str) -> list[Ancestor]:
    """The nearest first. It is empty outside a chain."""
    if CHAIN not in source.description():
        return []
    earlier, found = list(earlier_folders(source)), list[Ancestor]()
    parent, row_number, _ = _task_of(source, rollout_id) or (None, None, None)
    while parent is not None:
        # A rollout's id begins with its run's, or with a part of it.
        prefix = parent.partition("-")[0]
        run, folder = next(
            (own for own in earlier if own[0]["run_id"].startswith(prefix)), ({}, None)
        )
        if not (folder and (row := _task_of(folder, parent))):
            return [*found, Ancestor(step_name(run) if run else "an earlier run", parent)]
        found.append(Ancestor(step_name(run), parent, row[2], str(folder.path)))
        parent, row_number, _ = row
        if parent is None and row_number and (file := _file_of(run)):
            found.append(Ancestor(file, row_number=row_number))
    return found


def _task_of(
    source: RunSource, rollout_id: str
) -> tuple[str | None, int | None, str | None] | None:
    with connect(source) as database:
        return database.execute(_TASK_OF, [rollout_id]).fetchone()


def _file_of(run: Tree) -> str | None:
    path = lookup(run, "recipe.env.tasks.path")
    return Path(path).name if path and Path(path).is_absolute() else path
