"""Prints a query's answer as a table, CSV or JSON. Stored text stays text in each."""

import csv
import itertools
import json
import logging
import math
import re
import sys
from decimal import Decimal
from typing import Any

from rollmill.flows.display import Table, as_text
from rollmill.pipeline.store.query import QueryResult, named_queries
from rollmill.pipeline.text import printable, shortened

log = logging.getLogger(__name__)

_TABLE_ROWS, _CELL_WIDTH = 1000, 100
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_PLAIN_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?")


def print_names() -> None:
    rows = [
        [name, sql.partition("\n")[0].removeprefix("-- ")] for name, sql in named_queries().items()
    ]
    print(as_text([Table(["name", "question"], rows)]))


def print_answer(answer: QueryResult, style: str) -> None:
    {"table": _print_table, "csv": _print_csv, "json": _print_json}[style](answer)


def _print_table(answer: QueryResult) -> None:
    rows = [[_table_cell(v) for v in row] for row in itertools.islice(answer.rows, _TABLE_ROWS)]
    print(as_text([Table(answer.columns, rows)]))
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
    is_formula = _FORMULA.match(value) and not _PLAIN_NUMBER.fullmatch(value)
    text = "'" + value if is_formula else value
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
