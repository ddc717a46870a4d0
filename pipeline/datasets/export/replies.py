"""The formats that hold replies as text: SFT, KTO and DPO."""

from collections.abc import Iterator, Sequence

import polars as pl

from rollmill.pipeline.datasets.export.options import ExportOptions
from rollmill.pipeline.datasets.export.rows import RowCounts, as_messages
from rollmill.pipeline.datasets.parts import ROW, TablePart, parts_of
from rollmill.pipeline.store.sources import RunSource
from rollmill.pipeline.training import selection

_TEXT = ("prompt_hash", "task_prompt", "completion")
_COMPLETION = pl.col("completion")
_UP_TO_THE_ANSWER = r"(?is)\A.*</think>\s*"
_ANSWERED = {
    "unfinished_thinking": ~_COMPLETION.str.contains("(?i)<think>"),
    "only_thinking": _COMPLETION.str.contains(r"\S"),
}


def sft(
    sources: Sequence[RunSource], options: ExportOptions, counts: RowCounts
) -> Iterator[pl.DataFrame]:
    for part in parts_of(sources, "rollouts"):
        for rows in _selected(part, _TEXT, options, counts):
            messages = pl.concat_list("task_prompt", as_messages("completion"))
            yield rows.select("prompt_hash", messages=messages)


def kto(
    sources: Sequence[RunSource], options: ExportOptions, counts: RowCounts
) -> Iterator[pl.DataFrame]:
    for part in parts_of(sources, "rollouts"):
        for rows in _selected(part, _TEXT, options, counts):
            yield rows.select(
                "prompt_hash",
                prompt="task_prompt",
                completion=as_messages("completion"),
                label=selection.PASSED,
            )


def dpo(
    sources: Sequence[RunSource], options: ExportOptions, counts: RowCounts
) -> Iterator[pl.DataFrame]:
    """Reads twice, since a task's widest margin may be in any part."""
    parts = [part for part in parts_of(sources, "rollouts") if part.num_rows()]
    if not parts:
        return
    candidates = pl.concat(
        _candidates(part, options, counts).with_columns(part=pl.lit(number, pl.UInt32))
        for number, part in enumerate(parts)
    )
    pairs = selection.best_pairs(candidates, options.pairs_per_task)
    counts.add_left_out("enough_pairs", 2 * (len(candidates) - len(pairs)))
    for number, part in enumerate(parts):
        yield from _with_text(part, pairs.filter(part=number), options)


def _candidates(part: TablePart, options: ExportOptions, counts: RowCounts) -> pl.DataFrame:
    """Numbers stand in for ids and texts, so that millions of pairs fit in memory."""
    rows = pl.concat(
        selection.for_pairing(rows.with_columns(rollout_id=ROW))
        for rows in _selected(part, selection.PAIR_COLUMNS, options, counts)
    )
    candidates = selection.candidate_pairs(rows, options.min_margin)
    counts.add_left_out("no_pair", len(rows) - 2 * len(candidates))
    return candidates


def _with_text(
    part: TablePart, pairs: pl.DataFrame, options: ExportOptions
) -> Iterator[pl.DataFrame]:
    wanted = pl.concat(
        pairs.select(pl.col(side).alias(ROW), pair="chosen") for side in ("chosen", "rejected")
    )
    waiting: list[pl.DataFrame] = []
    for batch in part.take(_TEXT, wanted):
        rows = pl.concat(
            [*waiting, strip_thinking(batch) if options.thinking == "strip" else batch]
        )
        is_chosen = pl.col(ROW) == pl.col("pair")
        rejected = rows.filter(~is_chosen).select("pair", rejected="completion")
        whole = rows.filter(is_chosen).join(rejected, on="pair", maintain_order="left")
        waiting = [rows.filter(pl.col("pair").is_unique())]
        yield whole.select(
            "prompt_hash",
            prompt="task_prompt",
            chosen=as_messages("completion"),
            rejected=as_messages("rejected"),
        )


def _selected(
    part: TablePart, columns: Sequence[str], options: ExportOptions, counts: RowCounts
) -> Iterator[pl.DataFrame]:
    for rows in counts.scan(part, selection.CONDITIONS[options.format], columns):
        yield (
            counts.filter(strip_thinking(rows), _ANSWERED) if options.thinking == "strip" else rows
        )


def strip_thinking(rows: pl.DataFrame) -> pl.DataFrame:
    """As `after_thinking` does for the scorers, on a whole column."""
    return rows.with_columns(_COMPLETION.str.replace(_UP_TO_THE_ANSWER, ""))
