"""Resolves a curation's settings from a recipe, flags, and what the runs have stored."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rollmill.pipeline.datasets.curate.steps import STEPS, enabled_steps
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.paths import expanded
from rollmill.pipeline.recipe.files import Tree, read_recipe, resolve_path, with_fields
from rollmill.pipeline.recipe.schema import CurateSettings
from rollmill.pipeline.recipe.validation import validate_recipe
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.sources import RunSource

log = logging.getLogger(__name__)

_DEFAULT_STEPS = {"cut_off": True, "looping": True, "copied_groups": True}
_ALIASES = ("filter.min_pass_rate", "filter.max_pass_rate", "seed")


def resolve_settings(
    recipe: str | None, fields: Mapping[str, Any], sources: Sequence[RunSource], out: RunFolder
) -> CurateSettings:
    """`fields` have dotted names. If nothing names a step, the stored `curate` section is used."""
    fields = {_full_name(name): value for name, value in fields.items()}
    section: Any
    if recipe is not None:
        if (section := read_recipe(recipe, small=False).get("curate")) is None:
            raise InputError(f"The recipe {recipe} has no `curate:` section.")
        section = _anchored(_validated(section, {}, recipe), expanded(recipe).parent)
    elif fields.keys() - {"curate.seed"}:
        section = {}
    elif (section := _stored_section(sources[0], out)) is None:
        log.info("No step is named, so these run: --cut-off --looping --copied-groups")
        section = _DEFAULT_STEPS
    else:
        log.info(
            "No step is named, so those in the run's own recipe run. Any step's flag replaces them."
        )
    section = _anchored(_validated(section, fields, recipe or "of this curation"), Path())
    settings = CurateSettings.model_validate(section)
    used = {option for step in enabled_steps(settings) for option in step.options}
    for step in STEPS:
        for option in step.options:
            if f"curate.{option}" in fields and option not in used:
                flag = step.enabled_by[0].replace("_", "-")
                raise InputError(f"curate.{option} does nothing without --{flag}.")
    if not enabled_steps(settings):
        log.warning("Every step is off, so the rows are only copied.")
    return settings


def _stored_section(first: RunSource, out: RunFolder) -> Any:
    """What the first run's own recipe asks for, unless that has been done."""
    if out.is_run():  # it is only compared with, never run
        return out.description()["recipe"].get("curate")
    description = first.description()
    if description.get("command") == "curate":
        return None
    section = description["recipe"].get("curate")
    if isinstance(section, dict) and (section.get("where") or section.get("overlap")):
        # The run may be a stranger's, and both can read this machine's files.
        raise InputError(
            "The run's own `curate` section has SQL conditions or evaluation sets, which are only "
            "used when you name them: give --recipe, or the steps' flags."
        )
    return section


def _full_name(name: str) -> str:
    if name in _ALIASES:
        return f"curate.{name.removeprefix('filter.')}"
    if name.partition(".")[0] != "curate":
        raise InputError(
            f"--set {name}: curation takes only fields that begin with `curate.`, and the rest "
            "of the recipe is that of the first run."
        )
    return name


def _validated(section: Any, fields: Mapping[str, Any], name: str) -> CurateSettings:
    """Inside the least that makes a recipe, so that faults are named as in any other."""
    tree = {"env": "any", "policy": {"model": "any"}, "curate": section}
    recipe = validate_recipe(with_fields(tree, fields), name, env_settings=None)
    return recipe.curate or CurateSettings()


def _anchored(settings: CurateSettings, folder: Path) -> Tree:
    section = settings.model_dump()
    for source in section["overlap"]:
        source["path"] = resolve_path(source["path"], folder)
    return section
