"""A run keeps the built-in recipe and the defaults that it began with, whatever a release changes.

run.json holds that built-in recipe, and the names of the settings that were stated anywhere. A
resumed run reads the user's files over that copy, and takes every other setting as it is stored.
"""

from collections.abc import Collection, Iterator
from importlib import resources
from typing import Any

import yaml

from rollmill.pipeline.envs.registry import settings_class
from rollmill.pipeline.recipe.engine import ROLES
from rollmill.pipeline.recipe.files import (
    SOURCE_FIELDS,
    Tree,
    built_in_recipes,
    lookup,
    merged,
    read_built_in,
    read_recipe,
    read_with_small,
    with_fields,
)
from rollmill.pipeline.recipe.schema import Recipe
from rollmill.pipeline.recipe.server_args import ServerArgs
from rollmill.pipeline.recipe.validation import field_names

INHERITED = "inherited"
"""The key of run.json."""
_ACCESS = (
    *("base_url", "api_key_env", "headers", "server.env", "server.gpus", "batch", "price"),
    *("requests_per_minute", "tokens_per_minute"),
)
# An older run does not say which settings were stated. Only a user can have turned these on.
_ONLY_FROM_USERS = (
    *("batch", "ray", "wandb", "mirror", "env.unsafe_no_sandbox", "train.devices"),
    *(f"budget.{name}" for name in ("tokens", "dollars", "hours", "dollars_per_hour")),
    *(f"{role}.{name}" for role in ROLES for name in _ACCESS),
)


class Inheritance:
    """What one start of a run takes from rollmill. `stored` is the upgraded run.json, if any."""

    def __init__(self, name: str, *, small: bool, stored: Tree | None) -> None:
        self._name, self._small, self._stored = name, small, stored
        self._built_in: dict[str, Tree] = {}

    def read(self, own_only: Collection[str] = ()) -> Tree:
        return read_recipe(
            self._name, small=self._small, own_only=own_only, built_in=self._read_built_in
        )

    def record(self, tree: Tree) -> Tree:
        """For run.json. The user's values are left out, as a flag may have hidden a secret one."""
        return {"built_in": self._built_in, "stated": sorted(_names(tree))}

    def with_stored_defaults(self, tree: Tree) -> Tree:
        """They fill only what was never stated, so a change to the recipe is still seen as one."""
        if self._stored is None:
            return tree
        recipe = self._stored["recipe"]
        stated = lookup(self._stored, f"{INHERITED}.stated") or [
            name for name in _ONLY_FROM_USERS if lookup(recipe, name)
        ]
        env = _fitting_env(recipe["env"], lookup(tree, "env.name"))
        return _filled(tree, recipe | {"env": env}, set(stated))

    def _read_built_in(self, name: str) -> Tree:
        if name not in self._built_in:
            self._built_in[name] = self._as_begun(name)
        return self._built_in[name]

    def _as_begun(self, name: str) -> Tree:
        if self._stored is None:
            return read_built_in(name)
        if INHERITED in self._stored:
            return self._stored[INHERITED]["built_in"].get(name) or read_built_in(name)
        today, recipe = read_built_in(name), self._stored["recipe"]
        flags = self._stored["flags"]["fields"]
        own = with_fields(read_with_small(self._name, built_in=lambda _: {}), flags)
        if not self._began_with(name, today, own):
            return today
        # No copy was stored, so the run's own values stand for it.
        own_small = with_fields(own["small"] if isinstance(own.get("small"), dict) else {}, flags)
        small = today.get("small", {})
        if not self._stored["flags"]["small"]:
            return _restated(today, recipe, own) | {"small": small}
        # A `small` value wins over the top of the user's file, so it matters which there were.
        small = merged(small, _in_common(_first_small_settings().get(name, {}), recipe))
        top = _restated(today, recipe, merged(own, own_small))
        return top | {"small": _restated(small, recipe, own_small)}

    def _began_with(self, name: str, built_in: Tree, own: Tree) -> bool:
        """As far as a run without a record shows."""
        assert self._stored is not None
        if (first := self._stored["recipe_name"]) in built_in_recipes() or self._name == name:
            return bool(first == name)
        env = self._stored["recipe"]["env"]["name"]
        return bool(lookup(own, "env.name") or built_in["env"]["name"] == env)


def _names(tree: Tree, prefix: str = "") -> Iterator[str]:
    for key, value in tree.items():
        if not _is_unset_split(f"{prefix}{key}", value):
            yield f"{prefix}{key}"
        if isinstance(value, dict):
            yield from _names(value, f"{prefix}{key}.")


def _is_unset_split(name: str, value: object) -> bool:
    """The first release took null for all splits, and that is what its runs store."""
    return value is None and name.removesuffix(".split") in {*SOURCE_FIELDS} - {name}


def _fitting_env(stored: Tree, name: Any) -> Tree:
    """A user's own file may have moved or changed, which its hash tells later."""
    are_files = isinstance(name, str) and ".py" in name and ".py" in stored["name"]
    if name != stored["name"] and not are_files:
        return {}
    known = set(field_names(settings_class(name)))
    return {key: value for key, value in stored.items() if key in known}


def _filled(tree: Tree, stored: Tree, stated: Collection[str], prefix: str = "") -> Tree:
    filled = dict(tree)
    for key, value in stored.items():
        name, own = f"{prefix}{key}", tree.get(key)
        if key not in tree or _is_unset_split(name, own):
            is_in_every_recipe = isinstance(value, dict) and _has_default_section(name)
            if name in stated and not is_in_every_recipe:  # the user has taken it out
                continue
            filled[key] = own = {} if isinstance(value, dict) else value
        if isinstance(value, dict) and not name.endswith((".headers", ".server.env")):
            if name in SOURCE_FIELDS and isinstance(own, str):
                own = {"path": own}
            if isinstance(own, dict):
                filled[key] = _filled(own, value, stated, f"{name}.")
    return filled


def _has_default_section(name: str) -> bool:
    return name in Recipe.model_fields and Recipe.model_fields[name].default is not None


def _restated(built_in: Tree, stored: Tree, own: Any) -> Tree:
    """With the stored values, except where those came from the user."""
    own = own if isinstance(own, dict) else {}
    tree: Tree = {}
    for key, value in built_in.items():
        if isinstance(value, dict) and isinstance(stored.get(key), dict):
            tree[key] = _restated(value, stored[key], own.get(key))
        elif key == "args" and isinstance(own.get(key), list):  # those add to the built-in ones
            added, args = ServerArgs(own[key]).names, ServerArgs(value)
            overridden = args.words(without=args.names - added)
            tree[key] = overridden + ServerArgs(stored.get(key, [])).words(without=added)
        elif key in own:
            tree[key] = value
        elif key in stored:
            tree[key] = stored[key]
    return tree


def _in_common(tree: Tree, other: Any) -> Tree:
    if not isinstance(other, dict):
        return {}
    return {
        key: _in_common(value, other[key]) if isinstance(value, dict) else value
        for key, value in tree.items()
        if key in other and (isinstance(value, dict) or value == other[key])
    }


def _first_small_settings() -> dict[str, Tree]:
    text = resources.files("rollmill.data").joinpath("first_small_settings.yaml").read_text()
    return dict(yaml.safe_load(text))
