"""Opens a file as text, whatever its compression, encoding and line ends."""

import codecs
import gzip
import io
import re
from typing import BinaryIO, TextIO, cast

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.records import DataFile

DAMAGE_MARK = "\udcff"
"""Stands for bytes that cannot be decoded, so that they cost one row. No valid text holds it."""
DAMAGE_CAUSE = "it has bytes that do not fit the rest of the file's encoding; save it as UTF-8"

_MARK_DAMAGE = "rollmill-mark-damage"
codecs.register_error(
    _MARK_DAMAGE, lambda error: (DAMAGE_MARK, cast(UnicodeDecodeError, error).end)
)

_SAMPLE_BYTES = 1 << 20
_BYTE_ORDER_MARKS = (  # UTF-32's begins with UTF-16's, so it comes first.
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
# Bytes that Windows-1252 lacks; and what kana and Mac Roman's accents look like in it.
_NOT_WINDOWS_1252 = re.compile(rb"[\x81\x8d\x8f\x90\x9d]|\x83.\x83|[a-z][\x88\x8a\x8e\x9f]")


def open_bytes(file: DataFile) -> BinaryIO:
    with file.path.open("rb") as stream:
        compressed = stream.read(2) == b"\x1f\x8b"
    return cast(BinaryIO, gzip.open(file.path)) if compressed else file.path.open("rb")


def open_text(file: DataFile) -> TextIO:
    with open_bytes(file) as stream:
        encoding = _find_encoding(stream, file.name)
    return io.TextIOWrapper(open_bytes(file), encoding=encoding, errors=_MARK_DAMAGE)


def _find_encoding(stream: BinaryIO, name: str) -> str:
    sample = stream.read(_SAMPLE_BYTES)
    for mark, encoding in _BYTE_ORDER_MARKS:
        if sample.startswith(mark):
            return encoding
    even_zeros, odd_zeros = sample[0:4096:2].count(0), sample[1:4096:2].count(0)
    if abs(even_zeros - odd_zeros) > len(sample[:4096]) / 16:
        return "utf-16-be" if even_zeros > odd_zeros else "utf-16-le"

    # The first accent, which tells the encodings apart, may come anywhere.
    while sample and sample.isascii():
        sample = stream.read(_SAMPLE_BYTES)
    sample += stream.read(_SAMPLE_BYTES)
    text = codecs.getincrementaldecoder("utf-8")(_MARK_DAMAGE).decode(
        sample, final=not stream.read(1)
    )
    damaged = text.count(DAMAGE_MARK)
    sound = len(text) - len(text.encode("ascii", "ignore")) - damaged
    if sound >= damaged:
        return "utf-8"
    if _looks_western(sample):
        return "cp1252"
    raise InputError(f"{name} is not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8.")


def _looks_western(sample: bytes) -> bool:
    """Western text has an accent here and there; other scripts fill whole words with high bytes."""
    high = len(re.findall(rb"[\xa1-\xff]", sample))
    in_runs = sum(map(len, re.findall(rb"[\xa1-\xff]{4,}", sample)))
    return in_runs <= high / 4 and not _NOT_WINDOWS_1252.search(sample)
