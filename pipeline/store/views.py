"""A run's tables as DuckDB views."""

import contextlib
import glob
from collections import defaultdict

import duckdb
import pyarrow as pa

from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.journal import read_frames, segment_numbers, segment_path
from rollmill.pipeline.store.sources import RunSource, table_files
from rollmill.schemas.tables import SCHEMAS


def connect(*sources: RunSource) -> duckdb.DuckDBPyConnection:
    """Views of the sealed rows, and of those that a live or killed run has only journalled."""
    # The journal is read first: a segment that vanishes meanwhile is in the files listed after.
    journalled = defaultdict(list)
    for folder in (source for source in sources if isinstance(source, RunFolder)):
        for number in segment_numbers(folder.journal):
            with contextlib.suppress(FileNotFoundError):
                for frame in read_frames(segment_path(folder.journal, number)):
                    for destination, batch in frame.batches.items():
                        part = str(folder.part(*destination, number))
                        journalled[destination.table].append((part, batch))

    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    connection.execute("SET enable_progress_bar = false")
    for table, schema in SCHEMAS.items():
        sealed = dict.fromkeys(file for source in sources for file in table_files(source, table))
        unsealed = [batch for part, batch in journalled[table] if part not in sealed]
        selects = []
        if sealed:
            files = ", ".join(_quoted(glob.escape(file)) for file in sealed)
            selects.append(f"FROM read_parquet([{files}], hive_partitioning = false)")
        if unsealed or not sealed:
            connection.register(f"_journalled_{table}", pa.Table.from_batches(unsealed, schema))
            selects.append(f"FROM _journalled_{table}")
        connection.execute(f"CREATE VIEW {table} AS {' UNION ALL '.join(selects)}")
    return connection


def _quoted(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
