"""Runs a named query, or any SQL, over a run's views."""

import difflib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources
from typing import Any

import duckdb

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.views import connect


@dataclass
class Answer:
    columns: list[str]
    rows: Iterator[tuple[Any, ...]]


def named_queries() -> dict[str, str]:
    files = sorted(resources.files("rollmill.queries").iterdir(), key=lambda file: file.name)
    return {
        file.name.removesuffix(".sql"): file.read_text(encoding="utf-8")
        for file in files
        if file.name.endswith(".sql")
    }


def run_query(folder: RunFolder, name_or_sql: str) -> Answer:
    sql = _sql_for(name_or_sql.strip())
    try:
        connection = connect(folder)
        connection.execute(sql)
    except duckdb.Error as error:
        raise InputError(f"The query failed: {error}") from error
    return Answer([column[0] for column in connection.description or []], _rows(connection))


def _rows(connection: duckdb.DuckDBPyConnection) -> Iterator[tuple[Any, ...]]:
    try:
        while connection.description and (rows := connection.fetchmany(2048)):
            yield from rows
    except duckdb.Error as error:
        raise InputError(f"The query failed: {error}") from error
    finally:
        connection.close()


def _sql_for(text: str) -> str:
    if not re.fullmatch(r"[\w.-]*", text):
        return text
    queries = named_queries()
    name = text.removesuffix(".sql").replace("-", "_")
    if name in queries:
        return queries[name]
    nearest = difflib.get_close_matches(name, queries, n=1)
    hint = f" Did you mean {nearest[0]}?" if nearest else ""
    raise InputError(f"There is no query named '{text}'.{hint} Names: {', '.join(queries)}.")
