"""The models and tasks that a run's data came from, with the licences that they state."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from huggingface_hub import metadata_load

from rollmill.pipeline.datasets.publish.description import has_known_parents
from rollmill.pipeline.datasets.publish.hub import Kind, client
from rollmill.pipeline.datasets.publish.scrubbing import (
    Scrubber,
    cached_model,
    is_hub_name,
    is_path,
)
from rollmill.pipeline.recipe.files import Tree, lookup

NOT_KNOWN = "not known"

_HUB_NAME = re.compile(r"(?:hf://datasets/)?(\w[\w.-]*/\w[\w.-]*)/?", re.ASCII)
_COMMIT = re.compile("[0-9a-f]{40}")
_OWN_TASKS = ("math", "code", "math-code", "philosophy", "humor")
_PACKAGE_OF = {"letter-counting": "english-words", "reasoning-gym": "reasoning-gym"}


@dataclass(frozen=True)
class Origin:
    role: str
    name: str
    revision: str | None = None
    licence: str = NOT_KNOWN
    is_on_hub: bool = False
    is_folder: bool = False


def origins(descriptions: Sequence[Tree], scrubber: Scrubber) -> list[Origin]:
    found: list[Origin] = []
    for description in descriptions:
        command = description.get("command")
        if command in ("curate", "train") and has_known_parents(description, descriptions):
            continue  # its data is theirs
        found += _models(description, scrubber)
        if command == "import":
            found.append(Origin("imported file", scrubber.name(description["import"]["file"])))
        else:
            found += _tasks(description["recipe"], scrubber)
    return list(dict.fromkeys(found))


def model_origin(
    role: str, name: str, revision: str | None, scrubber: Scrubber, *, is_served: bool = False
) -> Origin:
    """An endpoint's name for a model need not be the Hub's, so no card is looked up for it."""
    if cached := cached_model(name):
        return Origin(role, *cached, _stated(Path(name, "README.md"), scrubber), is_on_hub=True)
    if is_path(name):
        licence = NOT_KNOWN if is_served else _stated(Path(name, "README.md"), scrubber)
        return Origin(role, scrubber.name(name), revision, licence, is_folder=True)
    if is_served or not (is_commit(revision) or _HUB_NAME.fullmatch(name)):
        return Origin(role, scrubber.name(name), revision if revision != name else None)
    return Origin(role, name, revision, _on_hub(name, "model", revision, scrubber), is_on_hub=True)


def model_flag(found: Sequence[Origin]) -> str:
    """What `rollmill train` needs where it cannot fetch the model that sampled."""
    return " --model MODEL" * (not any(own.is_on_hub for own in found if own.role == "model"))


def is_commit(revision: str | None) -> bool:
    return bool(_COMMIT.fullmatch(revision or ""))


def _models(description: Tree, scrubber: Scrubber) -> Iterator[Origin]:
    for role in ("policy", "judge", "rewriter"):
        settings = description["recipe"].get(role) or {}
        if not (name := settings.get("model")) or _is_unused(role, description["recipe"]):
            continue
        is_served, revision = settings.get("engine") == "openai", settings.get("revision")
        if role == "policy" and not is_served:
            revision = description.get("model_revision")
            is_served = revision is None
        title = "model" if role == "policy" else role
        yield model_origin(title, name, revision, scrubber, is_served=is_served)


def _is_unused(role: str, recipe: Tree) -> bool:
    """A built-in recipe names its judge or rewriter even where a setting switches it off."""
    if role == "judge":
        return lookup(recipe, "env.scorer") in ("exact", "similarity")
    return role == "rewriter" and lookup(recipe, "env.rewrite") is False


def _tasks(recipe: Tree, scrubber: Scrubber) -> Iterator[Origin]:
    env = lookup(recipe, "env.name") or ""
    for role, field in (("tasks", "env.tasks"), ("evaluation tasks", "evaluation.file")):
        if path := lookup(recipe, f"{field}.path"):
            revision = lookup(recipe, f"{field}.revision")
            if (on_hub := _HUB_NAME.fullmatch(path)) and is_hub_name(on_hub[1]):
                licence = _on_hub(on_hub[1], "dataset", revision, scrubber)
                yield Origin(role, on_hub[1], revision, licence, is_on_hub=True)
            else:
                yield Origin(
                    role, scrubber.place(path), None, _stated(Path(path, "README.md"), scrubber)
                )
        elif role == "tasks" and (package := _PACKAGE_OF.get(env)):
            yield Origin(role, f"generated with the package {package}", None, _of_package(package))
        elif role == "tasks" and env in (*_OWN_TASKS, "infinite-math"):
            yield Origin(role, f"rollmill's own for {env}", None, _of_package("rollmill"))
        elif role == "tasks" and env:
            yield Origin(role, f"those of the environment {scrubber.name(env)}")


def _on_hub(name: str, kind: Kind, revision: str | None, scrubber: Scrubber) -> str:
    try:
        card = client().hf_hub_download(name, "README.md", repo_type=kind, revision=revision)
    except Exception:  # no card, no access or no network, in many kinds
        return NOT_KNOWN
    return _stated(Path(card), scrubber)


def _stated(card: Path, scrubber: Scrubber) -> str:
    try:
        stated = metadata_load(card) or {}
    except Exception:  # no such file, or anything that YAML's parser raises
        return NOT_KNOWN
    licence = stated.get("license")
    if licence == "other":
        licence = stated.get("license_name") or licence
    names = licence if isinstance(licence, list) else [licence]
    return scrubber.message(", ".join(str(name) for name in names if name)) or NOT_KNOWN


def _of_package(name: str) -> str:
    try:
        stated = metadata.metadata(name).json
    except metadata.PackageNotFoundError:
        return NOT_KNOWN
    licence = str(stated.get("license_expression") or stated.get("license") or "").strip()
    return f"{licence.splitlines()[0]} (the package's)" if licence else NOT_KNOWN
