"""Tells a file's format, and hands the file to that format's reader."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum, auto
from pathlib import PurePath

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.column_names import KnownColumns
from rollmill.pipeline.inputs.delimited import read_delimited
from rollmill.pipeline.inputs.json_rows import read_json
from rollmill.pipeline.inputs.records import DataFile, RawRow, UnreadableRow
from rollmill.pipeline.inputs.source import Source
from rollmill.pipeline.inputs.text_files import encoding_of, has_table_header, read_plain_text


class Format(Enum):
    JSON_LINES = auto()
    JSON = auto()
    DELIMITED = auto()
    PLAIN_TEXT = auto()
    PARQUET = auto()
    WORKBOOK = auto()


SUFFIXES = {
    ".jsonl": Format.JSON_LINES,
    ".ndjson": Format.JSON_LINES,
    ".json": Format.JSON,
    ".csv": Format.DELIMITED,
    ".tsv": Format.DELIMITED,
    ".txt": Format.PLAIN_TEXT,
    ".parquet": Format.PARQUET,
    ".pq": Format.PARQUET,
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), Format.WORKBOOK),
}
_SIGNATURES = {
    b"PAR1\x15": Format.PARQUET,
    b"PK\x03\x04": Format.WORKBOOK,
    b"\xd0\xcf\x11\xe0": Format.WORKBOOK,
}


def format_by_name(path: PurePath) -> Format | None:
    return SUFFIXES.get(PurePath(path.name.lower().removesuffix(".gz")).suffix)


@contextmanager
def naming_read_failures(file: DataFile) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{file.name} cannot be read: {cause}") from error


def find_format(file: DataFile) -> Format:
    with naming_read_failures(file), file.path.open("rb") as stream:
        opening = stream.read(64)
    if not opening:
        raise InputError(f"{file.name} is empty.")
    if opening.startswith(b"version https://git-lfs"):
        raise InputError(f"{file.name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    named = format_by_name(file.path)
    if named is None:
        raise InputError(
            f"{file.name} has no known format. Its name must end in one of {', '.join(SUFFIXES)}; "
            "text formats may add .gz."
        )
    return next((kind for start, kind in _SIGNATURES.items() if opening.startswith(start)), named)


def read_file(
    file: DataFile, source: Source, known: KnownColumns
) -> Iterator[RawRow | UnreadableRow]:
    kind = find_format(file)
    if source.sheet is not None and kind is not Format.WORKBOOK:
        raise InputError(f"`sheet` is for workbooks; {file.name} has no sheets.")
    with naming_read_failures(file):
        if kind not in (Format.PARQUET, Format.WORKBOOK):
            file = replace(file, encoding=source.encoding or encoding_of(file))
        match kind:
            case Format.JSON_LINES | Format.JSON:
                as_lines = kind is Format.JSON_LINES
                yield from read_json(file, known, source.split, named_as_lines=as_lines)
            case Format.PLAIN_TEXT if not has_table_header(file, known):
                yield from read_plain_text(file)
            case Format.DELIMITED | Format.PLAIN_TEXT:
                yield from read_delimited(file, known)
            case Format.PARQUET:
                from rollmill.pipeline.inputs.parquet import read_parquet

                yield from read_parquet(file)
            case Format.WORKBOOK:
                from rollmill.pipeline.inputs.workbook import read_workbook

                yield from read_workbook(file, known, source.sheet)
