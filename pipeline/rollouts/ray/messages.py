"""What passes between the driver and a worker: setup, models, work and files."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import ray

from rollmill.pipeline.engines.base import Engine, LaunchPlan
from rollmill.pipeline.envs.user_code import split_reference
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.models.policy import Policy
from rollmill.pipeline.recipe.files import Tree
from rollmill.pipeline.recipe.schema import Recipe
from rollmill.pipeline.rollouts.context import JudgeReplies
from rollmill.pipeline.rollouts.group import GroupRequest
from rollmill.pipeline.rollouts.ray.resources import Roles

ROOT = Path("/")
_TERMS = ("rewards", "shaping")
_CHUNK_BYTES = 16 << 20  # no side holds a whole model in memory
Message = tuple[Any, ...]
"""A verb and its arguments. Each direction keeps its order.

To a worker: do, cancel, permit, refuse, share.
To the driver: admitted, sampled, done, failed, ask_permit, charge, hold, commit, warn, activity.
"""
FileRefs = Mapping[Path, list["ray.ObjectRef[bytes]"]]
"""References to each file's chunks in Ray's object store, as the nodes may share no disk."""


class WorkerLocation(NamedTuple):
    node_id: str
    host: str
    gpus: list[str]
    worker_id: str
    """Of the process, so it changes when Ray restarts the actor."""

    def __str__(self) -> str:
        return f"{self.host} (node {self.node_id[:8]})"


class SessionEndedError(Exception):
    """The call was meant for this actor as it was before a restart."""


@dataclass(frozen=True)
class WorkerSetup:
    version: str
    run_id: str
    recipe: Tree
    """Plain data, as its classes may be in the user's files."""
    user_files: FileRefs


@dataclass(frozen=True)
class ModelState:
    """What a worker's engines must be ready to sample from."""

    roles: Roles
    identities: Mapping[str, tuple[str | None, ...]]
    plans: Mapping[str, LaunchPlan]
    """Of the roles that the run has asked for so far."""
    policies: Mapping[str, Policy]
    weights: Mapping[str, FileRefs] = field(default_factory=dict)
    """By role, those of its policy, where the worker runs the model itself."""


def identity_of(engine: Engine) -> tuple[str | None, ...]:
    return engine.revision, engine.tokenizer_hash, engine.template_hash


@dataclass(frozen=True)
class Work:
    request: GroupRequest
    judge_replies: JudgeReplies
    """Those for this group that are paid for already."""


def put_files(files: Iterable[Path], root: Path) -> FileRefs:
    refs = {}
    for path in files:
        try:
            with path.open("rb") as file:
                chunks = iter(partial(file.read, _CHUNK_BYTES), b"")
                refs[path.relative_to(root)] = [ray.put(chunk) for chunk in chunks]
        except OSError as error:
            raise InputError(f"Cannot send {path} to the workers: {error.strerror}.") from error
    return refs


def get_files(refs: FileRefs, root: Path) -> None:
    for name, chunks in refs.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        with (root / name).open("wb") as file:
            for chunk in chunks:
                file.write(ray.get(chunk))


def user_files(recipe: Recipe) -> set[Path]:
    """Each file that the recipe names, the modules beside it, and `ray.files`."""
    assert recipe.ray is not None
    terms = [term.function or "" for use in _TERMS for term in getattr(recipe.env, use, [])]
    tools = [entry for entry in recipe.env.tools if isinstance(entry, str)]
    named = [path for path in map(_file_of, [recipe.env.name, *terms, *tools]) if path]
    for server in (entry for entry in recipe.env.tools if not isinstance(entry, str)):
        named += [Path(os.path.normpath(script.absolute())) for script in server.scripts]
    files = {*named, *(module for path in named for module in _modules_in(path.parent))}
    if (schema := recipe.env.output_schema) and (path := _file_of(schema)):
        files |= {path, *(_modules_in(path.parent) if path.suffix == ".py" else ())}
    for name in recipe.ray.files:
        if not named:
            raise InputError(
                "ray.files go with an environment, reward or tool file, and there is none."
            )
        path = Path(os.path.normpath(named[0].parent / name))
        if not path.exists():
            raise InputError(f"ray.files names {name}, and there is no {path}.")
        files |= {own for own in (path, *path.rglob("*")) if own.is_file()}
    return files


def relocate_recipe(recipe: Tree, root: Path) -> Tree:
    def moved(reference: str) -> str:
        if (path := _file_of(reference)) is None:
            return reference
        name = split_reference(reference)[1]
        return str(root / path.relative_to(ROOT)) + (f":{name}" if name else "")

    def moved_tool(entry: str | Tree) -> str | Tree:
        if isinstance(entry, str):
            return moved(entry)
        # A server whose files were not sent is one that the node has installed.
        folders = [root / entry["cwd"].lstrip("/"), Path(entry["cwd"])] if entry["cwd"] else []
        return entry | {"cwd": next((str(own) for own in folders if own.is_dir()), None)}

    env = recipe["env"] | {"name": moved(recipe["env"]["name"])}
    env["schema"] = env["schema"] and moved(env["schema"])
    env["tools"] = [moved_tool(entry) for entry in env["tools"]]
    for use in env.keys() & _TERMS:
        env[use] = [
            own | {"function": own["function"] and moved(own["function"])} for own in env[use]
        ]
    return recipe | {"env": env}


def _file_of(reference: str) -> Path | None:
    place = split_reference(reference)[0]
    return Path(place) if place.endswith((".py", ".json")) else None


def _modules_in(folder: Path) -> Iterator[Path]:
    yield from filter(Path.is_file, folder.glob("*.py"))
    for name in {name.partition(".")[0] for name in list(sys.modules)} - {"rollmill"}:
        if str(folder / name) in getattr(sys.modules.get(name), "__path__", ()):
            yield from filter(Path.is_file, (folder / name).rglob("*.py"))
