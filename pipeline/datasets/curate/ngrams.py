"""Many texts as one array of hashed words, and the hashes of their n-grams."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]
Indices = NDArray[np.int64]

# In scripts that are written without spaces, each character counts as a word.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"
WORDS = rf"[\w--[{_UNSPACED}]]+|[{_UNSPACED}]"
WORDS_AND_SIGNS = rf"[\w--[{_UNSPACED}]]{{1,16}}|\S|\s{{16}}"
_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Words:
    hashes: Hashes
    counts: Indices
    """Of each text's words."""

    @classmethod
    def of(cls, texts: pl.Series, pattern: str = WORDS) -> "Words":
        """Case and Unicode's variants of a character make no difference."""
        found = texts.fill_null("").str.normalize("NFKC").str.to_lowercase()
        found = found.str.extract_all(pattern)
        hashes = found.explode().drop_nulls().hash(0).to_numpy()
        return cls(hashes, found.list.len().cast(pl.Int64).to_numpy())

    def ngrams(self, size: int) -> tuple[Indices, Hashes]:
        """Which text each belongs to, and its hash. A text with fewer words is one n-gram."""
        texts, left = self._positions()
        short = (left == self.counts[texts]) & (left < size)
        hashes = np.zeros_like(self.hashes)
        for length, rolled in self._rolled(size):
            ends_here = short & (left == length) if length < size else left >= size
            np.copyto(hashes, rolled, where=ends_here)
        whole = short | (left >= size)
        return texts[whole], hashes[whole]

    def ngrams_of_sizes(self, sizes: set[int]) -> Iterator[tuple[Indices, Hashes]]:
        """The same for each of these sizes, of the texts that are long enough."""
        texts, left = self._positions()
        for length, rolled in self._rolled(max(sizes, default=0)):
            if length in sizes:
                yield texts[left >= length], rolled[left >= length]

    def _positions(self) -> tuple[Indices, Indices]:
        """For each word, its text, and the words that are left in it from there."""
        texts = np.repeat(np.arange(len(self.counts)), self.counts)
        return texts, np.cumsum(self.counts)[texts] - np.arange(len(texts))

    def _rolled(self, longest: int) -> Iterator[tuple[int, Hashes]]:
        """The hash of the 1, 2, ... words from each position, in one array that is reused."""
        rolled = np.zeros_like(self.hashes)
        for length in range(1, longest + 1):
            following = self.hashes[length - 1 :]
            rolled[: len(following)] += following
            rolled *= _ODD_MULTIPLIER
            yield length, rolled
