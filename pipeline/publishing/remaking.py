"""The commands, and the recipe files for them, that make a run again."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field

from rollmill.pipeline.publishing.description import public_description
from rollmill.pipeline.publishing.markdown import as_yaml, code
from rollmill.pipeline.publishing.origins import is_commit
from rollmill.pipeline.publishing.scrubbing import Scrubber
from rollmill.pipeline.recipe.files import Tree, lookup, with_fields

_FROM_A_RECIPE = ("run", "generate", "score", "evaluate")
_ADDRESSES = {
    "policy": "--base-url URL",
    "judge": "--judge-url JUDGE_URL",
    "rewriter": "--set rewriter.base_url=REWRITER_URL",
}


@dataclass
class Remake:
    commands: list[str] = field(default_factory=list)
    recipes: dict[str, str] = field(default_factory=dict)
    """Each file's content, by its name."""

    def paragraphs(self, publishing: str) -> list[str]:
        recipes = [
            f"<details><summary>{name}</summary>\n\n{code('yaml', content)}\n\n</details>"
            for name, content in self.recipes.items()
        ]
        return [
            "## To make it again",
            code("sh", "\n".join([*self.commands, publishing])),
            "Server addresses were taken out, and local files and folders are given by name only: "
            "supply your own, also for words in capitals. Sampling may give other tokens.",
            *(["## Recipe", *recipes] if recipes else []),
        ]


def remake(descriptions: Sequence[Tree], scrubber: Scrubber) -> Remake:
    """The last run is made in the folder `run`."""
    made = Remake()
    folders = {own["run_id"]: f"run-{number}" for number, own in enumerate(descriptions, 1)}
    folders[descriptions[-1]["run_id"]] = "run"
    for private in descriptions:
        public, folder = public_description(private, scrubber), folders[private["run_id"]]
        file, command = f"{folder.replace('run', 'recipe')}.yaml", public.get("command", "generate")
        parents = [folders.get(p["run_id"], p["path"]) for p in public.get("parents", [])]
        words, recipe = parents, None
        if command in _FROM_A_RECIPE:
            words, recipe = [file], _pinned(public)
        elif command == "rescore":
            words, recipe = [*parents, "--recipe", file], _pinned(public)
        elif command == "train":
            words = [*parents, *_set(public["flags"]["fields"])]
        if recipe is not None:
            made.recipes[file] = as_yaml(recipe)
        roles = _ADDRESSES if command in ("run", "generate", "evaluate") else ["judge"]
        served = [
            _ADDRESSES[role]
            for role in roles
            if command in (*_FROM_A_RECIPE, "rescore")
            and lookup(private, f"recipe.{role}.base_url")
        ]
        made.commands.append(
            " ".join([shlex.join(["rollmill", command, *words]), *served, "--out", folder])
        )
    return made


def _pinned(description: Tree) -> Tree:
    recipe: Tree = description["recipe"]
    revision = description.get("model_revision")
    return with_fields(recipe, {"policy.revision": revision}) if is_commit(revision) else recipe


def _set(fields: Tree) -> list[str]:
    def typed(value: object) -> str:
        is_plain = isinstance(value, str) and not (value[:1] in "[{'\"-" or value[0].isdigit())
        return str(value) if is_plain else json.dumps(value)

    return [word for name, value in fields.items() for word in ("--set", f"{name}={typed(value)}")]
