"""The commands as Python functions. Keywords are the flags, so the two cannot drift apart."""

from __future__ import annotations

import argparse
import difflib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollmill.flows.cli.parser import command_parsers
from rollmill.flows.console import progress_shown
from rollmill.flows.display import as_text
from rollmill.flows.jobs.dispatch import perform
from rollmill.pipeline.errors import InputError

if TYPE_CHECKING:
    import polars as pl

Place = str | os.PathLike[str]


@dataclass(frozen=True)
class Result:
    """It stands for `out` wherever a path is taken, so one function's result feeds the next."""

    out: Path | None
    """The folder or file that was written."""
    figures: dict[str, Any]
    summary: str
    """What the command prints."""

    def __fspath__(self) -> str:
        if self.out is None:
            raise TypeError("this result has no folder or file")
        return str(self.out)

    def __repr__(self) -> str:
        return self.summary


def run(recipe: Place, **flags: Any) -> Result:
    """Generates, trains and evaluates, round after round, as a Prefect flow."""
    return _call("run", recipe, **flags)


def generate(recipe: Place, **flags: Any) -> Result:
    """Samples, scores, filters and stores groups of answers."""
    return _call("generate", recipe, **flags)


def train(*runs: Place, **flags: Any) -> Result:
    """Trains a policy on stored rollouts."""
    return _call("train", runs, **flags)


def evaluate(recipe: Place, **flags: Any) -> Result:
    """Measures a model or a policy on held-out tasks."""
    return _call("evaluate", recipe, **flags)


def curate(*runs: Place, **flags: Any) -> Result:
    """Makes a new run in which every removed row says why."""
    return _call("curate", runs, **flags)


def export(*runs: Place, **flags: Any) -> Result:
    """Writes the rows in a trainer's shape."""
    return _call("export", runs, **flags)


def publish(run: Place, name: str, /, **flags: Any) -> Result:
    """Uploads a run or a policy to the Hugging Face Hub."""
    return _call("publish", run, name, **flags)


def report(run: Place, **flags: Any) -> Result:
    """Writes one HTML page about a run."""
    return _call("report", run, **flags)


def command(name: str, /, *arguments: Place, **flags: Any) -> Result:
    """Any command but `query` and `serve`, such as `command("import", "groups.jsonl")`."""
    parsers = command_parsers()
    if name not in parsers.keys() - {"query", "serve"}:
        raise InputError(f"There is no command '{name}' that can be called here.")
    places = [action for action in parsers[name]._actions if not action.option_strings]
    takes_many = len(places) == 1 and places[0].nargs is not None
    return _call(name, *([arguments] if takes_many else arguments), **flags)


def query(runs: Place | Sequence[Place], name_or_sql: str) -> pl.DataFrame:
    """Asks one run, or several, a named question or any SQL."""
    from rollmill.flows.query_frame import as_frame
    from rollmill.pipeline.store.query import query_table
    from rollmill.pipeline.store.sources import open_sources

    if not isinstance(name_or_sql, str):
        raise InputError(f"A query is a name or SQL, not {name_or_sql!r}.")
    return as_frame(query_table(open_sources(_flat(_plain([runs]))), name_or_sql))


def _call(name: str, /, *arguments: Any, **flags: Any) -> Result:
    actions = [a for a in command_parsers()[name]._actions if a.dest not in ("help", "json")]
    places = [action.dest for action in actions if not action.option_strings]
    if len(arguments) != len(places):
        raise InputError(f"`{name}` takes these arguments: {', '.join(places)}.")
    known = [action.dest for action in actions if action.option_strings]
    for unknown in sorted(flags.keys() - known):
        hint = "".join(f" Did you mean {n}?" for n in difflib.get_close_matches(unknown, known, 1))
        raise InputError(f"`{name}` has no flag '{unknown}'.{hint}")
    given = flags | dict(zip(places, arguments, strict=True))
    options = {action.dest: _value(action, _plain(given.get(action.dest))) for action in actions}
    with progress_shown():
        outcome = perform(name, options)
    return Result(outcome.out, outcome.figures, as_text(outcome.blocks))


def _value(action: argparse.Action, value: Any) -> Any:
    if value is None or value == []:
        if action.required:
            raise InputError(f"'{action.dest}' is missing.")
        return action.default
    repeats = isinstance(action, argparse._AppendAction)
    for own in value if repeats and isinstance(value, list) else [value]:
        if action.choices and own not in list(action.choices):
            raise InputError(f"{action.dest} is one of {', '.join(action.choices)}, not {own!r}.")
    if action.nargs == 0 and value not in (True, False):  # `public="no"` must not mean yes
        raise InputError(f"{action.dest} is True or False, not {value!r}.")
    if action.dest == "set" and not isinstance(value, dict):
        raise InputError(f"set is a map of dotted recipe fields, not {value!r}.")
    if action.nargs and not action.option_strings and isinstance(value, list):
        value = _flat(value)
    if isinstance(action.nargs, int) and action.nargs and len(value) != action.nargs:
        raise InputError(f"Give {action.nargs} {action.metavar}, not {len(value)}.")
    return [value] if repeats and not isinstance(value, list) else value


def _flat(runs: list[Any]) -> list[Any]:
    return [run for own in runs for run in (own if isinstance(own, list) else [own])]


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value
