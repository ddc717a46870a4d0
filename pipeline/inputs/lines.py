"""Reads a text's lines, and never holds one that is larger than a row may be."""

import tempfile
from collections.abc import Iterator
from functools import partial
from typing import TextIO

from rollmill.pipeline import limits

_PIECE_CHARS = 1 << 20
_HELD_BYTES = 1 << 25

NumberedLine = tuple[int, str | None]
"""None stands for a line beyond the limit."""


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
