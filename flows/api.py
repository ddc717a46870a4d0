"""The commands as Python functions."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollmill.flows.commands import COMMANDS
from rollmill.flows.console import progress_shown
from rollmill.flows.display import as_text
from rollmill.flows.options import docstring_of, flattened, options_of, plain
from rollmill.pipeline.errors import InputError

if TYPE_CHECKING:
    import polars as pl
    import pyarrow as pa

StrPath = str | os.PathLike[str]

_DAYS_A_MONTH = 30  # as DuckDB counts when it compares intervals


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


def command(name: str, /, *arguments: StrPath, **flags: Any) -> Result:
    """Any command but `query` and `serve`, such as `command("import", "groups.jsonl")`."""
    if name not in COMMANDS.keys() - {"query", "serve"}:
        raise InputError(f"There is no command '{name}' that can be called here.")
    options = COMMANDS[name].parse(*arguments, **flags)
    with progress_shown():
        output = options.execute().unless_short()
    return Result(output.out, output.figures, as_text(output.blocks))


def _function(name: str) -> Callable[..., Result]:
    """`command(name, ...)`, with the signature and the docstring that `help()` shows."""

    def function(*arguments: Any, **flags: Any) -> Result:
        return command(name, *arguments, **flags)

    parameters = [
        option.parameter().replace(kind=inspect.Parameter.VAR_POSITIONAL)
        if option.positional and option.repeats
        else option.parameter()
        for option in options_of(COMMANDS[name])
    ]
    vars(function)["__signature__"] = inspect.Signature(parameters, return_annotation=Result)
    function.__name__ = function.__qualname__ = name
    function.__doc__ = docstring_of(COMMANDS[name])
    return function


run = _function("run")
generate = _function("generate")
chain = _function("chain")
train = _function("train")
evaluate = _function("evaluate")
curate = _function("curate")
export = _function("export")
publish = _function("publish")
report = _function("report")
show = _function("show")
init = _function("init")
runs = _function("runs")
recipe = _function("recipe")
compare = _function("compare")


def query(runs: StrPath | Sequence[StrPath], name_or_sql: str) -> pl.DataFrame:
    """Asks one run, or several, a named question or any SQL."""
    from rollmill.pipeline.store.query import query_table
    from rollmill.pipeline.store.sources import open_sources

    if not isinstance(name_or_sql, str):
        raise InputError(f"A query is a name or SQL, not {name_or_sql!r}.")
    return _as_frame(query_table(open_sources(flattened(plain([runs]))), name_or_sql))


def _as_frame(table: pa.Table) -> pl.DataFrame:
    """Polars takes neither the repeated names of a join, nor intervals."""
    import polars as pl
    import pyarrow as pa

    columns: dict[str, pa.ChunkedArray] = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        unique, number = name, 0
        while unique in columns:
            unique = f"{name}_{(number := number + 1)}"
        columns[unique] = column
        if pa.types.is_interval(column.type):
            durations = [span and _microseconds(*span) for span in column.to_pylist()]
            columns[unique] = pa.array(durations, pa.duration("us"))
    return pl.DataFrame(pa.table(columns))


def _microseconds(months: int, days: int, nanoseconds: int) -> int:
    return (months * _DAYS_A_MONTH + days) * 86_400_000_000 + nanoseconds // 1000
