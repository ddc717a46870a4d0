"""Compares column names as people do: "Difficulty Level" is "difficulty_level"."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

_IGNORED = re.compile(r"[\s_\-\ufeff\u200b]+")


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    return _IGNORED.sub("", unicodedata.normalize("NFKC", name)).casefold()


def list_names(names: Iterable[str]) -> str:
    """For a message, so of bounded length."""
    return ", ".join(repr(name[:40]) for name in list(names)[:30])


class KnownColumns:
    """The names that the caller recognises, by which headers, delimiters and sheets are found."""

    def __init__(self, names: Iterable[str], optional: Iterable[str] = ()) -> None:
        """An `optional` column's faulty cell spoils its row only if the caller then reads it."""
        self._optional = frozenset(map(column_key, optional))
        self._keys = frozenset(map(column_key, names)) | self._optional

    def must_be_sound(self, name: str) -> bool:
        return name in self and column_key(name) not in self._optional

    def __contains__(self, cell: object) -> bool:
        # The length test keeps very large cells out of the cache.
        return isinstance(cell, str) and len(cell) < 256 and column_key(cell) in self._keys

    def count_in(self, cells: Iterable[object]) -> int:
        return len({column_key(str(cell)) for cell in cells if cell in self})
