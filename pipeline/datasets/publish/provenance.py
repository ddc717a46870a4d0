"""Where a run's data came from: models and tasks with their licences, and the commands run."""

import json
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import metadata_load

from rollmill.pipeline.datasets.publish.description import has_known_parents, public_description
from rollmill.pipeline.datasets.publish.destinations import RepoType, client
from rollmill.pipeline.datasets.publish.scrubber import (
    Scrubber,
    cached_model,
    is_hub_name,
    is_path,
)
from rollmill.pipeline.datasets.publish.used_settings import is_unused_role, used_settings
from rollmill.pipeline.recipe.engine_traits import traits_of
from rollmill.pipeline.recipe.files import Tree, lookup, parse_value, with_fields
from rollmill.pipeline.store.lineage import SOURCE_RUN

NOT_KNOWN = "not known"

_HUB_NAME = re.compile(r"(?:hf://datasets/)?(\w[\w.-]*/\w[\w.-]*)/?", re.ASCII)
_COMMIT = re.compile("[0-9a-f]{40}")
_OWN_TASKS = (
    *("math", "code", "math-code", "math-tools", "code-repair"),
    *("philosophy", "humor", "simulated-user"),
)
_PACKAGE_OF = {
    "letter-counting": "english-words",
    "reasoning-gym": "reasoning-gym",
    "textarena": "textarena",
}

_ADDRESS = {
    "policy": ("--base-url", "URL"),
    "judge": ("--judge-url", "JUDGE_URL"),
    "rewriter": ("--set", "rewriter.base_url=REWRITER_URL"),
    "simulated_user": ("--set", "simulated_user.base_url=USER_URL"),
    "teacher": ("--set", "teacher.base_url=TEACHER_URL"),
}
_ROLES = {
    **dict.fromkeys(("run", "generate", "evaluate"), tuple(_ADDRESS)),
    "score": ("judge", "simulated_user"),
    "rescore": ("judge",),
}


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
        elif SOURCE_RUN not in description:  # or else its tasks are an earlier run's rows
            found += _tasks(description["recipe"], scrubber)
    return list(dict.fromkeys(found))


def model_origin(
    role: str, name: str, revision: str | None, scrubber: Scrubber, *, is_served: bool = False
) -> Origin:
    """An endpoint's name for a model need not be the Hub's, so no card is looked up for it."""
    if cached := cached_model(name):
        return Origin(
            role, *cached, _card_licence(Path(name, "README.md"), scrubber), is_on_hub=True
        )
    if is_path(name):
        licence = NOT_KNOWN if is_served else _card_licence(Path(name, "README.md"), scrubber)
        return Origin(role, scrubber.name(name), revision, licence, is_folder=True)
    if is_served or not (_is_commit(revision) or _HUB_NAME.fullmatch(name)):
        return Origin(role, scrubber.name(name), revision if revision != name else None)
    return Origin(
        role, name, revision, _hub_licence(name, "model", revision, scrubber), is_on_hub=True
    )


def model_flag(found: Sequence[Origin]) -> str:
    """What `rollmill train` needs where it cannot fetch the model that sampled."""
    return " --model MODEL" * (not any(own.is_on_hub for own in found if own.role == "model"))


def _is_commit(revision: str | None) -> bool:
    return bool(_COMMIT.fullmatch(revision or ""))


def _models(description: Tree, scrubber: Scrubber) -> Iterator[Origin]:
    for role in _ADDRESS:
        settings = description["recipe"].get(role) or {}
        if not (name := settings.get("model")) or is_unused_role(role, description["recipe"]):
            continue
        is_served, revision = traits_of(settings.get("engine")).is_api, settings.get("revision")
        if role == "policy" and not is_served:
            revision = description.get("model_revision")
            is_served = revision is None
        elif role == "teacher":
            revision = description.get("teacher_revision") or revision
        title = "model" if role == "policy" else role.replace("_", " ")
        yield model_origin(title, name, revision, scrubber, is_served=is_served)
        if (adapter := settings.get("policy")) and adapter != name:
            yield model_origin(f"{title}'s adapter", adapter, None, scrubber)


def _tasks(recipe: Tree, scrubber: Scrubber) -> Iterator[Origin]:
    env = lookup(recipe, "env.name") or ""
    for role, setting in (("tasks", "env.tasks"), ("evaluation tasks", "evaluation.file")):
        if path := lookup(recipe, f"{setting}.path"):
            revision = lookup(recipe, f"{setting}.revision")
            if (on_hub := _HUB_NAME.fullmatch(path)) and is_hub_name(on_hub[1]):
                licence = _hub_licence(on_hub[1], "dataset", revision, scrubber)
                yield Origin(role, on_hub[1], revision, licence, is_on_hub=True)
            else:
                yield Origin(
                    role,
                    scrubber.path(path),
                    None,
                    _card_licence(Path(path, "README.md"), scrubber),
                )
        elif role == "tasks" and (package := _PACKAGE_OF.get(env)):
            yield Origin(
                role, f"generated with the package {package}", None, _package_licence(package)
            )
        elif role == "tasks" and env in (*_OWN_TASKS, "infinite-math"):
            yield Origin(role, f"rollmill's own for {env}", None, _package_licence("rollmill"))
        elif role == "tasks" and env:
            yield Origin(role, f"those of the environment {scrubber.name(env)}")


def _hub_licence(name: str, kind: RepoType, revision: str | None, scrubber: Scrubber) -> str:
    try:
        card = client().hf_hub_download(name, "README.md", repo_type=kind, revision=revision)
    except Exception:  # no card, no access or no network, in many kinds
        return NOT_KNOWN
    return _card_licence(Path(card), scrubber)


def _card_licence(card: Path, scrubber: Scrubber) -> str:
    try:
        stated = metadata_load(card) or {}
    except Exception:  # no such file, or anything that YAML's parser raises
        return NOT_KNOWN
    licence = stated.get("license")
    if licence == "other":
        licence = stated.get("license_name") or licence
    names = licence if isinstance(licence, list) else [licence]
    return scrubber.message(", ".join(str(name) for name in names if name)) or NOT_KNOWN


def _package_licence(name: str) -> str:
    try:
        stated = metadata.metadata(name).json
    except metadata.PackageNotFoundError:
        return NOT_KNOWN
    licence = str(stated.get("license_expression") or stated.get("license") or "").strip()
    return f"{licence.splitlines()[0]} (the package's)" if licence else NOT_KNOWN


@dataclass
class Reproduction:
    """The commands, and the recipe files for them, that make a run again."""

    commands: list[str] = field(default_factory=list)
    recipes: dict[str, str] = field(default_factory=dict)
    """Each file's content, by its name."""


def reproduction(descriptions: Sequence[Tree], scrubber: Scrubber) -> Reproduction:
    """The last run is made in the folder `run`."""
    result = Reproduction()
    folders = {own["run_id"]: f"run-{number}" for number, own in enumerate(descriptions, 1)}
    folders[descriptions[-1]["run_id"]] = "run"
    for private in descriptions:
        public, folder = public_description(private, scrubber), folders[private["run_id"]]
        file, command = f"{folder.replace('run', 'recipe')}.yaml", public.get("command", "generate")
        parents = [
            folders.get(own["run_id"], own.get("path", "RUN")) for own in public.get("parents", [])
        ]
        recipe = used_settings(_pinned(public), command)
        if source := folders.get(public.get(SOURCE_RUN)):
            recipe = with_fields(recipe, {"env.tasks.path": source})
        match command:
            case "train":
                words = [*parents, *_set_flags(public["flags"]["fields"])]
            case "import":
                words = _import_arguments(public)
            case "curate" | "rescore":
                words = [*parents, "--recipe", file]
            case "generate":
                # Only as flags do these go through a file more than once.
                fields = public["flags"]["fields"]
                amounts = [name for name in ("groups", "keep") if fields.get(name)]
                words = [file, *(w for name in amounts for w in (f"--{name}", str(fields[name])))]
            case _:
                words = [file]
        if command == "curate" and has_known_parents(private, descriptions):
            recipe = {"curate": recipe["curate"]}
        if file in words:
            result.recipes[file] = as_yaml(recipe)
        roles = _ROLES.get(command, ())
        words += [w for r in roles if lookup(private, f"recipe.{r}.base_url") for w in _ADDRESS[r]]
        result.commands.append(shlex.join(["rollmill", command, *words, "--out", folder]))
    return result


def _import_arguments(description: Tree) -> list[str]:
    own = description["import"] | {"model": lookup(description, "recipe.policy.model")}
    keys = ("model", "env", "correct_from", "temperature", "split", "config", "sheet")
    given = [key for key in keys if own.get(key) is not None]
    flags = [word for key in given for word in (f"--{key.replace('_', '-')}", str(own[key]))]
    flags += [f"--columns={ours}={theirs}" for ours, theirs in (own.get("columns") or {}).items()]
    flags += ["--plain-text"] * bool(own.get("plain_text"))
    return [own["file"], *flags, *["--skip-bad-lines"] * bool(lookup(own, "counts.skipped_lines"))]


def _pinned(description: Tree) -> Tree:
    recipe: Tree = description["recipe"]
    revision = description.get("model_revision")
    return with_fields(recipe, {"policy.revision": revision}) if _is_commit(revision) else recipe


def _set_flags(fields: Tree) -> list[str]:
    def typed(value: object) -> str:
        is_plain = isinstance(value, str) and parse_value(value) == value
        return str(value) if is_plain else json.dumps(value)

    return [word for name, value in fields.items() for word in ("--set", f"{name}={typed(value)}")]


def as_yaml(content: dict[str, Any]) -> str:
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True, width=100)
