"""The options model: a command's flags, flow parameters and Python keywords, declared once.

A command is a subclass of `Command`. Its docstring is its help, each field is an `argument` or an
`option`, and `execute` does the work.
"""

import dataclasses
import difflib
import functools
import inspect
import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass
from types import NoneType, UnionType
from typing import (
    Any,
    ClassVar,
    Literal,
    Self,
    dataclass_transform,
    get_args,
    get_origin,
    get_type_hints,
)

from rollmill.flows.display import CommandOutput
from rollmill.pipeline.errors import InputError

REQUIRED: Any = MISSING


def argument(metavar: str, help: str, *, default: Any = REQUIRED) -> Any:
    """A positional argument. A list takes one value or more."""
    about = {"metavar": metavar, "help": help, "positional": True}
    return dataclasses.field(default=default, metadata=about)


def option(
    help: str,
    metavar: str | None = None,
    *,
    default: Any = None,
    choices: Sequence[str] = (),
    sets: str | None = None,
    negated: bool = False,
) -> Any:
    """A flag. A bool is a switch, a list may be repeated, and a dict takes `KEY=VALUE`.

    Its value goes to the dotted recipe field `sets`, or its opposite if it is `negated`.
    """
    about = {"help": help, "metavar": metavar, "choices": choices, "sets": sets, "negated": negated}
    return dataclasses.field(default=default, metadata=about)


@dataclass(frozen=True, kw_only=True)
class Option:
    """One field of a command."""

    name: str
    type: Any
    """Of one value: without `| None`, and without the list of an option that `repeats`."""
    repeats: bool
    default: Any
    help: str
    metavar: str | None
    positional: bool = False
    choices: Sequence[str] = ()
    sets: str | None = None
    negated: bool = False

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def required(self) -> bool:
        return self.default is REQUIRED

    @property
    def is_map(self) -> bool:
        return get_origin(self.type) is dict

    def parameter(self) -> inspect.Parameter:
        """For a signature, where one value may stand for a list of one."""
        kind: Any = Literal[tuple(self.choices)] if self.choices else self.type
        kind = kind | list[kind] if self.repeats else kind
        return inspect.Parameter(
            self.name,
            inspect.Parameter.POSITIONAL_OR_KEYWORD
            if self.positional
            else inspect.Parameter.KEYWORD_ONLY,
            default=inspect.Parameter.empty if self.required else self.default,
            annotation=kind | None if self.default is None else kind,
        )

    def checked(self, value: Any) -> Any:
        """Ranges and the like are left to the recipe's model, or to the code that is called."""
        if value is None or value == []:
            if self.required:
                raise InputError(f"'{self.name}' is missing.")
            return self.default
        values = value if isinstance(value, list) and (self.repeats or self.positional) else [value]
        for one in values:
            if self.choices and one not in self.choices:
                raise InputError(f"{self.name} is one of {', '.join(self.choices)}, not {one!r}.")
        if self.type is bool and value not in (True, False):  # `public="no"` must not mean yes
            raise InputError(f"{self.name} is True or False, not {value!r}.")
        if self.is_map and not isinstance(value, dict):
            raise InputError(f"{self.name} is a map of dotted recipe fields, not {value!r}.")
        if len(values) > 1 and not self.repeats:
            raise InputError(f"Give one {self.metavar}, not {len(values)}.")
        return values if self.repeats else values[0]


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Options:
    """Every subclass is a frozen dataclass. Commands share fields by inheriting them."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True, eq=False, repr=False)(cls)


class Command(Options):
    command: ClassVar[str]
    examples: ClassVar[Sequence[str]] = ("",)
    """What follows `rollmill COMMAND` in each."""
    has_json: ClassVar[bool] = False
    """Whether `--json` prints the figures in place of the summary."""

    def execute(self) -> CommandOutput:
        """Imports what it calls, so that `--help` does not wait for Arrow, Prefect or torch."""
        raise NotImplementedError

    @classmethod
    def parse(cls, /, *arguments: Any, **keywords: Any) -> Self:
        """From a call's values. None stands for a value that was not given."""
        options = {option.name: option for option in options_of(cls)}
        for unknown in sorted(keywords.keys() - options.keys()):
            close = difflib.get_close_matches(unknown, options, 1)
            hint = f" Did you mean {close[0]}?" if close else ""
            raise InputError(f"`{cls.command}` has no flag '{unknown}'.{hint}")
        names = [name for name, option in options.items() if option.positional]
        if arguments and names and options[names[0]].repeats:
            arguments = (flattened(plain(arguments)),)
        given = dict(zip(names, arguments, strict=False))
        if len(arguments) > len(names) or given.keys() & keywords.keys():
            raise InputError(f"`{cls.command}` takes these arguments: {', '.join(names)}.")
        values = plain(given | keywords)
        return cls(**{name: option.checked(values.get(name)) for name, option in options.items()})

    def recipe_fields(self) -> dict[str, Any]:
        """What the flags that were given set in the recipe, by dotted name."""
        return {
            option.sets: not value if option.negated else value
            for option in options_of(type(self))
            if option.sets and (value := getattr(self, option.name)) is not None
        }


def options_of(model: type[Command]) -> tuple[Option, ...]:
    """The arguments, then the class's own flags, then those of its bases from left to right."""
    hints, fields = get_type_hints(model), {own.name: own for own in dataclasses.fields(model)}
    declared = (name for cls in model.__mro__ for name in inspect.get_annotations(cls))
    options = []
    for field in (fields[name] for name in dict.fromkeys(declared) if name in fields):
        kind = hints[field.name]
        if isinstance(kind, UnionType):
            kind = functools.reduce(operator.or_, (t for t in get_args(kind) if t is not NoneType))
        if repeats := get_origin(kind) is list:
            [kind] = get_args(kind)
        about: dict[str, Any] = {**field.metadata, "name": field.name, "default": field.default}
        options.append(Option(type=kind, repeats=repeats, **about))
    return tuple(sorted(options, key=lambda option: not option.positional))


def docstring_of(model: type[Command]) -> str:
    """With an `Args:` section, from which Prefect's form takes its descriptions."""
    lines = [f"    {option.name}: {option.help}" for option in options_of(model)]
    return "\n".join([inspect.getdoc(model) or "", "", "Args:", *lines])


def plain(value: Any) -> Any:
    """With paths as text, tuples as lists and mappings as dicts."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {name: plain(item) for name, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def flattened(values: list[Any]) -> list[Any]:
    return [one for value in values for one in (value if isinstance(value, list) else [value])]
