"""The runs that a run was made from: its parents, and those whose rows were its tasks."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe.files import Tree
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.sources import RunSource

SOURCE_RUN = "source_run"
"""A key of run.json: the id of the run whose rows are its tasks."""
CHAIN = "chain"
"""A key of run.json: the `lineage` of that run, which outlasts the folders."""

CHAIN_FILE = "chain.json"
"""In the folder that holds the steps of `rollmill chain`."""


def lineage(*sources: RunSource) -> list[Tree]:
    """Each run's description, with its `path`, after those that it was made from.

    Outside a chain, it goes as far as the parents' folders are still where they were.
    """
    found: dict[str, Tree] = {}
    seen = set()

    def visit(description: Tree, path: Path | str) -> None:
        seen.add(description["run_id"])
        for earlier in description.get(CHAIN, []):
            found.setdefault(earlier["run_id"], earlier)
        for parent in description.get("parents", []):
            if parent["run_id"] not in seen and (folder := _folder_of(parent, path)):
                visit(folder.description(), folder.path)
        own = {key: value for key, value in description.items() if key != CHAIN}
        found[description["run_id"]] = own | {"path": str(path)}

    for source in sources:
        visit(source.description(), source.path)
    return list(found.values())


def inherited_chain(parents: Sequence[RunSource]) -> Tree:
    """For the run.json of a run that holds its parents' rows, curated or scored again."""
    is_chained = any(CHAIN in parent.description() for parent in parents)
    return {CHAIN: lineage(*parents)} if is_chained else {}


def earlier_folders(source: RunSource) -> Iterator[tuple[Tree, RunFolder | None]]:
    """The runs before it, latest first, each with its folder if that can be found."""
    for earlier in reversed(lineage(source)[:-1]):
        yield earlier, _folder_of(earlier, source.path)


def step_name(description: Tree) -> str:
    return Path(description["path"]).name


def column_prefix(source: RunSource) -> str:
    """For a column of its tasks that has the name of one of its own: the step that it came from."""
    step = sampled_source(source.description())
    return re.sub(r"\W", "_", step_name(step)) + "_" if step else "source_"


def sampled_source(description: Tree) -> Tree | None:
    """The run whose replies are its tasks, past any curation of that run, or of this one."""
    earlier = {own["run_id"]: own for own in description.get(CHAIN, [])}

    def as_sampled(run: Tree) -> Tree:
        while run.get("parents") and run["parents"][0]["run_id"] in earlier:
            run = earlier[run["parents"][0]["run_id"]]
        return run

    source = earlier.get(as_sampled(description).get(SOURCE_RUN))
    return source and as_sampled(source)


def _folder_of(earlier: Tree, later: Path | str) -> RunFolder | None:
    """Where it was, or else beside the later run, as when both were moved together."""
    with suppress(KeyError):
        was = Path(earlier["path"])
        for folder in map(RunFolder, (was, Path(later).parent / was.name)):
            with suppress(InputError, OSError):
                if folder.description()["run_id"] == earlier["run_id"]:
                    return folder
    return None
