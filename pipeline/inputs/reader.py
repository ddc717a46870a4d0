"""Joins a source's files into one stream of records, checking each file before its first row."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.column_names import KnownColumns, column_key, list_names
from rollmill.pipeline.inputs.dataset_splits import (
    Purpose,
    default_files,
    default_rows,
    files_of_split,
    rows_of_split,
)
from rollmill.pipeline.inputs.formats import Format, format_by_name, read_file
from rollmill.pipeline.inputs.hub import has_card_with_splits, read_dataset
from rollmill.pipeline.inputs.locations import DatasetFolder, HubDataset, locate
from rollmill.pipeline.inputs.records import DataFile, RawRow, UnreadableRow
from rollmill.pipeline.inputs.source import ALL_SPLITS, Source
from rollmill.pipeline.paths import expanded


def read_raw_rows(
    source: Source, known: KnownColumns, purpose: Purpose = None
) -> Iterator[RawRow | UnreadableRow]:
    location, folder = locate(source), expanded(source.path)
    if isinstance(location, list) and source.table and source.split in (None, ALL_SPLITS):
        return _read_files(location, source, known)  # the run has chosen its rows already
    if isinstance(location, list) and source.split is None and has_card_with_splits(folder):
        location = DatasetFolder(folder, location)
    unsplit = source.model_copy(update={"split": None})

    if isinstance(location, HubDataset | DatasetFolder):
        if tables := _tables_of_split(location, source):
            return _read_files(tables, unsplit, known)
        rows = partial(read_dataset, location, source, purpose)
        read = partial(_checked, rows, source.path, source)
        return read() if source.split else default_rows(read, source, purpose)
    if source.split is None:
        files = default_files(location, source, purpose)
        return default_rows(partial(_read_files, files, source, known), source, purpose)
    if source.split == ALL_SPLITS:
        return _read_files(location, unsplit, known)
    if files := files_of_split(location, source):
        return _read_files(files, unsplit, known)
    if all(format_by_name(file.path) is Format.JSON for file in location):
        return _read_files(location, source, known)  # `split` is the key of an array
    return rows_of_split(_read_files(location, unsplit, known), source)


def _tables_of_split(location: HubDataset | DatasetFolder, source: Source) -> list[DataFile]:
    """`datasets` knows neither workbooks nor CSV files as spreadsheets save them."""
    if isinstance(location, HubDataset) or source.config or has_card_with_splits(location.path):
        return []
    files = files_of_split(location.files, source)
    formats = {format_by_name(file.path) for file in files}
    return files if formats <= {Format.DELIMITED, Format.WORKBOOK} else []


def _read_files(
    files: list[DataFile], source: Source, known: KnownColumns
) -> Iterator[RawRow | UnreadableRow]:
    for file in files:
        # Programs that write Parquet in shards leave some empty; other empty files are mishaps.
        is_shard = format_by_name(file.path) is Format.PARQUET
        read = partial(read_file, file, source, known)
        yield from _checked(read, file.name, source, may_be_empty=is_shard)


def _checked(
    read: Callable[[], Iterator[RawRow | UnreadableRow]],
    name: str,
    source: Source,
    *,
    may_be_empty: bool = False,
) -> Iterator[RawRow | UnreadableRow]:
    """The records of one file, once it is certain that it has some, and every mapped column."""
    records = read()
    first = next(records, None)
    if first is None:
        if may_be_empty:
            return iter(())
        raise InputError(f"{name} has no rows.")

    def look_ahead() -> Iterator[RawRow | UnreadableRow]:
        yield first
        yield from read()  # Only reached if the first row lacks a column, as a JSON row may.

    missing = {column_key(theirs): theirs for theirs in source.columns.values()}
    seen: dict[str, None] = {}
    for record in look_ahead():
        for column in record.fields if isinstance(record, RawRow) else ():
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
