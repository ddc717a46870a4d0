"""`rollmill query`, which prints a table, CSV or JSON. Stored text stays text in each."""

from __future__ import annotations

import csv
import itertools
import json
import logging
import math
import os
import sys
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollmill.flows.display import CommandOutput, TextTable, as_text
from rollmill.flows.options import Command, argument, option
from rollmill.pipeline.inputs.csv_formulas import escaped
from rollmill.pipeline.text import printable, shortened

if TYPE_CHECKING:
    from rollmill.pipeline.store.query import QueryResult

log = logging.getLogger(__name__)

_TABLE_ROWS, _CELL_WIDTH = 1000, 100


class QueryCommand(Command):
    """Ask runs a named question, or any SQL."""

    command = "query"
    examples = (
        "runs/first",
        "runs/first pass_rate",
        "runs/first runs/second hf://datasets/OWNER/NAME learning_curve",
        "runs/first 'SELECT level, avg(reward) FROM rollouts GROUP BY ALL' --format csv",
    )

    words: list[str] = argument(
        "RUN... [NAME|SQL]",
        "run folders or hf://datasets/OWNER/NAME; then a query's name, or SQL over rollouts, "
        "tasks, evals, judgements, metrics and runs. Without one, the names are listed",
    )
    format: str = option("how to print the rows", choices=("table", "csv", "json"), default="table")

    def execute(self) -> CommandOutput:
        """Prints the rows itself, as they come."""
        from rollmill.pipeline.paths import is_url
        from rollmill.pipeline.store.query import is_sql, named_queries, run_query
        from rollmill.pipeline.store.sources import open_sources

        *runs, last = self.words
        if not runs or is_url(last) or (is_sql(last) and _is_run_folder(last)):
            open_sources(self.words)
            queries = named_queries().items()
            rows = [[name, sql.partition("\n")[0].removeprefix("-- ")] for name, sql in queries]
            return CommandOutput([TextTable(["name", "question"], rows)])
        print_rows = {"table": _print_table, "csv": _print_csv, "json": _print_json}[self.format]
        print_rows(run_query(open_sources(runs), last))
        return CommandOutput([])


def _is_run_folder(path: str) -> bool:
    return os.path.isfile(Path(path, "run.json"))  # noqa: PTH113  (Path's raises on a long text)


def _print_table(answer: QueryResult) -> None:
    rows = [[_table_cell(v) for v in row] for row in itertools.islice(answer.rows, _TABLE_ROWS)]
    print(as_text([TextTable(answer.columns, rows)]))
    if next(answer.rows, None) is not None:
        log.info("These are the first %d rows; --format csv or json gives all.", _TABLE_ROWS)


def _print_csv(answer: QueryResult) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    for row in itertools.chain([answer.columns], answer.rows):
        writer.writerow(map(_csv_cell, row))


def _print_json(answer: QueryResult) -> None:
    names = _made_unique(answer.columns)
    print("[", end="")
    for number, row in enumerate(answer.rows):
        print("," * bool(number), _json(dict(zip(names, row, strict=True))), sep="\n", end="")
    print("\n]")


def _table_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    text = _json(value) if isinstance(value, list | dict | bool) else str(value)
    return "" if value is None else shortened(text, _CELL_WIDTH)


def _csv_cell(value: Any) -> Any:
    if isinstance(value, list | dict | bool):
        return _json(value)
    if not isinstance(value, str):
        return value
    text = escaped(value)
    return printable(text) if sys.stdout.isatty() else text


def _json(value: Any) -> str:
    return json.dumps(_plain(value), default=str)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    return value


def _made_unique(names: list[str]) -> list[str]:
    """A join can give two columns one name, and a JSON object would keep only the last."""
    return [
        f"{name}_{names[:place].count(name)}" if name in names[:place] else name
        for place, name in enumerate(names)
    ]
