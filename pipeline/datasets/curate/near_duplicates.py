"""Near duplicates: MinHash and LSH propose pairs, and their true Jaccard similarity decides.

The bands lie in the ledger and the shingles in a file, so memory does not grow with the run.
"""

import itertools
import os
from collections.abc import Iterator
from operator import itemgetter
from typing import IO

import numpy as np
import polars as pl
from rensa import RMinHash  # type: ignore[import-untyped]

from rollmill.pipeline.datasets.curate.ledger import Ledger
from rollmill.pipeline.datasets.curate.words import Hashes, Words
from rollmill.pipeline.progress import Progress
from rollmill.pipeline.recipe.schema import CurateSettings

SHINGLE_WORDS = 3
SHORT_WORDS = 20
"""A shorter reply, such as a bare number, fits many prompts, and is compared only within one."""
_SLOTS = 128
_LEAST_CHANCE = 0.99  # that a pair which is just at the threshold shares a band
_REMOVALS_AT_ONCE = 1 << 16

# Each row meets the first and the previous row of its bucket: all pairs would be quadratic.
_PAIRS = """
INSERT INTO pairs
WITH members AS (SELECT place, {band} AS bucket FROM bands SEMI JOIN comparable USING (place))
SELECT place, unnest([first_value(place) OVER bucket, lag(place) OVER bucket])
FROM members WHERE bucket IN (SELECT bucket FROM members GROUP BY bucket HAVING count(*) > 1)
WINDOW bucket AS (PARTITION BY bucket ORDER BY place)
QUALIFY row_number() OVER bucket > 1
"""
_LIKELIEST_FIRST = """
SELECT place, earlier FROM pairs GROUP BY place, earlier ORDER BY place, count(*) DESC, earlier
"""


class _Shelf:
    """On disk, by place: a row's shingles, and the row that it was found to repeat."""

    def __init__(self, shingles: IO[bytes], index: IO[bytes]) -> None:
        self._shingles, self._index, self._stored = shingles, index, 0

    def add(self, places: pl.Series, shingles: Hashes, offsets: Hashes) -> None:
        counts = np.diff(offsets)
        entries = [offsets[:-1] + np.uint64(self._stored), counts, places.to_numpy()]
        self._index.write(np.column_stack([own.astype(np.int64) for own in entries]).tobytes())
        self._shingles.write(shingles.tobytes())
        self._stored += len(shingles)
        self._index.flush()
        self._shingles.flush()

    def shingles(self, place: int) -> Hashes:
        start, count, _ = self._entry(place)
        return np.frombuffer(os.pread(self._shingles.fileno(), count * 8, start * 8), np.uint64)

    def original(self, place: int) -> int:
        """The row itself, unless it is a duplicate."""
        return self._entry(place)[2]

    def set_original(self, place: int, original: int) -> None:
        os.pwrite(self._index.fileno(), np.int64(original).tobytes(), place * 24 + 16)

    def _entry(self, place: int) -> list[int]:
        return memoryview(os.pread(self._index.fileno(), 24, place * 24)).cast("q").tolist()


def remove_near_duplicates(ledger: Ledger, reason: str, settings: CurateSettings) -> None:
    width = band_width(settings.similarity)
    # The whole signature is a band too: it finds a twin where every other bucket is crowded.
    bands = [(start, width) for start in range(0, _SLOTS - width + 1, width)] + [(0, _SLOTS)]
    names = [f"band_{number}" for number in range(len(bands))]
    ledger.database.execute(f"""
        CREATE TABLE bands (place BIGINT, {", ".join(f"{name} UBIGINT" for name in names)});
        CREATE TABLE comparable AS SELECT place FROM standing WHERE ok;
        CREATE TABLE pairs (place BIGINT, earlier BIGINT);
    """)
    with (
        (ledger.scratch / "shingles").open("w+b") as shingles,
        (ledger.scratch / "shingle-index").open("w+b") as index,
    ):
        shelf = _Shelf(shingles, index)
        for rows in ledger.texts("Sketching replies", "prompt_hash", "answer", "correct"):
            ledger.append("bands", _sketch(rows, bands, shelf))
        with Progress("Pairing replies", len(names), "bands") as progress:
            for done, name in enumerate(names, 1):
                ledger.database.execute(_PAIRS.format(band=name))
                progress.update(done)
        ledger.database.execute("DROP TABLE bands; DROP TABLE comparable")
        found = _confirmed(ledger, shelf, settings.similarity)
        pieces = iter(lambda: list(itertools.islice(found, _REMOVALS_AT_ONCE)), [])
        ledger.remove_found(reason, map(pl.Series, pieces))
    ledger.database.execute("DROP TABLE pairs")


def band_width(similarity: float) -> int:
    """The widest, and so the one with the fewest needless pairs, that misses hardly any."""
    return max(
        width
        for width in range(1, _SLOTS + 1)
        if 1 - (1 - similarity**width) ** (_SLOTS // width) >= _LEAST_CHANCE
    )


def _sketch(rows: pl.DataFrame, bands: list[tuple[int, int]], shelf: _Shelf) -> pl.DataFrame:
    words = Words.of(rows["completion"])
    owners, shingles = words.ngrams(SHINGLE_WORDS)
    is_new = pl.Series(shingles + owners.astype(np.uint64)).is_first_distinct().to_numpy()
    owners, shingles = owners[is_new], shingles[is_new]
    offsets = np.searchsorted(owners, np.arange(len(rows) + 1)).astype(np.uint64)
    shelf.add(rows["place"], shingles, offsets)

    matrix = RMinHash.digest_matrix_from_flat_token_hashes(shingles, offsets, _SLOTS, 0)
    signatures = np.array(matrix.to_rows(), np.uint64)
    # A right and a wrong reply may differ in one digit, and that is what a group teaches.
    within = pl.when(pl.Series(words.counts < SHORT_WORDS)).then("prompt_hash")
    kinds = rows.select("answer", "correct", within).hash_rows(0).to_numpy()
    signatures *= np.random.default_rng(0).integers(1 << 63, size=_SLOTS, dtype=np.uint64) | 1
    buckets = [kinds + signatures[:, start : start + width].sum(axis=1) for start, width in bands]
    columns = {f"band_{number}": bucket for number, bucket in enumerate(buckets)}
    return pl.DataFrame({"place": rows["place"], **columns}).filter(words.counts > 0)


def _confirmed(ledger: Ledger, shelf: _Shelf, similarity: float) -> Iterator[int]:
    """Only a row that stays can make another a duplicate, so likeness does not run in chains."""
    pairs = (pair for frame in ledger.stream(_LIKELIEST_FIRST) for pair in frame.iter_rows())
    with Progress("Comparing replies", ledger.rows, "rollouts") as progress:
        for place, own_pairs in itertools.groupby(pairs, itemgetter(0)):
            own = set(shelf.shingles(place).tolist())
            for original in dict.fromkeys(shelf.original(earlier) for _, earlier in own_pairs):
                other = shelf.shingles(original).tolist()
                shared = len(own.intersection(other))
                if shared / (len(own) + len(other) - shared) >= similarity:
                    shelf.set_original(place, original)
                    yield place
                    break
            progress.update(place)
        progress.update(ledger.rows)
