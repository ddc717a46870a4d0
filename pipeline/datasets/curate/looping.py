"""Finds replies that say the same thing over and over."""

import numpy as np
import polars as pl

from rollmill.pipeline.datasets.curate.ledger import Ledger
from rollmill.pipeline.datasets.curate.words import WORDS_AND_SIGNS, Words
from rollmill.pipeline.recipe.schema import CurateSettings

# Long enough that lists, tables and worked sums, whose lines look alike, do not count.
_RUN = 20


def remove_looping(ledger: Ledger, reason: str, settings: CurateSettings) -> None:
    found = (
        rows["place"].filter(repeated_share(rows["completion"]) > settings.looping_share)
        for rows in ledger.texts("Finding loops")
    )
    ledger.remove_found(reason, found)


def repeated_share(replies: pl.Series) -> pl.Series:
    """Of each reply's runs of words and signs, the share that it has had before."""
    [(texts, hashes)] = Words.of(replies, WORDS_AND_SIGNS).runs({_RUN})
    is_new = pl.Series(hashes + texts.astype(np.uint64)).is_first_distinct().to_numpy()
    repeats = np.bincount(texts[~is_new], minlength=len(replies))
    return pl.Series(repeats / np.maximum(1, np.bincount(texts, minlength=len(replies))))
