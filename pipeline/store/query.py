"""Runs a named query, or any SQL, over the views of one run or several."""

import difflib
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.sampled import connect_sampled, incomplete_figures
from rollmill.pipeline.store.sources import RunSource
from rollmill.pipeline.store.views import connect, interruptible, quoted

log = logging.getLogger(__name__)

# A curated run holds copies of its parents' tasks, so a task is that of its own run.
_ANCESTORS = """
CREATE VIEW ancestors AS
WITH RECURSIVE links AS (
    SELECT rollout_id, tasks.parent_rollout_id AS parent, tasks.row_number
    FROM rollouts JOIN tasks USING (run_id, task_hash)
), found AS (
    SELECT rollout_id, parent AS ancestor_id, 1 AS steps_back FROM links WHERE parent IS NOT NULL
    UNION
    SELECT found.rollout_id, parent, steps_back + 1
    FROM found JOIN links ON links.rollout_id = ancestor_id WHERE parent IS NOT NULL
)
SELECT found.*, if(parent IS NULL, row_number, NULL) AS source_row
FROM found LEFT JOIN links ON links.rollout_id = ancestor_id
"""


@dataclass
class QueryResult:
    columns: list[str]
    rows: Iterator[tuple[Any, ...]]


def named_queries() -> dict[str, str]:
    files = sorted(resources.files("rollmill.queries").iterdir(), key=lambda file: file.name)
    return {
        file.name.removesuffix(".sql"): file.read_text(encoding="utf-8")
        for file in files
        if file.name.endswith(".sql")
    }


def run_query(sources: Sequence[RunSource], name_or_sql: str) -> QueryResult:
    with _as_input_error():
        connection, sql = _prepared(sources, name_or_sql)
        with interruptible(connection):
            connection.execute(sql)
    return QueryResult([column[0] for column in connection.description or []], _rows(connection))


def query_table(sources: Sequence[RunSource], name_or_sql: str) -> pa.Table:
    with _as_input_error():
        connection, sql = _prepared(sources, name_or_sql)
        with connection, interruptible(connection):
            result = connection.sql(sql)
            return pa.table({}) if result is None else result.to_arrow_table()


def is_sql(text: str) -> bool:
    return not re.fullmatch(r"[\w.-]*", text.strip())


def _prepared(
    sources: Sequence[RunSource], name_or_sql: str
) -> tuple[duckdb.DuckDBPyConnection, str]:
    """SQL sees all runs as one. A named query answers for each, since their rounds differ."""
    sql = _sql_for(name_or_sql.strip())
    if is_sql(name_or_sql):
        connection = connect_sampled(*sources, rollouts="stored", bounded=False)
        runs = (f"({quoted(run.description()['run_id'])}, {quoted(_name(run))})" for run in sources)
        connection.execute(f"CREATE VIEW runs (run_id, run) AS VALUES {', '.join(runs)}")
        connection.execute(_ANCESTORS)
        return connection, sql
    if len(sources) == 1:
        # The funnel is about what was selected, and every other query about what was sampled.
        is_funnel = sql == named_queries()["funnel"]
        connection = connect_sampled(
            *sources, rollouts="with_removed" if is_funnel else "sampled", bounded=False
        )
        if warning := incomplete_figures(connection):
            log.warning("%s: %s", _name(sources[0]), warning)
        return connection, sql
    results = []
    for source in sources:
        own = query_table([source], name_or_sql)
        results.append(own.add_column(0, "run", pa.repeat(_name(source), len(own))))
    connection = connect()
    connection.register("results", pa.concat_tables(results))
    return connection, "FROM results"


def _rows(connection: duckdb.DuckDBPyConnection) -> Iterator[tuple[Any, ...]]:
    with _as_input_error(), connection, interruptible(connection):
        while connection.description and (rows := connection.fetchmany(2048)):
            yield from rows


def _name(source: RunSource) -> str:
    if isinstance(source, RunFolder) and source.path.is_relative_to(Path.cwd()):
        return str(source.path.relative_to(Path.cwd()))
    return str(source.path)


@contextmanager
def _as_input_error() -> Iterator[None]:
    try:
        yield
    except duckdb.Error as error:
        is_of_a_file = re.search(r"\.parquet|TProtocol|ZSTD|[Cc]orrupt", str(error))
        hint = "\n`rollmill check RUN` finds a damaged file." if is_of_a_file else ""
        raise InputError(f"The query failed: {error}{hint}") from error


def _sql_for(text: str) -> str:
    if is_sql(text):
        return text
    queries = named_queries()
    name = text.removesuffix(".sql").replace("-", "_")
    if name in queries:
        return queries[name]
    nearest = difflib.get_close_matches(name, queries, n=1)
    hint = f" Did you mean {nearest[0]}?" if nearest else ""
    raise InputError(f"There is no query named '{text}'.{hint} Names: {', '.join(queries)}.")
