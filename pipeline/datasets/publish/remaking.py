"""The commands, and the recipe files for them, that make a run again."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field

from rollmill.pipeline.datasets.publish.description import has_known_parents, public_description
from rollmill.pipeline.datasets.publish.markdown import as_yaml, code
from rollmill.pipeline.datasets.publish.origins import is_commit
from rollmill.pipeline.datasets.publish.scrubbing import Scrubber
from rollmill.pipeline.recipe.files import Tree, lookup, parse_value, with_fields

_ADDRESS = {
    "policy": ("--base-url", "URL"),
    "judge": ("--judge-url", "JUDGE_URL"),
    "rewriter": ("--set", "rewriter.base_url=REWRITER_URL"),
}
_ROLES = {
    **dict.fromkeys(("run", "generate", "evaluate"), tuple(_ADDRESS)),
    **dict.fromkeys(("score", "rescore"), ("judge",)),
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
            "supply your own, also for words in capitals. Sampling may give other tokens. "
            "The recipe holds the seed; for new answers, change `sampling.seed`.",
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
        parents = [
            folders.get(own["run_id"], own.get("path", "RUN")) for own in public.get("parents", [])
        ]
        recipe = _pinned(public)
        match command:
            case "train":
                words = [*parents, *_set(public["flags"]["fields"])]
            case "import":
                words = _importing(public)
            case "curate" | "rescore":
                words = [*parents, "--recipe", file]
            case "generate":
                # Only as flags do these go through a file more than once.
                fields = public["flags"]["fields"]
                amounts = [name for name in ("groups", "keep") if fields.get(name)]
                words = [file, *(w for name in amounts for w in (f"--{name}", str(fields[name])))]
            case _:
                words = [file]
        if command == "curate" and has_known_parents(private, descriptions):
            recipe = {"curate": recipe["curate"]}
        if file in words:
            made.recipes[file] = as_yaml(recipe)
        roles = _ROLES.get(command, ())
        words += [w for r in roles if lookup(private, f"recipe.{r}.base_url") for w in _ADDRESS[r]]
        made.commands.append(shlex.join(["rollmill", command, *words, "--out", folder]))
    return made


def _importing(description: Tree) -> list[str]:
    own = description["import"] | {"model": lookup(description, "recipe.policy.model")}
    given = [key for key in ("model", "env", "correct_from", "temperature") if own[key] is not None]
    flags = [word for key in given for word in (f"--{key.replace('_', '-')}", str(own[key]))]
    return [own["file"], *flags, *["--skip-bad-lines"] * bool(lookup(own, "counts.skipped_lines"))]


def _pinned(description: Tree) -> Tree:
    recipe: Tree = description["recipe"]
    revision = description.get("model_revision")
    return with_fields(recipe, {"policy.revision": revision}) if is_commit(revision) else recipe


def _set(fields: Tree) -> list[str]:
    def typed(value: object) -> str:
        is_plain = isinstance(value, str) and parse_value(value) == value
        return str(value) if is_plain else json.dumps(value)

    return [word for name, value in fields.items() for word in ("--set", f"{name}={typed(value)}")]
