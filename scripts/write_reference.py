"""Writes docs/recipes.md and docs/commands.md from the models of the recipe and the commands.

Run it after changing a recipe key or a flag. A key is described by the docstring under its field.
"""

import ast
import functools
import inspect
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from rollmill.flows.commands import COMMANDS
from rollmill.flows.options import Command, Option, options_of
from rollmill.pipeline.envs.registry import BUILT_IN, settings_class
from rollmill.pipeline.inputs.source import Source
from rollmill.pipeline.recipe.schema import Recipe
from rollmill.pipeline.recipe.section import EnvSettings, RewardTerm

DOCS = Path(__file__).parents[1] / "docs"

_NOTICE = "<!-- Written by scripts/write_reference.py. Edit that, or the models it reads. -->"
_RECIPES_OPENING = """\
# Recipe keys

```sh
rollmill generate letter-counting --small --set sampling.group_size=4 --set filter.max_pass_rate=0.9
```

Set a key in a [recipe file](getting-started.md#recipes), or by its dotted name with `--set`. The
defaults are those of a recipe that extends nothing; the [built-in recipes](../flows/recipes) change
many. A file may also have `extends` and `small`."""
_COMMANDS_OPENING = """\
# Commands

```sh
rollmill --help
rollmill generate --help
```

`--help` shows a command's flags, with examples. Results go to standard output, and progress to
standard error. With `--json`, what your own functions print goes to standard error too.
Each command is also a [Python function](python.md).

| Exit code | Meaning |
|---|---|
| 0 | done |
| 2 | bad input: a recipe, flag, file, model, URL or key |
| 3 | stopped short: a budget is spent, fewer groups were kept than `--keep`, failed requests left \
tasks unsampled, or most tasks got no score |
| 1 | anything else, including Ctrl-C |"""
_LONGEST_DEFAULT = 45
_SHARED_BY = 3


def pages() -> dict[Path, str]:
    return {
        DOCS / "recipes.md": _page(_RECIPES_OPENING, _recipe_sections()),
        DOCS / "commands.md": _page(_COMMANDS_OPENING, _command_sections()),
    }


def _page(opening: str, parts: Iterable[str]) -> str:
    return "\n\n".join([_NOTICE, opening, *parts]) + "\n"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"

    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows)])


def _code(text: str) -> str:
    return f"```` {text} ````" if "`" in text else f"`{text}`"


def _codes(texts: Iterable[str]) -> str:
    return ", ".join(map(_code, texts))


def _link(text: str, title: str) -> str:
    return f"[{text}](#{re.sub(r'[^a-z_ -]', '', title.lower()).replace(' ', '-')})"


# The recipe.


def _recipe_sections() -> Iterator[str]:
    reused: dict[type[BaseModel], str] = {Source: "Input file", RewardTerm: "Reward function"}
    titles = dict(reused)
    yield from _section(Recipe, "Top level", "", titles)
    for model, title in reused.items():
        yield from _section(model, title, "", titles)


def _section(
    model: type[BaseModel], title: str, prefix: str, titles: dict[type[BaseModel], str]
) -> Iterator[str]:
    """Its table, then those of the sections in it that `titles` does not have yet."""
    is_environment = issubclass(model, EnvSettings) and model is not EnvSettings
    yield f"{'#' * (max(prefix.count('.'), 1) + 1 + is_environment)} {title}"
    fields = dict(model.model_fields)
    if is_environment:
        fields = {n: field for n, field in fields.items() if n not in EnvSettings.model_fields}
    elif twin := _nearly_the_same(model, titles):
        others = [name for name in twin.model_fields if name not in fields]
        yield f"The keys of {_link(titles[twin], titles[twin])} except {_codes(others)}, and:"
        fields = {name: field for name, field in fields.items() if name not in twin.model_fields}

    rows, new = [], []
    for name, field in fields.items():
        about, name = description(model, name), field.alias or name
        for inner in _models_in(field.annotation):
            if inner not in titles:
                titles[inner] = _code(prefix + name)
                new.append((inner, f"{prefix}{name}."))
            about += f" {_link('Keys', titles[inner])}."
        if get_origin(field.annotation) is Literal:
            choices = get_args(field.annotation)
            if any(_code(choice) not in about for choice in choices):
                about += f" One of {_codes(choices)}."
        rows.append([_code(name), _default(field), about])
    yield _table(["Key", "Default", "Meaning"], rows)

    for inner, inner_prefix in new:
        yield from _section(inner, titles[inner], inner_prefix, titles)
    if model is EnvSettings:
        for settings, names in _environments().items():
            yield from _section(settings, f"`env` of {_codes(names)}", prefix, titles)


def _environments() -> dict[type[BaseModel], list[str]]:
    names: dict[type[BaseModel], list[str]] = {}
    for name in BUILT_IN:
        names.setdefault(settings_class(name), []).append(name)
    names.pop(EnvSettings, None)  # those with no keys of their own
    return names


def _nearly_the_same(model: type[BaseModel], listed: Iterable[type[BaseModel]]) -> Any:
    """An earlier section with which it inherits most of its keys, as `judge` does with `policy`."""
    earlier = list(itertools.takewhile(lambda other: other is not model, listed))
    bases: list[Any] = [base for base in model.__mro__[1:] if issubclass(base, BaseModel)]
    large = (base for base in bases if len(base.model_fields) >= 10)
    return next((other for base in large for other in earlier if other.__base__ is base), None)


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.default
    if value in (None, "", [], {}) or isinstance(value, BaseModel):
        return ""
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    return _code(text) if len(text) <= _LONGEST_DEFAULT else "built in"


def description(model: type[BaseModel], name: str) -> str:
    owner = next(cls for cls in model.__mro__ if name in inspect.get_annotations(cls))
    if name not in _docstrings(owner):
        raise LookupError(f"{owner.__name__}.{name} needs a docstring, for the manual.")
    return _docstrings(owner)[name]


@functools.cache
def _docstrings(model: type) -> dict[str, str]:
    """Pydantic can collect these too, but would read the source at every command's start."""
    [definition] = ast.parse(inspect.getsource(model)).body
    found = {}
    for pair in itertools.pairwise(ast.iter_child_nodes(definition)):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(ast.Constant(str(text))):
                found[name] = " ".join(text.split())
    return found


# The commands.


def _command_sections() -> Iterator[str]:
    rows = {model: [_flag_row(o) for o in options_of(model)] for model in COMMANDS.values()}
    for model in rows:
        rows[model] += [("`--json`", "print the results as JSON", "")] * model.has_json
    every = [row for own in rows.values() for row in own if row[0].startswith("`--")]
    shared = [row for row in dict.fromkeys(every) if every.count(row) >= _SHARED_BY]

    for model, own in rows.items():
        yield f"## `{model.command}`"
        yield f"{_code(_usage(model))}: {' '.join((inspect.getdoc(model) or '').split())}"
        if special := [row[:2] for row in own if row not in shared and row[0].startswith("`--")]:
            yield _table(["Flag", "Meaning"], special)
        if common := [re.findall(r"--[\w-]+", row[0])[0] for row in own if row in shared]:
            yield f"{_link('Shared flags', 'Shared flags')}: {_codes(common)}."
    yield "## Shared flags"
    yield _table(["Flag", "Meaning", "Sets the recipe key"], shared)


def _usage(model: type[Command]) -> str:
    arguments = [option.metavar or "" for option in options_of(model) if option.positional]
    return " ".join(["rollmill", model.command, *arguments])


def _flag_row(option: Option) -> tuple[str, str, str]:
    value = "|".join(option.choices) or option.metavar
    flag = value if option.positional else f"{option.flag} {value or ''}".rstrip()
    about = option.help + "; repeatable" * (option.repeats or option.is_map)
    if option.required:
        about += " (required)"
    elif option.default:
        about += f" (default: {option.default})"
    return _code(flag or ""), about, _code(option.sets) if option.sets else ""


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
