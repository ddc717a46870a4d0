"""Finds rows that share n-grams with the prompts of evaluation sets."""

import itertools
import logging
from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from rollmill.pipeline.datasets.curate.database import CurationDatabase
from rollmill.pipeline.datasets.curate.ngrams import Hashes, Indices, Words
from rollmill.pipeline.envs.columns.prompts import PROMPT_COLUMNS, read_question
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.rows import Row, read_rows
from rollmill.pipeline.inputs.source import Source
from rollmill.pipeline.recipe.schema import CurateSettings

log = logging.getLogger(__name__)

_MIN_WORDS = 4  # a shorter prompt would be found everywhere, so it has to be a whole line
_BOILERPLATE_FROM = 3  # prompts that share an n-gram
_BATCH_PROMPTS = 2048
_MOST_BLOOM_BITS = 26


class _EvaluationIndex:
    def __init__(self, sources: Sequence[Source], size: int) -> None:
        self._size = size
        grams = pl.concat(_ngrams(sources, size)).unique()
        sharing = pl.len().over("gram")
        # A prompt that has nothing but shared n-grams is still found, by its rarest ones.
        grams = grams.with_columns(sharing=sharing).filter(
            (pl.col("sharing") < _BOILERPLATE_FROM)
            | (pl.col("sharing") == pl.col("sharing").min().over("prompt"))
        )
        self._sizes = {size, *grams["size"].filter(grams["size"] >= _MIN_WORDS).unique()}
        self._has_tiny = bool((grams["size"] < _MIN_WORDS).any())
        self._hashes = grams["gram"].unique().sort().to_numpy()
        bits = min(len(self._hashes).bit_length() + 7, _MOST_BLOOM_BITS)  # under 1% are set
        self._bloom, self._shift = np.zeros(1 << bits, bool), 64 - bits
        self._bloom[self._hashes >> self._shift] = True

    def in_prompts(self, prompts: pl.Series) -> pl.Series:
        found = self._in(prompts, self._sizes)
        if self._has_tiny:
            lines = prompts.str.split("\n").to_frame("line").with_row_index().explode("line")
            tiny = self._known(*Words.of(lines["line"]).ngrams(_MIN_WORDS))
            found = found.scatter(lines["index"].gather(tiny).unique().sort(), True)
        return found

    def in_replies(self, replies: pl.Series) -> pl.Series:
        return self._in(replies, {self._size})

    def _in(self, texts: pl.Series, sizes: set[int]) -> pl.Series:
        found = np.zeros(len(texts), bool)
        for owners, hashes in Words.of(texts).ngrams_of_sizes(sizes):
            found[self._known(owners, hashes)] = True
        return pl.Series(found)

    def _known(self, owners: Indices, hashes: Hashes) -> Indices:
        likely = self._bloom[hashes >> self._shift]  # much quicker than a search
        owners, hashes = owners[likely], hashes[likely]
        nearest = np.searchsorted(self._hashes, hashes).clip(max=len(self._hashes) - 1)
        known: Indices = owners[self._hashes[nearest] == hashes]
        return known


def remove_overlap(db: CurationDatabase, reason: str, settings: CurateSettings) -> None:
    index = _EvaluationIndex(settings.overlap, settings.overlap_words)

    def overlapping(rows: pl.DataFrame) -> pl.Series:
        contents = rows["task_prompt"].list.eval(pl.element().struct.field("content"))
        prompts = contents.list.join("\n").fill_null("")
        distinct = prompts.unique()
        in_prompt = prompts.is_in(distinct.filter(index.in_prompts(distinct)).implode())
        if db.has_episodes:  # a later question, or a page that a tool fetched
            in_prompt |= index.in_prompts(rows["observed"].fill_null(""))
        return rows["row_id"].filter(in_prompt | index.in_replies(rows["completion"]))

    db.remove_ids(reason, map(overlapping, db.texts("Finding overlap", "task_prompt")))


def _ngrams(sources: Sequence[Source], size: int) -> Iterator[pl.DataFrame]:
    for source in sources:
        prompts = read_rows(
            source, _question, expected=PROMPT_COLUMNS, purpose="decontaminate", on_skip=_warn
        )
        count = 0
        while some := list(itertools.islice(prompts, _BATCH_PROMPTS)):
            words = Words.of(pl.Series(some))
            owners, hashes = words.ngrams(size)
            count += int(np.count_nonzero(words.counts))
            grams = pl.DataFrame(
                {"owner": owners, "gram": hashes, "size": words.counts[owners].clip(max=size)}
            )
            # Named by its words, so that a prompt which is listed twice counts once.
            named = pl.col("gram").sum().over("owner")
            yield grams.select("gram", pl.col("size").cast(pl.UInt8), prompt=named)
        if not count:
            raise InputError(f"The prompts of {source.path} have no words.")
        log.info("%s has %d prompts", source.path, count)


def _question(row: Row) -> str:
    """Without passage or options, which other questions share, or another set words anew."""
    turns = read_question(row)[1].turns
    return "\n".join(turn["content"] for turn in turns if turn["role"] == "user")


def _warn(problem: str) -> None:
    log.warning("%s", problem)
