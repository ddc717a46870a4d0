"""Near duplicates: MinHash and LSH propose pairs, and their true Jaccard similarity decides.

The bands lie in the database and the shingles in a file, so memory does not grow with the run.
"""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from operator import itemgetter
from typing import IO

import numpy as np
import polars as pl
from rensa import RMinHash  # type: ignore[import-untyped]

from rollmill.pipeline.datasets.curate.database import CurationDatabase
from rollmill.pipeline.datasets.curate.ngrams import Hashes, Words
from rollmill.pipeline.progress import Progress
from rollmill.pipeline.recipe.schema import CurateSettings

_SHINGLE_WORDS = 3
_SHORT_WORDS = 20
"""A shorter reply, such as a bare number, fits many prompts, and is compared only within one."""
_PERMUTATIONS = 128
_MIN_RECALL = 0.99  # that a pair which is just at the threshold shares a band
_BATCH_REMOVALS = 1 << 16

# Each row meets the first and the previous row of its bucket: all pairs would be quadratic.
_PAIRS = """
INSERT INTO pairs
WITH members AS (SELECT row_id, {band} AS bucket FROM bands SEMI JOIN comparable USING (row_id))
SELECT row_id, unnest([first_value(row_id) OVER bucket, lag(row_id) OVER bucket])
FROM members WHERE bucket IN (SELECT bucket FROM members GROUP BY bucket HAVING count(*) > 1)
WINDOW bucket AS (PARTITION BY bucket ORDER BY row_id)
QUALIFY row_number() OVER bucket > 1
"""
_LIKELIEST_FIRST = """
SELECT row_id, earlier FROM pairs GROUP BY row_id, earlier ORDER BY row_id, count(*) DESC, earlier
"""


class _ShingleStore:
    """On disk, by `row_id`: a row's shingles, and the row that it was found to repeat."""

    def __init__(self, shingles: IO[bytes], index: IO[bytes]) -> None:
        self._shingles, self._index, self._stored = shingles, index, 0

    def add(self, row_ids: pl.Series, words: Words) -> tuple[Hashes, Hashes]:
        """Gives the rows' distinct shingles, and the offset of each row's."""
        owners, shingles = words.ngrams(_SHINGLE_WORDS)
        is_new = pl.Series(shingles + owners.astype(np.uint64)).is_first_distinct().to_numpy()
        owners, shingles = owners[is_new], shingles[is_new]
        offsets = np.searchsorted(owners, np.arange(len(row_ids) + 1)).astype(np.uint64)
        counts = np.diff(offsets)
        entries = [offsets[:-1] + np.uint64(self._stored), counts, row_ids.to_numpy()]
        self._index.write(np.column_stack([own.astype(np.int64) for own in entries]).tobytes())
        self._shingles.write(shingles.tobytes())
        self._stored += len(shingles)
        self._index.flush()
        self._shingles.flush()
        return shingles, offsets

    def shingles(self, row_id: int) -> Hashes:
        start, count, _ = self._entry(row_id)
        return np.frombuffer(os.pread(self._shingles.fileno(), count * 8, start * 8), np.uint64)

    def original(self, row_id: int) -> int:
        """The row itself, unless it is a duplicate."""
        return self._entry(row_id)[2]

    def set_original(self, row_id: int, original: int) -> None:
        os.pwrite(self._index.fileno(), np.int64(original).tobytes(), row_id * 24 + 16)

    def _entry(self, row_id: int) -> list[int]:
        return memoryview(os.pread(self._index.fileno(), 24, row_id * 24)).cast("q").tolist()


def remove_near_duplicates(db: CurationDatabase, reason: str, settings: CurateSettings) -> None:
    width = _band_width(settings.similarity)
    # The whole signature is a band too: it finds a twin where every other bucket is crowded.
    bands = [(start, width) for start in range(0, _PERMUTATIONS - width + 1, width)] + [
        (0, _PERMUTATIONS)
    ]
    names = [f"band_{number}" for number in range(len(bands))]
    db.connection.execute(f"""
        CREATE TABLE bands (row_id BIGINT, {", ".join(f"{name} UBIGINT" for name in names)});
        CREATE TABLE comparable AS SELECT row_id FROM remaining_rows WHERE ok;
        CREATE TABLE pairs (row_id BIGINT, earlier BIGINT);
    """)
    with _open_store(db, "replies") as store, _open_store(db, "observed") as observed:
        for rows in db.texts("Sketching replies", "prompt_hash", "answer", "correct"):
            db.append("bands", _sketch(rows, bands, store))
            if db.has_episodes:
                observed.add(rows["row_id"], Words.of(rows["observed"]))
        with Progress("Pairing replies", len(names), "bands") as progress:
            for done, name in enumerate(names, 1):
                db.connection.execute(_PAIRS.format(band=name))
                progress.update(done)
        db.connection.execute("DROP TABLE bands; DROP TABLE comparable")
        found = _confirmed(db, store, observed, settings.similarity)
        pieces = iter(lambda: list(itertools.islice(found, _BATCH_REMOVALS)), [])
        db.remove_ids(reason, map(pl.Series, pieces))
    db.connection.execute("DROP TABLE pairs")


@contextmanager
def _open_store(db: CurationDatabase, name: str) -> Iterator[_ShingleStore]:
    with (
        (db.scratch / f"{name}-shingles").open("w+b") as shingles,
        (db.scratch / f"{name}-index").open("w+b") as index,
    ):
        yield _ShingleStore(shingles, index)


def _band_width(similarity: float) -> int:
    """The widest, and so the one with the fewest needless pairs, that misses hardly any."""
    return max(
        width
        for width in range(1, _PERMUTATIONS + 1)
        if 1 - (1 - similarity**width) ** (_PERMUTATIONS // width) >= _MIN_RECALL
    )


def _sketch(rows: pl.DataFrame, bands: list[tuple[int, int]], store: _ShingleStore) -> pl.DataFrame:
    words = Words.of(rows["completion"])
    shingles, offsets = store.add(rows["row_id"], words)

    matrix = RMinHash.digest_matrix_from_flat_token_hashes(shingles, offsets, _PERMUTATIONS, 0)
    signatures = np.array(matrix.to_rows(), np.uint64)
    # A right and a wrong reply may differ in one digit, and that is what a group teaches.
    within = pl.when(pl.Series(words.counts < _SHORT_WORDS)).then("prompt_hash")
    kinds = rows.select("answer", "correct", within).hash_rows(0).to_numpy()
    signatures *= (
        np.random.default_rng(0).integers(1 << 63, size=_PERMUTATIONS, dtype=np.uint64) | 1
    )
    buckets = [kinds + signatures[:, start : start + width].sum(axis=1) for start, width in bands]
    columns = {f"band_{number}": bucket for number, bucket in enumerate(buckets)}
    return pl.DataFrame({"row_id": rows["row_id"], **columns}).filter(words.counts > 0)


def _confirmed(
    db: CurationDatabase, store: _ShingleStore, observed: _ShingleStore, similarity: float
) -> Iterator[int]:
    """Only a row that stays can make another a duplicate, so likeness does not run in chains.

    Episodes must be alike on both sides: as one text, a long result that two of them share would
    hide what the model did differently.
    """

    def were_told_alike(row_id: int, other: int) -> bool:
        own = set(observed.shingles(row_id).tolist())
        return _jaccard(own, observed.shingles(other)) >= similarity

    pairs = (pair for frame in db.stream(_LIKELIEST_FIRST) for pair in frame.iter_rows())
    with Progress("Comparing replies", db.num_rows, "rollouts") as progress:
        for row_id, own_pairs in itertools.groupby(pairs, itemgetter(0)):
            own = set(store.shingles(row_id).tolist())
            for original in dict.fromkeys(store.original(earlier) for _, earlier in own_pairs):
                is_alike = _jaccard(own, store.shingles(original)) >= similarity
                if is_alike and (not db.has_episodes or were_told_alike(row_id, original)):
                    store.set_original(row_id, original)
                    yield row_id
                    break
            progress.update(row_id)
        progress.update(db.num_rows)


def _jaccard(own: set[int], other: Hashes) -> float:
    shared = len(own.intersection(other.tolist()))
    return shared / union if (union := len(own) + len(other) - shared) else 1
