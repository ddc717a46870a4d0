"""The tables of one run or several as DuckDB views."""

import contextlib
import glob
import itertools
import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import duckdb
import pyarrow as pa

from rollmill.pipeline.processes.shutdown import interrupted_by
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.formats import is_older, sql_type, upgrading_query
from rollmill.pipeline.store.journal import unsealed_rows
from rollmill.pipeline.store.sources import (
    RunSource,
    is_all_current,
    remote_file_systems,
    stored_schema,
    table_files,
)
from rollmill.schemas.tables import SCHEMAS

_MIB_A_THREAD = 512


def connect(*sources: RunSource, bounded: bool = True) -> duckdb.DuckDBPyConnection:
    """Views of the sealed rows, and of those that a live or killed run has only journalled.

    A `bounded` connection spills to the temporary folder early. Some aggregates cannot spill, so
    it does not suit a user's SQL.
    """
    # The journal is read first: a segment that vanishes meanwhile is in the files listed after.
    journals = [unsealed_rows(own, SCHEMAS) for own in sources if isinstance(own, RunFolder)]

    connection = _new_connection(bounded=bounded)
    for files in remote_file_systems(sources):
        connection.register_filesystem(files)
    for table, schema in SCHEMAS.items():
        listed = {source: table_files(source, table) for source in sources}
        sealed = {file for own in listed.values() for file in own}
        unsealed = [
            rows for own in journals for part, rows in own[table].items() if part not in sealed
        ]
        selects = file_queries(table, listed)
        if unsealed:
            connection.register(f"_journalled_{table}", pa.concat_tables(unsealed))
            selects.append(f"FROM _journalled_{table}")
        connection.execute(f"CREATE VIEW {table} AS {union(selects) or _no_rows(schema)}")
    return connection


def file_queries(table: str, listed: Mapping[RunSource, Sequence[str]]) -> list[str]:
    """One for each stretch of files that have the same format."""
    older: dict[str, list[str]] = {}
    for source, files in listed.items():
        is_current = not files or is_all_current(source)
        older |= {file: [] if is_current else older_columns(table, file) for file in files}
    return [query for _, query in stretches(table, older)]


def older_columns(table: str, location: str) -> list[str]:
    """Those of a file of an earlier format. Of any other, an empty list."""
    names: list[str] = stored_schema(location).names
    return names if is_older(table, names) else []


def stretches(
    table: str, older: Mapping[str, list[str]], also: str = ""
) -> Iterator[tuple[int, str]]:
    """A query for each stretch of alike files, with the number of its first file.

    `older` has each file's `older_columns`, and `also` names virtual columns of `read_parquet`.
    """
    first = 0
    for stored, alike in itertools.groupby(older, older.__getitem__):
        files = [quoted(glob.escape(file)) for file in alike]
        rows = f"FROM read_parquet([{', '.join(files)}], hive_partitioning = false)"
        if stored:
            yield first, upgrading_query(table, stored, rows, also)
        else:
            yield first, f"SELECT *, {also} {rows}" if also else rows
        first += len(files)


def union(selects: Iterable[str]) -> str:
    return " UNION ALL ".join(selects)


def connect_files(source: RunSource, names: dict[str, list[str]]) -> duckdb.DuckDBPyConnection:
    """Views of only these files of each table. The column `file` is a row's place in that list."""
    connection = _new_connection(bounded=True)
    for system in remote_file_systems([source]):
        connection.register_filesystem(system)
    for table, own in names.items():
        files = (f"{source.path}/{name}" for name in own)
        older = {file: older_columns(table, file) for file in files}
        rows = union(
            f"SELECT * EXCLUDE file_index, {first} + file_index AS file FROM ({query})"
            for first, query in stretches(table, older, "file_index")
        )
        no_rows = f"SELECT *, 0 AS file FROM ({_no_rows(SCHEMAS[table])})"
        connection.execute(f"CREATE VIEW {table} AS {rows or no_rows}")
    return connection


def by_file(
    folder: RunFolder, query: str, table: str = "rollouts"
) -> Iterator[tuple[Path, pa.Table]]:
    """The query's result for each sealed file alone, so that memory stays flat.

    The folder has the current format. No group spans two files.
    """
    if not (files := folder.parts(table)):
        return
    with _new_connection(bounded=True) as connection:
        for file in files:
            rows = f"FROM read_parquet({quoted(glob.escape(str(file)))}, hive_partitioning = false)"
            connection.execute(f"CREATE OR REPLACE VIEW {table} AS {rows}")
            yield file, connection.sql(query).to_arrow_table()


@contextlib.contextmanager
def interruptible(connection: duckdb.DuckDBPyConnection) -> Iterator[None]:
    """A stop ends the query in hand and raises KeyboardInterrupt, whichever thread hears first."""
    try:
        with interrupted_by(connection.interrupt):
            yield
    except duckdb.InterruptException:
        raise KeyboardInterrupt from None
    except RuntimeError as error:  # how DuckDB passes on Ctrl-C
        if "Query interrupted" in str(error):
            connection.interrupt()  # or closing would wait for the other threads
            raise KeyboardInterrupt from None
        raise


def _new_connection(*, bounded: bool) -> duckdb.DuckDBPyConnection:
    spill = Path(tempfile.gettempdir(), f"rollmill-spill-{uuid.uuid4().hex}")  # DuckDB removes it
    connection = duckdb.connect(
        config={"autoinstall_known_extensions": False, "temp_directory": str(spill)}
    )
    connection.execute("SET enable_progress_bar = false; SET enable_external_file_cache = false")
    if bounded:
        [(threads,)] = connection.execute("SELECT current_setting('threads')").fetchall()
        half_of_ram = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 21
        limit = min(max(2, threads) * _MIB_A_THREAD, half_of_ram)
        connection.execute(f"SET memory_limit = '{limit}MiB'")
    return connection


def _no_rows(schema: pa.Schema) -> str:
    """Registering an empty Arrow table would import pandas, a third of a query's start-up."""
    columns = (f'NULL::{sql_type(own.type)} AS "{own.name}"' for own in schema)
    return f"SELECT {', '.join(columns)} WHERE false"


def quoted(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
