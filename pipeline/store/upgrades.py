"""Brings what an earlier release stored up to date, so that its runs resume as they began."""

from collections.abc import Collection

from rollmill.pipeline.inputs.source import ALL_SPLITS
from rollmill.pipeline.recipe.files import Tree, lookup, with_fields
from rollmill.pipeline.recipe.secrets import without_secrets
from rollmill.pipeline.recipe.section import EnvSettings
from rollmill.pipeline.recipe.training import FIRST_DEFAULTS, LOSS_DEFAULTS
from rollmill.pipeline.store.formats import as_migrated

_ORIGINAL_DEFAULTS = "original_defaults"
"""A key of run.json: by dotted name, the defaults of the release that began the run."""
_SOURCES = ("env.tasks", "evaluation.file", "labels")
_EPISODE_FIELDS = {
    *("tools", "max_turns", "max_tool_calls", "max_sampled_tokens", "max_episode_tokens"),
    *("episode_timeout_s", "max_tool_result_chars"),
}


def upgraded(stored: Tree) -> Tree:
    """run.json as this release would have written it. The caller saves it, if the run resumes."""
    stored = as_migrated(without_secrets(stored))
    # A run from before episodes had the defaults, so any other value makes another run.
    defaults = {name: EnvSettings.model_fields[name].default for name in sorted(_EPISODE_FIELDS)}
    stored["recipe"] = stored["recipe"] | {"env": defaults | stored["recipe"]["env"]}
    if "seed" not in stored["recipe"]["sampling"]:
        stored = _from_first_release(stored)
    if "loss" not in (train := stored["recipe"]["train"]):
        # As stored: the built-in recipe that a user's file extends may no longer state them.
        first = {f"train.{name}": train.get(name, own) for name, own in FIRST_DEFAULTS.items()}
        stored[_ORIGINAL_DEFAULTS] = stored.get(_ORIGINAL_DEFAULTS, {}) | first
    stored["recipe"] = stored["recipe"] | {"train": upgraded_training(stored)}
    stored["recipe"] = with_upgraded_judge(stored["recipe"])
    env = stored["recipe"]["env"]
    if env["name"] == "rewards" and "pass_score" not in env:  # only full marks were correct
        strict = {"env.pass_score": 1.0}
        stored["recipe"] = with_fields(stored["recipe"], strict)
        stored[_ORIGINAL_DEFAULTS] = stored.get(_ORIGINAL_DEFAULTS, {}) | strict
    return stored


def upgraded_training(stored: Tree) -> Tree:
    """Before `train.loss`, PPO's defaults were stored as values, which suit no other loss."""
    train: Tree = stored["recipe"]["train"]
    if "loss" in train:
        return train
    flags = lookup(stored, "flags.fields") or {}
    defaults = LOSS_DEFAULTS["ppo"]._asdict()
    unset = (n for n in defaults if train.get(n) == defaults[n] and f"train.{n}" not in flags)
    return train | dict.fromkeys(unset) | {"loss": "ppo"}


def with_upgraded_judge(recipe: Tree) -> Tree:
    """Before `judge.verdict`, every verdict was written."""
    judge = recipe.get("judge")
    if not judge or "verdict" in judge:
        return recipe
    return recipe | {"judge": judge | {"verdict": "text"}}


def with_original_defaults(tree: Tree, stored: Tree, flags: Collection[str]) -> Tree:
    """They fill only what is unset, so a change to the recipe is still seen as one."""
    for name, value in stored.get(_ORIGINAL_DEFAULTS, {}).items():
        section = name.rpartition(".")[0]
        source_is_gone = section in _SOURCES and lookup(tree, section) is None
        if lookup(tree, name) is None and name not in flags and not source_is_gone:
            tree = with_fields(tree, {name: value})
    return tree


def _from_first_release(stored: Tree) -> Tree:
    """It had no `sampling.seed`, and other defaults for sampling, splits and amounts."""
    command, recipe = stored["command"], stored["recipe"]
    if command in ("train", "rescore"):  # they read no source, and sample nothing
        return stored
    defaults: Tree = {"sampling.temperature": 1.0, "sampling.top_p": 1.0}
    splits = {
        f"{name}.split": ALL_SPLITS
        for name in _SOURCES
        if lookup(recipe, name) and lookup(recipe, f"{name}.split") is None
    }
    if command == "generate" and lookup(recipe, "env.tasks"):
        # A built-in recipe's amounts also limited a user's file.
        defaults |= {name: recipe[name] for name in ("groups", "keep") if recipe[name]}
    seed = recipe["seed"] if command in ("run", "generate", "evaluate") else None
    flags = {name: value for name, value in stored["flags"]["fields"].items() if name not in splits}
    return stored | {
        "recipe": with_fields(recipe, splits | {"sampling.seed": seed}),
        "flags": stored["flags"] | {"fields": flags},
        _ORIGINAL_DEFAULTS: defaults | splits,
    }
