"""Reads a file as text and as lines, whatever its compression, encoding and line ends."""

import codecs
import gzip
import io
import logging
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import filterfalse, islice
from typing import BinaryIO, TextIO, cast

import chardet

from rollmill.pipeline import limits
from rollmill.pipeline.inputs.column_names import KnownColumns
from rollmill.pipeline.inputs.records import PLAIN_COLUMN, DataFile, RawRow, UnreadableRow

log = logging.getLogger(__name__)

DAMAGE_MARK = "\udcff"
"""Stands for bytes that cannot be decoded, so that they cost one row. No valid text holds it."""
DAMAGE_CAUSE = "it has bytes that do not fit the file's encoding; set `encoding`, or save as UTF-8"

_MARK_DAMAGE = "rollmill-mark-damage"
codecs.register_error(
    _MARK_DAMAGE, lambda error: (DAMAGE_MARK, cast(UnicodeDecodeError, error).end)
)

# Not all that chardet knows: with the DOS and Mac code pages, it misreads Windows-1252.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig"),
    *(f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")),
    *(f"cp{page}" for page in (874, 932, 949, *range(1250, 1258))),
    *("gb18030", "big5hkscs", "euc_jis_2004", "iso8859-2", "koi8-r"),
)
_BLOCK_BYTES, _BLOCKS = 128, 32
_LONGEST_HEADER = 1 << 22
_PIECE_CHARS = 1 << 20
_HELD_BYTES = 1 << 25

NumberedLine = tuple[int, str | None]
"""None stands for a line beyond the limit."""


def detect_encoding(stream: BinaryIO) -> str:
    """chardet is shown the opening and the first blocks that are not ASCII, wherever they come."""
    opening = stream.read(_BLOCK_BYTES)
    pieces = filterfalse(bytes.isascii, iter(partial(stream.read, _BLOCK_BYTES << 11), b""))
    blocks = (
        own[start : start + _BLOCK_BYTES]
        for own in pieces
        for start in range(0, len(own), _BLOCK_BYTES)
    )
    sample = b"".join([opening, *islice(filterfalse(bytes.isascii, blocks), _BLOCKS)])
    found = chardet.detect(sample, include_encodings=_ENCODINGS, no_match_encoding=None)
    return found["encoding"] or "utf-8"  # it names none for text with many control characters


def encoding_of(file: DataFile) -> str:
    with open_bytes(file) as stream:
        encoding = detect_encoding(stream)
    if not encoding.lower().startswith(("ascii", "utf")):
        log.warning("Reading %s as %s. If that is wrong, set `encoding`.", file.name, encoding)
    return encoding


def open_bytes(file: DataFile) -> BinaryIO:
    with file.path.open("rb") as stream:
        compressed = stream.read(2) == b"\x1f\x8b"
    return cast(BinaryIO, gzip.open(file.path)) if compressed else file.path.open("rb")


def open_text(file: DataFile) -> TextIO:
    # Who says UTF-8 means it with or without a byte-order mark.
    encoding = "utf-8-sig" if codecs.lookup(file.encoding).name == "utf-8" else file.encoding
    return io.TextIOWrapper(open_bytes(file), encoding=encoding, errors=_MARK_DAMAGE)


def numbered_lines(text: TextIO) -> Iterator[NumberedLine]:
    size = min(_PIECE_CHARS, limits.ROW_CHARS)
    pieces = iter(partial(text.readline, size), "")
    for number, piece in enumerate(pieces, 1):
        if len(piece) < size or piece.endswith("\n"):
            yield number, piece
            continue
        line, ended = _long_line(piece, pieces)
        yield number, line
        # Only now, so that a refusal does not wait for the end of the line.
        while not ended:
            ended = next(pieces, "\n").endswith("\n")


def _long_line(piece: str, pieces: Iterator[str]) -> tuple[str | None, bool]:
    """Also tells whether its end was reached. It waits on disk until it is known to fit."""
    with tempfile.SpooledTemporaryFile(_HELD_BYTES) as waiting:
        length = 0
        while piece:
            ended = piece.endswith("\n")
            length += len(piece) - ended
            if length > limits.ROW_CHARS:
                return None, ended
            waiting.write(piece.encode(errors="surrogatepass"))
            piece = "" if ended else next(pieces, "")
        waiting.seek(0)
        return waiting.read().decode(errors="surrogatepass"), True


def read_plain_text(file: DataFile) -> Iterator[RawRow | UnreadableRow]:
    """One prompt a line."""
    with open_text(file) as text:
        for number, line in numbered_lines(text):
            where = f"{file.name}, line {number}"
            if line is None:
                yield UnreadableRow(limits.row_too_large(), where)
            elif DAMAGE_MARK in line:
                yield UnreadableRow(DAMAGE_CAUSE, where)
            elif prompt := line.strip():
                yield RawRow({PLAIN_COLUMN: prompt}, where)


def has_table_header(file: DataFile, known: KnownColumns) -> bool:
    """Excel saves tab-separated tables as .txt."""
    with open_text(file) as text:
        pieces = iter(lambda: text.readline(_LONGEST_HEADER), "")
        first = next(filter(str.strip, pieces), "").replace('"', "")
    if "\t" in first:
        return known.count_in(first.split("\t")) > 0
    return any(known.count_in(first.split(delimiter)) > 1 for delimiter in ",;")
