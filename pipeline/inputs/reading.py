"""Joins a source's files into one stream of records, checking each file before its first row."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.column_names import KnownColumns, column_key, list_names
from rollmill.pipeline.inputs.formats import Format, format_by_name, read_file
from rollmill.pipeline.inputs.hub import read_dataset
from rollmill.pipeline.inputs.locations import locate
from rollmill.pipeline.inputs.records import Record, Unreadable
from rollmill.pipeline.inputs.source import Source


def read_records(source: Source, known: KnownColumns) -> Iterator[Record | Unreadable]:
    location = locate(source)
    if not isinstance(location, list):
        yield from _checked(partial(read_dataset, location, source), source.path, source)
        return
    for file in location:
        # Programs that write Parquet in shards leave some empty; other empty files are mishaps.
        is_shard = format_by_name(file.path) is Format.PARQUET
        read = partial(read_file, file, source, known)
        yield from _checked(read, file.name, source, may_be_empty=is_shard)


def _checked(
    read: Callable[[], Iterator[Record | Unreadable]],
    name: str,
    source: Source,
    *,
    may_be_empty: bool = False,
) -> Iterator[Record | Unreadable]:
    """The records of one file, once it is certain that it has some, and every mapped column."""
    records = read()
    first = next(records, None)
    if first is None:
        if may_be_empty:
            return iter(())
        raise InputError(f"{name} has no rows.")

    def look_ahead() -> Iterator[Record | Unreadable]:
        yield first
        yield from read()  # Only reached if the first row lacks a column, as a JSON row may.

    missing = {column_key(theirs): theirs for theirs in source.columns.values()}
    seen: dict[str, None] = {}
    for record in look_ahead():
        for column in record.fields if isinstance(record, Record) else ():
            seen[column] = None
            missing.pop(column_key(column), None)
        if not missing:
            break
    if missing and seen:
        raise InputError(
            f"{name} has no column {list_names(missing.values())}, which `columns` asks for. "
            f"It has: {list_names(seen)}."
        )
    return chain([first], records)
