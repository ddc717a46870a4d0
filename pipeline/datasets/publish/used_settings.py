"""A stored recipe without the settings that had no effect on the run."""

from pydantic import BaseModel

from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.envs.registry import BUILT_IN, environment_class
from rollmill.pipeline.inputs.source import Source
from rollmill.pipeline.recipe.engine import (
    AUXILIARY_ROLES,
    ROLES,
    AuxiliarySettings,
    PolicySettings,
    TeacherSettings,
)
from rollmill.pipeline.recipe.engine_traits import traits_of
from rollmill.pipeline.recipe.files import Tree, lookup
from rollmill.pipeline.recipe.schema import Recipe
from rollmill.pipeline.recipe.section import EnvSettings
from rollmill.pipeline.store.upgrades import with_upgraded_judge

_ONLY_IN = {
    **dict.fromkeys(("rounds", "max_staleness", "take_turns", "warm_start", "train"), ("run",)),
    **dict.fromkeys(("groups", "keep", "screen"), ("run", "generate")),
    "evaluation": ("run", "evaluate"),
    "curate": ("curate",),
    "labels": ("calibrate",),
}
_IN_PROCESS = ("device", "batch_tokens")
# What these decide is in the rows, so a later release's default must not take their place.
_STATED_AT_DEFAULT = (
    *("seed", "sampling", "filter", "screen", "curriculum", "warm_start", "train", "evaluation"),
    *(f"{role}.engine" for role in ROLES),
    *(f"{role}.{name}" for role in AUXILIARY_ROLES for name in ("temperature", "max_tokens")),
)
_MODELS: dict[str, type[BaseModel]] = {
    "policy": PolicySettings,
    "teacher": TeacherSettings,
    **dict.fromkeys(AUXILIARY_ROLES, AuxiliarySettings),
    **dict.fromkeys(("env.tasks", "evaluation.file", "labels"), Source),
}


def used_settings(recipe: Tree, command: str) -> Tree:
    recipe, name = with_upgraded_judge(recipe), lookup(recipe, "env.name")
    env = environment_class(name) if name in BUILT_IN else None  # a user's code is not run here
    used = {
        key: value
        for key, value in recipe.items()
        if command in _ONLY_IN.get(key, (command,)) and not _is_off(key, recipe, env)
    }
    for role in used.keys() & set(ROLES):
        used[role] = used[role] and _for_its_engine(used[role])
    if "env" in used:
        used["env"] = _used_by_environment(used["env"], env, command)
    if (keep := lookup(used, "filter.keep")) in ("passed", "all"):
        used["filter"] = {"keep": keep}
    return _without_defaults(used, Recipe, "")


def is_unused_role(role: str, recipe: Tree) -> bool:
    """A built-in recipe names its judge or rewriter even where a setting switches it off."""
    if role == "judge":
        terms = [*(lookup(recipe, "env.rewards") or ()), *(lookup(recipe, "env.shaping") or ())]
        if any(lookup(term, "rubric") or lookup(term, "fallback") for term in terms):
            return False
        by_functions = lookup(recipe, "env.name") == "simulated-user" and recipe["env"]["rewards"]
        return bool(by_functions) or lookup(recipe, "env.scorer") in ("exact", "similarity")
    return role == "rewriter" and lookup(recipe, "env.rewrite") is False


def _is_off(section: str, recipe: Tree, env: type[Environment] | None) -> bool:
    match section:
        case "screen":
            return not lookup(recipe, "screen.enabled")
        case "warm_start":
            return not lookup(recipe, "warm_start.demonstrations")
        case "curriculum":
            is_of_a_file = lookup(recipe, "env.tasks") or getattr(env, "own_tasks", None)
            has_no_levels = is_of_a_file and env and not env.levels
            return bool(has_no_levels) and not lookup(recipe, "curriculum.retire_solved")
    return is_unused_role(section, recipe)


def _for_its_engine(settings: Tree) -> Tree:
    traits = traits_of(settings.get("engine"))
    unused = [*_IN_PROCESS] * (not traits.in_process) + ["server"] * (not traits.is_vllm)
    return {key: value for key, value in settings.items() if key not in unused}


def _used_by_environment(settings: Tree, env: type[Environment] | None, command: str) -> Tree:
    """Those that were set. The others are mostly limits on tools, turns and programs."""
    model = env.Settings if env else EnvSettings
    defaults = model.model_construct(name="").model_dump(mode="json")
    if settings.get("tasks"):  # this default depends on the command
        defaults["eval_share"] = 0 if command == "generate" else None
    return {key: value for key, value in settings.items() if value != defaults.get(key, ...)}


def _without_defaults(tree: Tree, model: type[BaseModel] | None, prefix: str) -> Tree:
    stated = {}
    for key, value in tree.items():
        name, field = prefix + key, model.model_fields.get(key) if model else None
        default = field.default if field else ...
        inner = _MODELS.get(name) or (type(default) if isinstance(default, BaseModel) else None)
        if isinstance(value, dict) and (inner or name == "env"):
            if section := _without_defaults(value, inner, f"{name}."):
                stated[key] = section
        elif value != default or (value not in (None, "", [], {}) and _is_stated(name)):
            stated[key] = value
    return stated


def _is_stated(name: str) -> bool:
    return any(f"{name}.".startswith(f"{own}.") for own in _STATED_AT_DEFAULT)
