"""Brings what an earlier release stored up to date, so that its runs resume as they began."""

from rollmill.pipeline.inputs.source import ALL_SPLITS
from rollmill.pipeline.recipe.files import SOURCE_FIELDS, Tree, lookup, with_fields
from rollmill.pipeline.recipe.secrets import without_secrets
from rollmill.pipeline.recipe.section import EnvSettings
from rollmill.pipeline.recipe.training import LOSS_DEFAULTS
from rollmill.pipeline.store.formats import as_migrated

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
    stored["recipe"] = stored["recipe"] | {"train": upgraded_training(stored)}
    stored["recipe"] = with_upgraded_judge(stored["recipe"])
    env = stored["recipe"]["env"]
    if env["name"] == "rewards" and "pass_score" not in env:  # only full marks were correct
        stored["recipe"] = with_fields(stored["recipe"], {"env.pass_score": 1.0})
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


def _from_first_release(stored: Tree) -> Tree:
    """It had no `sampling.seed`, and read all splits of a source that named none."""
    command, recipe = stored["command"], stored["recipe"]
    if command in ("train", "rescore"):  # they read no source, and sample nothing
        return stored
    splits = {
        f"{name}.split": ALL_SPLITS
        for name in SOURCE_FIELDS
        if lookup(recipe, name) and lookup(recipe, f"{name}.split") is None
    }
    seed = recipe["seed"] if command in ("run", "generate", "evaluate") else None
    flags = {name: value for name, value in stored["flags"]["fields"].items() if name not in splits}
    return stored | {
        "recipe": with_fields(recipe, splits | {"sampling.seed": seed}),
        "flags": stored["flags"] | {"fields": flags},
    }
