"""Reads a chain: named steps, each a recipe, a curation or an export, and what they share."""

import difflib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.paths import expanded
from rollmill.pipeline.recipe.files import (
    Tree,
    built_in_recipes,
    lookup,
    merged,
    parse_file,
    with_fields,
    with_own_paths,
)
from rollmill.pipeline.recipe.schema import Recipe

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")
_OF_THE_SOURCE = ("where", "explode", "all_rows")
_AMOUNTS = ("groups", "keep")
_STEP_KEYS = ("name", "from", "extends", "export", *_OF_THE_SOURCE)
_DEFAULT_RECIPE = "prompts"
BUDGET_UNITS = ("tokens", "dollars", "hours")


@dataclass(frozen=True)
class ChainStep:
    name: str
    kind: Literal["generate", "curate", "export"]
    source: str | None
    """The step whose rows it reads. None: it has tasks of its own."""
    settings: Tree
    """Its recipe, with the shared settings in it; or the options of its export."""
    flags: Tree = field(default_factory=dict)
    """Those of the chain's that the step does not set itself, by dotted name."""


@dataclass(frozen=True)
class Chain:
    steps: list[ChainStep]
    budget: Tree
    """By unit, for all steps together."""


def read_chain(given: str | Tree, flags: Mapping[str, Any]) -> Chain:
    """`given` is a file, or what one would hold. `flags` change the shared settings."""
    if isinstance(given, str):
        if not (path := expanded(given)).is_file():
            raise InputError(f"There is no chain file {given}.")
        tree, folder = parse_file(path), path.resolve().parent
    else:
        tree, folder = dict(given), Path.cwd()
    listed = tree.pop("steps", None)
    if not (isinstance(listed, list) and listed):
        raise InputError("A chain needs `steps`: a list, in which each has a `name`.")
    _refuse_unknown(tree, {*Recipe.model_fields, "extends", "small"} - {"curate"}, "The chain")

    # As flags, amounts would go through a step's rows more than once, and the others are divided.
    in_tree = (*_AMOUNTS, "budget", "mirror")
    own = {name: value for name, value in flags.items() if name.partition(".")[0] in in_tree}
    shared = with_fields(_with_paths(tree, folder), own)
    flags = {name: value for name, value in flags.items() if name not in own}
    budget = {unit: most for unit in BUDGET_UNITS if (most := lookup(shared, f"budget.{unit}"))}

    steps: list[ChainStep] = []
    for number, entry in enumerate(listed, 1):
        name = _name_of(entry, number, steps)
        try:
            steps.append(_step(name, entry, steps, shared, flags, folder))
        except InputError as error:
            raise InputError(f"Step {name}: {error}") from None
    return Chain(steps, budget)


def _name_of(entry: object, number: int, earlier: list[ChainStep]) -> str:
    name = entry.get("name") if isinstance(entry, dict) else None
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise InputError(
            f"Step {number} needs a `name` for its folder: a letter, then letters, digits, - and _."
        )
    if name.lower() in (step.name.lower() for step in earlier):
        raise InputError(f"Two steps are named {name}.")
    return name


def _step(
    name: str, entry: Tree, earlier: list[ChainStep], shared: Tree, flags: Tree, folder: Path
) -> ChainStep:
    _refuse_unknown(entry, {*Recipe.model_fields, "small", *_STEP_KEYS}, "It")
    own = {key: value for key, value in entry.items() if key not in ("name", "from")}
    source = _source_of(entry, earlier)
    if "curate" not in own and "export" not in own:
        return _generate_step(name, own, source, "from" in entry, shared, flags, folder)

    kind: Literal["curate", "export"] = "export" if "export" in own else "curate"
    if len(own) > 1:
        raise InputError(
            f"`{kind}` is a step by itself, so `{min(own.keys() - {kind})}` belongs under it or in "
            "another step."
        )
    if not (isinstance(own[kind], dict) and own[kind]):
        raise InputError(f"`{kind}` is a section, and should hold `key: value` lines.")
    if source is None:
        raise InputError(f"There is nothing to {kind} yet: the first step must be a recipe.")
    if kind == source.kind == "curate":
        raise InputError(f"It curates the curation {source.name}. Put both in one step.")
    settings = with_own_paths(own, folder) if kind == "curate" else own[kind]
    return ChainStep(name, kind, source.name, settings)


def _generate_step(
    name: str,
    own: Tree,
    source: ChainStep | None,
    names_source: bool,
    shared: Tree,
    flags: Tree,
    folder: Path,
) -> ChainStep:
    of_source = {f"env.tasks.{key}": own.pop(key) for key in _OF_THE_SOURCE if key in own}
    own = _with_paths(own, folder)
    if source is not None:  # the shared tasks are the first step's
        flags = {key: value for key, value in flags.items() if not key.startswith("env.tasks")}
        if isinstance(env := shared.get("env"), dict):
            shared = shared | {"env": {key: value for key, value in env.items() if key != "tasks"}}
    if isinstance(lookup(own, "env.tasks"), str) or lookup(own, "env.tasks.path"):
        if names_source:
            raise InputError("It has both `from` and its own env.tasks. Give one.")
        source = None
    flags = {
        key: value
        for key, value in flags.items()
        if lookup(own, key) is None or key.startswith("env.tasks")
    }
    if isinstance(mirror := shared.get("mirror"), str):  # a mirror holds one run
        shared = shared | {"mirror": f"{mirror.rstrip('/')}/{name}"}
    recipe = with_fields(merged({"extends": _DEFAULT_RECIPE} | shared, own), of_source)
    return ChainStep(name, "generate", source.name if source else None, recipe, flags)


def _source_of(entry: Tree, earlier: list[ChainStep]) -> ChainStep | None:
    runs = [step for step in earlier if step.kind != "export"]
    if "from" not in entry:
        return runs[-1] if runs else None
    for step in runs:
        if step.name == entry["from"]:
            return step
    names = ", ".join(step.name for step in runs) or "none"
    raise InputError(
        f"`from` is {entry['from']!r:.70}, which is no earlier step with rows. Those are: {names}."
    )


def _with_paths(tree: Tree, folder: Path) -> Tree:
    """So that the recipe means the same in the chain's folder."""
    tree = with_own_paths(tree, folder)
    if "extends" in tree and (parent := str(tree["extends"])) not in built_in_recipes():
        path = folder / expanded(parent)
        return tree | {"extends": str(path) if path.is_file() else parent}
    return tree


def _refuse_unknown(tree: Tree, known: Collection[str], what: str) -> None:
    for key in map(str, tree):
        if key not in known:
            near = difflib.get_close_matches(key, known, n=1, cutoff=0.7)
            hint = f" Did you mean '{near[0]}'?" if near else ""
            if key in ("tasks", "template", "system", "schema", "rewards"):
                hint = " It belongs under `env:`."
            elif key == "recipe":
                hint = " Name a recipe with `extends`."
            raise InputError(f"{what} has the unknown key '{key:.70}'.{hint}")
