"""Turns a tree of plain values into a Recipe, or into one message that names each fault."""

import difflib
from collections.abc import Callable, Iterator
from typing import TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe.files import Tree, lookup
from rollmill.pipeline.recipe.schema import Recipe
from rollmill.pipeline.recipe.section import EnvSettings

_Model = TypeVar("_Model", bound=BaseModel)
_FOR_ROWS = {"tasks", "template", "system"}


def validate_recipe(
    tree: Tree, name: str, env_settings: Callable[[str], type[EnvSettings]] | None
) -> Recipe:
    """`env_settings` gives an environment's settings class by its name.

    With None only the name is kept, so training works where a run's environment is not installed.
    """
    if isinstance(tree.get("env"), str):
        tree = {**tree, "env": {"name": tree["env"]}}
    if not isinstance(env_name := lookup(tree, "env.name"), str):
        # The full check names a missing or misspelt `env`, with whatever else is wrong.
        return _validated(Recipe, tree, name, "", list(field_names(Recipe)))
    if env_settings is None:
        tree = {**tree, "env": {"name": env_name}}
        return _validated(Recipe, tree, name, "", list(field_names(Recipe)))
    settings = env_settings(env_name)
    unknown = tree["env"].keys() - settings.model_fields.keys()
    if "tasks" not in settings.model_fields and (for_rows := _FOR_ROWS & unknown):
        raise InputError(
            f"The environment {env_name} makes its own tasks and reads no file, so it takes no "
            f"--{min(for_rows)} (env.{min(for_rows)}). For a file of your own, use a recipe that "
            "reads one, such as prompts or math."
        )
    known = [*field_names(Recipe), *field_names(settings, "env."), "extends", "small"]
    env = _validated(settings, tree["env"], name, "env.", known)
    return _validated(Recipe, {**tree, "env": env}, name, "", known)


def field_names(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    """Every dotted name, sections included."""
    for name, field in model.model_fields.items():
        yield prefix + (field.alias or name)
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from field_names(kind, f"{prefix}{name}.")


def _validated(model: type[_Model], tree: Tree, name: str, prefix: str, known: list[str]) -> _Model:
    try:
        return model.model_validate(tree)
    except ValidationError as error:
        faults = [_describe(fault, prefix, known) for fault in error.errors()]
        joined = faults[0] if len(faults) == 1 else "".join(f"\n  {fault}" for fault in faults)
        raise InputError(f"In the recipe {name}: {joined}") from None  # the cause may hold a key


def _describe(fault: ErrorDetails, prefix: str, known: list[str]) -> str:
    where = (prefix + ".".join(map(str, fault["loc"]))).rstrip(".")
    if fault["type"] == "extra_forbidden":
        nearest = _nearest(where, known)
        return f"unknown key '{where}'." + (f" Did you mean '{nearest}'?" if nearest else "")
    if fault["type"] == "missing":
        return f"'{where}' is missing."
    if fault["type"] == "value_error":
        return f"{where or 'recipe'}: {fault['msg'].removeprefix('Value error, ')}."
    if fault["type"] == "model_type":
        return f"{where}: this is a section, and should hold `key: value` lines."
    return f"{where}: {fault['msg']}, not {fault['input']!r:.60}."


def _nearest(unknown: str, known: list[str]) -> str | None:
    """A like name in the same section; else the same or a like name in another."""
    section, _, key = unknown.rpartition(".")
    anywhere = {name.rpartition(".")[2]: name for name in reversed(known)}
    beside = {name.rpartition(".")[2]: name for name in known if name.rpartition(".")[0] == section}
    for names, cutoff in ((beside, 0.8), (anywhere, 0.8), (beside, 0.5)):
        if match := difflib.get_close_matches(key, names, n=1, cutoff=cutoff):
            return names[match[0]]
    return None
