"""What a teacher changes in a run's settings."""

from collections.abc import Collection
from pathlib import Path

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.models.policy import base_model_of, is_whole
from rollmill.pipeline.paths import split_best
from rollmill.pipeline.recipe.files import Tree, lookup, with_fields
from rollmill.pipeline.store.policies import find_policy

_NEVER_ASK = ("evaluate", "score", "calibrate")


def with_teacher(tree: Tree, command: str, flags: Collection[str], stored: Tree | None) -> Tree:
    """Afterwards the recipe has a teacher only if the command asks one."""
    if command in ("train", "rescore"):
        return tree
    trains = command == "run" and lookup(tree, "train.enabled") is not False
    distils = lookup(tree, "train.algo") == "distill"
    if tree.get("teacher") is None:
        if trains and distils:
            raise InputError(
                "Distillation needs a teacher: give --set teacher.model=NAME, or for a policy that "
                "a run has trained, --set teacher.policy=RUN."
            )
        return tree
    if trains and not distils and any(name.partition(".")[0] == "teacher" for name in flags):
        raise InputError("Only distillation learns from a teacher: add --algo distill.")
    if command in _NEVER_ASK or (trains and not distils):
        return tree | {"teacher": None}
    return with_fields(tree, _defaults(tree, flags) | _policy_and_model(tree, flags, stored))


def _defaults(tree: Tree, flags: Collection[str]) -> Tree:
    """A teacher has something to say of every reply, also if all of a group's are wrong alike."""
    defaults: Tree = {}
    if lookup(tree, "filter.keep") != "signal":
        defaults |= {"filter.keep": "all", "screen.enabled": False}
    if "max_format_error_rate" not in tree:
        defaults["max_format_error_rate"] = 1.0
    if lookup(tree, "teacher.base_url") and (
        "teacher.base_url" in flags or not lookup(tree, "teacher.engine")
    ):
        defaults["teacher.engine"] = "vllm"
    return {name: value for name, value in defaults.items() if name not in flags}


def _policy_and_model(tree: Tree, flags: Collection[str], stored: Tree | None) -> Tree:
    """A run that is named as the teacher may train on, so its policy's own folder is stored."""
    if not isinstance(named := lookup(tree, "teacher.policy"), str):
        return {}
    earlier = lookup(stored, "recipe.teacher.policy")
    is_as_before = (lookup(stored, "flags.fields") or {}).get("teacher.policy", named) == named
    if earlier and is_as_before and Path(earlier).parent.parent == Path(split_best(named)[0]):
        named = earlier
    folder = find_policy(named)
    fields: Tree = {"teacher.policy": str(folder)}
    if is_whole(folder):
        return fields | {"teacher.model": str(folder), "teacher.revision": None}
    model, revision = base_model_of(folder)
    if model and "teacher.model" not in flags:
        fields |= {"teacher.model": model, "teacher.revision": revision}
    return fields
