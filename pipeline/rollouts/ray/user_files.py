"""The user's own code: which files a worker needs, and the recipe that finds them there."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from rollmill.pipeline.envs.user_code import split_reference
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe.fields import Recipe
from rollmill.pipeline.recipe.files import Tree

ROOT = Path("/")
_TERMS = ("rewards", "shaping")


def user_files(recipe: Recipe) -> set[Path]:
    """Each file that the recipe names, the modules beside it, and `ray.files`."""
    assert recipe.ray is not None
    terms = [term.function for use in _TERMS for term in getattr(recipe.env, use, [])]
    named = [path for path in map(_file_of, [recipe.env.name, *terms]) if path]
    files = {module for path in named for module in _modules_in(path.parent)}
    for name in recipe.ray.files:
        if not named:
            raise InputError("ray.files go with an environment or reward file, and there is none.")
        path = Path(os.path.normpath(named[0].parent / name))
        if not path.exists():
            raise InputError(f"ray.files names {name}, and there is no {path}.")
        files |= {own for own in (path, *path.rglob("*")) if own.is_file()}
    return files


def relocated(recipe: Tree, root: Path) -> Tree:
    def moved(reference: str) -> str:
        if (path := _file_of(reference)) is None:
            return reference
        name = split_reference(reference)[1]
        return str(root / path.relative_to(ROOT)) + (f":{name}" if name else "")

    env = recipe["env"] | {"name": moved(recipe["env"]["name"])}
    for use in env.keys() & _TERMS:
        env[use] = [term | {"function": moved(term["function"])} for term in env[use]]
    return recipe | {"env": env}


def _file_of(reference: str) -> Path | None:
    place = split_reference(reference)[0]
    return Path(place) if place.endswith(".py") else None


def _modules_in(folder: Path) -> Iterator[Path]:
    yield from filter(Path.is_file, folder.glob("*.py"))
    for name in {name.partition(".")[0] for name in list(sys.modules)} - {"rollmill"}:
        if str(folder / name) in getattr(sys.modules.get(name), "__path__", ()):
            yield from filter(Path.is_file, (folder / name).rglob("*.py"))
