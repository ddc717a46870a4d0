"""The defaults that depend on the command. A run that has begun keeps those that it stored."""

import secrets
from collections.abc import Collection

from rollmill.pipeline.envs.row_environment import RowSettings
from rollmill.pipeline.recipe.fields import Recipe
from rollmill.pipeline.recipe.files import Tree, lookup


def draw_seed() -> int:
    return secrets.randbits(31)


def with_command_defaults(
    recipe: Recipe, command: str, flags: Collection[str], stored: Tree | None
) -> Recipe:
    """`stored` is the recipe in run.json."""
    if command not in ("run", "generate", "evaluate"):
        return recipe
    if recipe.sampling.seed is None:
        recipe = _with(recipe, "sampling", seed=_sampling_seed(recipe, stored))
    if not isinstance(recipe.env, RowSettings) or recipe.env.tasks is None:
        return recipe
    if command == "evaluate":
        return _on_given_file(recipe, flags, stored)
    if "eval_share" in recipe.env.model_fields_set or (command == "run" and recipe.train.enabled):
        return recipe
    return _with(recipe, "env", eval_share=lookup(stored, "env.eval_share") or 0.0)


def _sampling_seed(recipe: Recipe, stored: Tree | None) -> int:
    if stored is not None:
        return int(stored["sampling"].get("seed", stored["seed"]))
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
