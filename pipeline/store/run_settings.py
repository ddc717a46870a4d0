"""A run's settings: from its recipe, the flags and its earlier starts, and into run.json."""

import logging
import platform
import secrets
import uuid
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.envs.registry import environment_class, settings_class
from rollmill.pipeline.envs.row_environment import RowSettings
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.models.policy import base_model_of
from rollmill.pipeline.models.requirements import has_device
from rollmill.pipeline.recipe.engine import AUXILIARY_REPLY_FIELDS, AUXILIARY_ROLES
from rollmill.pipeline.recipe.engine_traits import traits_of
from rollmill.pipeline.recipe.files import (
    CODE_FIELDS,
    PATH_FIELDS,
    TEXT_FIELDS,
    Tree,
    built_in_recipes,
    lookup,
    resolve_code_paths,
    resolve_path,
    resolve_text,
    with_fields,
)
from rollmill.pipeline.recipe.schema import Recipe
from rollmill.pipeline.recipe.secrets import without_secrets
from rollmill.pipeline.recipe.training import EXECUTION_FIELDS
from rollmill.pipeline.recipe.validation import validate_recipe
from rollmill.pipeline.store.inheritance import INHERITED, Inheritance
from rollmill.pipeline.store.policies import find_policy
from rollmill.pipeline.store.sources import RunSource, pin_revision
from rollmill.pipeline.store.teacher_settings import with_teacher
from rollmill.pipeline.store.upgrades import upgraded, upgraded_training, with_upgraded_judge
from rollmill.schemas import FORMAT_VERSION

log = logging.getLogger(__name__)

# What decides the data. The model's weights, the policy and files are compared by content.
_FROZEN = (
    *("env", "seed", "sampling", "filter", "screen", "warm_start.demonstrations"),
    *("policy.revision", "policy.chat_template_kwargs", "policy.extra_body"),
    *("teacher.revision", "teacher.end_of_turn", "teacher.extra_body"),
    *(f"{role}.{name}" for role in AUXILIARY_ROLES for name in AUXILIARY_REPLY_FIELDS),
)
_ALSO_FROZEN = {
    "run": ("train.enabled",),
    "train": ("train",),
    "evaluate": ("evaluation", "curriculum"),
}
_NEVER_FROZEN = (
    *(f"train.{name}" for name in EXECUTION_FIELDS),
    *("evaluation.file.path", "env.tasks.path", "env.unsafe_no_sandbox"),
    *("env.score_timeout_s", "env.tasks.skip_bad_rows", "evaluation.file.skip_bad_rows"),
    *("env.schema_retries", "env.tool_timeout_s", "env.max_tool_processes"),
    *CODE_FIELDS,
)
_CONCURRENCY_OF_EPISODES = 256  # each request is one sequence, and not a group of them
_AMOUNTS = ("groups", "keep")
_PACKAGES = ("rollmill", "transformers", "torch", "peft", "vllm", "pyarrow", "prefect")
_IDENTITIES = {
    "model_revision": "model",
    "tokenizer_hash": "tokenizer",
    "template_hash": "chat template",
    "adapter_hash": "starting policy",
    "teacher_id": "teacher",
    "parent_ids": "list of runs",
    "code_hashes": "environment, reward function or tool",
    "schema_hash": "schema",
    "tasks_hash": "task file",
}


@dataclass(frozen=True)
class Invocation:
    """A command as the user gave it."""

    command: str
    recipe: str = ""
    """Empty where the recipe is that of the first parent."""
    small: bool = False
    fields: dict[str, Any] = field(default_factory=dict)
    """What flags and --set changed, by dotted name."""
    parents: tuple[RunSource, ...] = ()
    as_stored: bool = False
    """The recipe is that in run.json, whatever has become of its file."""
    inherited: Tree | None = None
    """What `resolve` took from rollmill's own recipes, if it read a recipe."""


def resolve(given: Invocation, stored: Tree | None) -> tuple[Invocation, Recipe]:
    """The invocation with the stored flags that it omitted, and the recipe that it means."""
    if stored is not None and stored["command"] != given.command:
        raise different_run_error(f"it was made by `rollmill {stored['command']}`")
    stored = stored and upgraded(stored)
    new_fields = {name: with_absolute_paths(name, value) for name, value in given.fields.items()}
    old: Tree = stored["flags"] if stored else {"small": False, "fields": {}}
    old_fields = {name: value for name, value in old["fields"].items() if name not in new_fields}
    if traits_of(new_fields.get("policy.engine")).in_process:
        old_fields.pop("policy.base_url", None)
    full = replace(given, small=given.small or old["small"], fields=old_fields | new_fields)
    if stored is not None:
        paths = [parent["path"] for parent in stored["parents"]]
        full = replace(full, parents=tuple(pin_revision(own, paths) for own in full.parents))

    inheritance = Inheritance(full.recipe, small=full.small, stored=stored)
    is_stored = stored is not None and _is_stored_recipe(full, stored)
    tree = dict(stored["recipe"]) if stored and is_stored else _read(full, inheritance)
    # New arguments are added to the recipe's, and not to those that an earlier start was given.
    for name in (name for name in new_fields if stored and name.endswith(".server.args")):
        own = lookup(_read(full, inheritance), name) or []
        tree = with_fields(with_fields(tree, {name: []}), {name: own})
    # The recipe's own `keep` would make `--groups 10` stop short, and its `groups` cap `--keep`.
    # A run that has begun keeps what it had.
    for name, other in (("groups", "keep"), ("keep", "groups")):
        if name in full.fields and other not in full.fields:
            tree[other] = stored["recipe"][other] if stored else None
    if traits_of(full.fields.get("policy.engine")).in_process:
        tree = with_fields(tree, {"policy.base_url": []})
    if full.fields.get("policy.model", model := lookup(tree, "policy.model")) != model:
        tree = with_fields(tree, {"policy.revision": None})
    for role in ("judge", "simulated_user"):
        if f"{role}.base_url" in full.fields:  # it may be any chat endpoint
            tree = with_fields(tree, {f"{role}.engine": "openai"})
    tree = with_fields(tree, full.fields)
    tree = with_teacher(tree, full.command, full.fields, stored)
    if not is_stored and full.recipe:
        full = replace(full, inherited=inheritance.record(tree))
        tree = inheritance.with_stored_defaults(tree)
    is_new_adapter = stored is None or "policy.adapter" in new_fields
    if is_new_adapter and "policy.model" not in full.fields:
        tree = _with_model_of_adapter(tree)
    elif "policy.model" not in full.fields and stored and stored["adapter_hash"]:
        tree = with_fields(tree, {"policy.model": stored["recipe"]["policy"]["model"]})

    if full.command == "train" and lookup(tree, "policy.model") is None:
        raise InputError(f"{full.parents[0].path} does not name a model: give --model.")
    name = full.recipe or f"of {full.parents[0].path}"
    recipe = validate_recipe(tree, name, None if full.command == "train" else settings_class)
    recipe = _with_command_defaults(recipe, full.command, full.fields, stored and stored["recipe"])
    recipe = _with_verdict(recipe, stored and stored["recipe"])
    if stored is not None:
        _refuse_frozen_changes(full.command, stored["recipe"], recipe)
    return full, recipe


def describe(
    invocation: Invocation, recipe: Recipe, identities: dict[str, Any], stored: Tree | None
) -> Tree:
    """The content of run.json: new, or checked against `stored` and brought up to date."""
    current = {
        "recipe_name": invocation.recipe,
        "recipe": recipe.model_dump(mode="json"),
        "flags": {"small": invocation.small, "fields": invocation.fields},
        **({INHERITED: invocation.inherited} if invocation.inherited else {}),
    }
    if stored is None:
        parents = [
            {"run_id": parent.description()["run_id"], "path": str(parent.path)}
            for parent in invocation.parents
        ]
        return {
            "format_version": FORMAT_VERSION,
            "run_id": uuid.uuid4().hex[:16],
            "command": invocation.command,
            "created_at": datetime.now(UTC).isoformat(timespec="seconds"),
            **identities,
            "parents": parents,
            "packages": _package_versions(),
            **current,
            "changes": [],
        }

    earlier = {"schema_hash": None, "teacher_id": None} | stored  # older runs had neither
    for key, value in identities.items():
        if key in _IDENTITIES and earlier.get(key, value) != value:
            raise different_run_error(f"it was made with another {_IDENTITIES[key]}")
    stored, changes = upgraded(stored), []
    for name, old, new in differences(stored["recipe"], current["recipe"]):
        log.info("%s changes from %s to %s", name, old, new)
        at = datetime.now(UTC).isoformat()  # exact, as rows are told apart by it
        changes.append({"at": at, "field": name, "from": old, "to": new})
    return stored | current | {"changes": stored["changes"] + changes}


def differences(old: Any, new: Any, name: str = "") -> Iterator[tuple[str, Any, Any]]:
    """A field that only one side has came or went with a release, and is no difference."""
    has_users_keys = name.endswith(("_kwargs", "_body", ".columns"))
    if isinstance(old, dict) and isinstance(new, dict) and not has_users_keys:
        for key in new:
            if key in old:
                yield from differences(old[key], new[key], f"{name}.{key}".lstrip("."))
    elif old != new:
        yield name, old, new


def different_run_error(reason: str) -> InputError:
    return InputError(
        f"--out holds another run: {reason}. Nothing was changed. Choose a new folder, "
        "or give the same settings to resume."
    )


def draw_seed() -> int:
    return secrets.randbits(31)


def with_absolute_paths(name: str, value: Any) -> Any:
    if name in TEXT_FIELDS:
        return resolve_text(value, Path())
    if name in CODE_FIELDS:
        return resolve_code_paths(value, Path())
    return resolve_path(value, Path()) if name in PATH_FIELDS else value


def _is_stored_recipe(full: Invocation, stored: Tree) -> bool:
    """Whether nothing but the flags can have changed."""
    if full.as_stored or full.command == "train":
        return True
    if full.command == "rescore":
        return not full.recipe
    is_same = (full.recipe, full.small) == (stored["recipe_name"], stored["flags"]["small"])
    return is_same and full.recipe in built_in_recipes()


def _read(full: Invocation, inheritance: Inheritance) -> Tree:
    if full.command == "rescore":
        return _recipe_for_rescoring(full, inheritance)
    if full.command == "train":
        return _recipe_for_training(full.parents[0].description())
    tree = inheritance.read()
    if full.command == "generate" and lookup(with_fields(tree, full.fields), "env.tasks"):
        # A built-in recipe's amounts size a round of training, and are no limit on a user's file.
        return inheritance.read(own_only=_AMOUNTS)
    return tree


def _recipe_for_rescoring(full: Invocation, inheritance: Inheritance) -> Tree:
    """How the samples were made stays the parent's; another recipe brings scorer and filter."""
    tree = with_upgraded_judge(without_secrets(full.parents[0].description()["recipe"]))
    tree |= {"budget": {}, "ray": None, "mirror": None, "batch": None}
    if full.recipe:
        other = inheritance.read()
        tree |= {"env": other.get("env"), "judge": other.get("judge")}
        tree["filter"] = other.get("filter", {})
    elif "unsafe_no_sandbox" in tree["env"]:  # only this user's own flag may lift the sandbox
        tree = with_fields(tree, {"env.unsafe_no_sandbox": False})
    is_same_judge = full.fields.get("judge.model", model := lookup(tree, "judge.model")) == model
    if not (full.recipe or is_same_judge) and lookup(tree, "judge.verdict") == "probabilities":
        tree = with_fields(tree, {"judge.verdict": None})  # the new one may be an API without them
    return with_fields(tree, {"keep": None, "policy.adapter": None, "wandb": None})


def _recipe_for_training(description: Tree) -> Tree:
    recipe = description["recipe"]
    names = ("model", "chat_template", "chat_template_kwargs")
    policy = {name: value for name, value in recipe["policy"].items() if name in names}
    if description["tokenizer_hash"] is not None:
        policy["revision"] = description["model_revision"]
    train = upgraded_training(description)
    of_that_run = ("enabled", "devices", "nodes", "parallel")
    train = {name: value for name, value in train.items() if name not in of_that_run}
    if not has_device(train.get("device", "auto")):  # the run was made on another machine
        del train["device"]
    shared = {name: recipe[name] for name in ("env", "seed", "sampling") if name in recipe}
    return {**shared, "policy": policy, "train": train}


def _with_model_of_adapter(tree: Tree) -> Tree:
    """An adapter knows its base model, so `--policy` needs no `--model`."""
    if not isinstance(adapter := lookup(tree, "policy.adapter"), str):
        return tree
    model = base_model_of(find_policy(adapter))[0]
    if not model or model == lookup(tree, "policy.model"):
        return tree
    return with_fields(tree, {"policy.model": model, "policy.revision": None})


def _with_command_defaults(
    recipe: Recipe, command: str, flags: Collection[str], stored: Tree | None
) -> Recipe:
    """The defaults that depend on the command. `stored`, the recipe in run.json, keeps its own."""
    if command not in ("run", "generate", "evaluate"):
        return recipe
    if recipe.sampling.seed is None:
        recipe = _with(recipe, "sampling", seed=_sampling_seed(recipe, stored))
    if recipe.env.output_schema and recipe.env.enforce_schema is None:
        # Training must see the model's invalid replies, and an evaluation must count them.
        is_for_data = command == "generate" or (command == "run" and not recipe.train.enabled)
        recipe = _with(recipe, "env", enforce_schema=is_for_data)
    if recipe.policy.traits.gives_tokens and "concurrency" not in recipe.policy.model_fields_set:
        env = environment_class(recipe.env.name)
        if recipe.env.tools or env.episode is not Environment.episode:
            recipe = _with(recipe, "policy", concurrency=_CONCURRENCY_OF_EPISODES)
    if not isinstance(recipe.env, RowSettings) or recipe.env.tasks is None:
        return recipe
    if command == "evaluate":
        return _on_given_file(recipe, flags, stored)
    is_scored = recipe.env.name != "prompts" or vars(recipe.env)["rewards"]
    is_evaluated = command == "run" and recipe.train.enabled and is_scored
    if "eval_share" in recipe.env.model_fields_set or is_evaluated:
        return recipe
    return _with(recipe, "env", eval_share=lookup(stored, "env.eval_share") or 0.0)


def _with_verdict(recipe: Recipe, stored: Tree | None) -> Recipe:
    """The default depends on the engine, which may change on a resume. The scores must not."""
    if recipe.judge is None or recipe.judge.verdict is not None:
        return recipe
    default = "probabilities" if recipe.judge.reads_probabilities else "text"
    return _with(recipe, "judge", verdict=lookup(stored, "judge.verdict") or default)


def _sampling_seed(recipe: Recipe, stored: Tree | None) -> int:
    if stored is not None:
        return int(stored["sampling"]["seed"])
    return recipe.seed if "seed" in recipe.model_fields_set else draw_seed()


def _on_given_file(recipe: Recipe, flags: Collection[str], stored: Tree | None) -> Recipe:
    """A recipe's own `env.tasks` is what it trains on, so only `--tasks` is scored whole."""
    given = {"env.tasks", "env.tasks.path"} & set(flags)
    chosen = {"env.eval_share", "evaluation.file", "evaluation.file.path"} & set(flags)
    began_otherwise = stored and lookup(stored, "evaluation.file") != lookup(stored, "env.tasks")
    if not given or chosen or began_otherwise:
        return recipe
    most = recipe.evaluation.tasks if "evaluation.tasks" in flags else None
    return _with(recipe, "evaluation", file=vars(recipe.env)["tasks"], tasks=most)


def _with(recipe: Recipe, section: str, **fields: object) -> Recipe:
    return recipe.model_copy(update={section: getattr(recipe, section).model_copy(update=fields)})


def _refuse_frozen_changes(command: str, stored: Tree, recipe: Recipe) -> None:
    frozen = tuple(f"{name}." for name in (*_FROZEN, *_ALSO_FROZEN.get(command, ())))
    if not Path(recipe.policy.model).is_absolute():  # a folder may move; its content is compared
        frozen += ("policy.model.",)
    given = recipe.model_dump(mode="json")
    stored, given = (without_secrets(own, or_variables=True) for own in (stored, given))
    # There the tasks whose replies were cut off are sampled again, and the others need no more.
    is_by_row = command == "generate" and recipe.filter.keep == "passed"
    if is_by_row and recipe.sampling.max_tokens > stored["sampling"]["max_tokens"]:
        stored = with_fields(stored, {"sampling.max_tokens": recipe.sampling.max_tokens})
    changed = [
        f"its {name} is {old!r:.60}, not {new!r:.60}"
        for name, old, new in differences(stored, given)
        if f"{name}.".startswith(frozen) and name not in _NEVER_FROZEN
        if not (command == "generate" and name == "sampling.group_size" and new > old)
    ]
    if changed:
        raise different_run_error("; ".join(changed[:3]))


@cache
def _package_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return versions
