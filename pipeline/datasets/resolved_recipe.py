"""`rollmill recipe`: every setting of a recipe or a stored run, as YAML that can be run again."""

import logging
from typing import Any, NamedTuple

import yaml

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.paths import expanded, is_url
from rollmill.pipeline.recipe.engine import ROLES
from rollmill.pipeline.recipe.files import Tree, built_in_recipes, lookup, read_recipe, with_fields
from rollmill.pipeline.recipe.secrets import secrets_replaced, without_secrets
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.run_settings import Invocation, differences, resolve
from rollmill.pipeline.store.sources import open_source
from rollmill.pipeline.store.upgrades import upgraded
from rollmill.pipeline.text import printable

log = logging.getLogger(__name__)

# Not `<hidden>`, which passes for a special token: a recipe that still has this one is refused.
_HIDDEN = "REDACTED"
# Validation lets these hold only the names of environment variables.
_VARIABLE_NAMES = [f"{role}.{name}" for role in ROLES for name in ("api_key_env", "headers")]
_NOT_FOR_A_NEW_RUN = {
    "mirror": (None, "a new run would resume from that mirror"),
    "env.unsafe_no_sandbox": (False, "only your own flag lifts the sandbox"),
}


class ResolvedRecipe(NamedTuple):
    tree: Tree
    notes: list[str]

    def as_yaml(self) -> str:
        comments = "".join(f"# {' '.join(note.split())}\n" for note in self.notes)
        text = yaml.dump(self.tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)
        return printable(comments + text)


def resolved_recipe(invocation: Invocation) -> ResolvedRecipe:
    """`invocation.recipe` may name a run."""
    name = invocation.recipe
    is_run = name not in built_in_recipes() and (is_url(name) or _is_folder(name))
    if is_run and (invocation.small or invocation.fields):
        raise InputError(
            "A run's recipe is printed as it ran, so it takes no flags. Save it with "
            "`> recipe.yaml`, and give the flags with that file."
        )
    tree, notes = _of_run(name) if is_run else _of_file(invocation)
    shown = secrets_replaced(tree, _HIDDEN, ())
    names = {field: own for field in _VARIABLE_NAMES if (own := lookup(tree, field))}
    shown = with_fields(shown, names)
    for field, _, _ in differences(tree, shown):
        notes.append(f"{field} holds what looks like a key, which is shown as {_HIDDEN}.")
        log.warning("%s", notes[-1])
    return ResolvedRecipe(shown, notes)


def _is_folder(name: str) -> bool:
    try:
        return expanded(name).is_dir()
    except OSError:
        return False


def _of_file(invocation: Invocation) -> ResolvedRecipe:
    recipe = resolve(invocation, None)[1]
    tree = recipe.model_dump(mode="json")
    if "seed" not in recipe.model_fields_set:  # written out, it would decide the sampling too
        del tree["seed"]
        stated = with_fields(
            read_recipe(invocation.recipe, small=invocation.small), invocation.fields
        )
        if lookup(stated, "sampling.seed") is None:  # each run draws its own
            tree["sampling"]["seed"] = None
    return ResolvedRecipe(
        tree, [f"{invocation.recipe}, as `rollmill {invocation.command}` reads it."]
    )


def _of_run(name: str) -> ResolvedRecipe:
    """None of the run's code is loaded, and its data may be damaged."""
    folder = RunFolder(expanded(name).absolute())
    if not is_url(name) and not folder.is_run() and (folder.path / "recipe.yaml").is_file():
        raise InputError(f"{name} is no run. Did you mean {name.rstrip('/')}/recipe.yaml?")
    description = (folder if folder.is_run() else open_source(name)).description()
    tree, command = description["recipe"], description.get("command")
    if "flags" in description and "sampling" in tree:  # a bare dataset has neither
        tree = upgraded(description)["recipe"]
        tree["env"] = dict.fromkeys(description["recipe"]["env"]) | tree["env"]  # in its order
    notes = [f"The recipe of {name}, which `rollmill {command}` made."]
    if without_secrets(description["recipe"]) != description["recipe"]:
        notes.append("A key in its extra_body is left out. Write '${NAME}' in its place.")
    for field, (value, why) in _NOT_FOR_A_NEW_RUN.items():
        if lookup(tree, field):
            tree = with_fields(tree, {field: value})
            notes.append(f"Its {field} is turned off here: {why}.")
    return ResolvedRecipe(tree, notes)


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        """A prompt reads as written. Only in double quotes is an escape read back."""
        style = '"' if printable(data) != data else "|" if "\n" in data else None
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.represent_str)
