"""Opens a file as text, whatever its compression, encoding and line ends."""

import codecs
import gzip
import io
import logging
from functools import partial
from itertools import filterfalse, islice
from typing import BinaryIO, TextIO, cast

import chardet

from rollmill.pipeline.inputs.records import DataFile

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


def detect_encoding(stream: BinaryIO) -> str:
    """chardet is shown the opening and the first blocks that are not ASCII, wherever they come."""
    blocks = iter(partial(stream.read, _BLOCK_BYTES), b"")
    sample = b"".join([next(blocks, b""), *islice(filterfalse(bytes.isascii, blocks), _BLOCKS)])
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
