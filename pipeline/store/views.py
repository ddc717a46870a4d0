"""The tables of one run or several as DuckDB views."""

import contextlib
import glob
import os
import tempfile
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import duckdb
import pyarrow as pa

from rollmill.pipeline.processes.shutdown import interrupted_by
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.journal import read_frames, segment_numbers, segment_path
from rollmill.pipeline.store.sources import RunSource, remote_file_systems, table_files
from rollmill.schemas.tables import SCHEMAS

_MIB_A_THREAD = 512


def connect(*sources: RunSource, bounded: bool = True) -> duckdb.DuckDBPyConnection:
    """Views of the sealed rows, and of those that a live or killed run has only journalled.

    A `bounded` connection spills to the temporary folder early. Some aggregates cannot spill, so
    it does not suit a user's SQL.
    """
    # The journal is read first: a segment that vanishes meanwhile is in the files listed after.
    journalled = defaultdict(list)
    for folder in (source for source in sources if isinstance(source, RunFolder)):
        for number in segment_numbers(folder.journal):
            with contextlib.suppress(FileNotFoundError):
                for frame in read_frames(segment_path(folder.journal, number)):
                    for destination, batch in frame.batches.items():
                        part = str(folder.part(*destination, number))
                        journalled[destination.table].append((part, batch))

    connection = _new_connection(bounded=bounded)
    for files in remote_file_systems(sources):
        connection.register_filesystem(files)
    for table, schema in SCHEMAS.items():
        sealed = dict.fromkeys(file for source in sources for file in table_files(source, table))
        unsealed = [batch for part, batch in journalled[table] if part not in sealed]
        selects = []
        if sealed:
            selects.append(from_files(sealed))
        if not unsealed and not sealed:
            selects.append(_no_rows(schema))
        if unsealed:
            connection.register(f"_journalled_{table}", pa.Table.from_batches(unsealed, schema))
            selects.append(f"FROM _journalled_{table}")
        connection.execute(f"CREATE VIEW {table} AS {' UNION ALL '.join(selects)}")
    return connection


def from_files(files: Iterable[str]) -> str:
    listed = ", ".join(quoted(glob.escape(file)) for file in files)
    return f"FROM read_parquet([{listed}], hive_partitioning = false)"


def connect_files(source: RunSource, names: dict[str, list[str]]) -> duckdb.DuckDBPyConnection:
    """Views of only these files of each table. The column `file` is a row's place in that list."""
    connection = _new_connection(bounded=True)
    for system in remote_file_systems([source]):
        connection.register_filesystem(system)
    for table, own in names.items():
        files = ", ".join(quoted(glob.escape(f"{source.path}/{name}")) for name in own)
        rows = f"file_index AS file FROM read_parquet([{files}], hive_partitioning = false)"
        if not own:
            rows = f"0 AS file FROM ({_no_rows(SCHEMAS[table])})"
        connection.execute(f"CREATE VIEW {table} AS SELECT *, {rows}")
    return connection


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
    columns = (f'NULL::{_sql_type(own.type)} AS "{own.name}"' for own in schema)
    return f"SELECT {', '.join(columns)} WHERE false"


def _sql_type(kind: pa.DataType) -> str:
    if pa.types.is_list(kind):
        return f"{_sql_type(kind.value_type)}[]"
    if pa.types.is_struct(kind):
        return f"STRUCT({', '.join(f'{own.name} {_sql_type(own.type)}' for own in kind)})"
    return "TIMESTAMPTZ" if pa.types.is_timestamp(kind) else str(kind)


def quoted(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
