"""The formats that hold replies as text: SFT, KTO and DPO."""

import itertools
import json
import logging
from collections.abc import Iterator

import polars as pl

from rollmill.pipeline.datasets.export import episodes
from rollmill.pipeline.datasets.export.episodes import ExportedRuns
from rollmill.pipeline.datasets.export.options import ExportOptions
from rollmill.pipeline.datasets.export.rows import RowCounts, as_messages
from rollmill.pipeline.datasets.parts import ROW, TablePart
from rollmill.pipeline.training import selection

log = logging.getLogger(__name__)

_TEXT = ("prompt_hash", "task_prompt", "completion")
_COMPLETION = pl.col("completion")
_ANSWERED = {
    "unfinished_thinking": ~_COMPLETION.str.contains("(?i)<think>"),
    "only_thinking": _COMPLETION.str.contains(r"\S"),
}


def sft(runs: ExportedRuns, options: ExportOptions, counts: RowCounts) -> Iterator[pl.DataFrame]:
    partial, lowest = 0, 1.0
    for part in runs.parts:
        for rows in _selected(runs, part, options, counts, "score", "correct"):
            scores = rows.filter("correct", pl.col("score") < 1)["score"].to_list()
            partial, lowest = partial + len(scores), min([lowest, *scores])
            messages = pl.concat_list("task_prompt", "replies")
            yield rows.select("prompt_hash", "tools", messages=messages)
    if partial and options.pass_score is None:
        log.info(
            "%d rows pass with less than the full score, from %g up. --pass-score sets the least.",
            *(partial, lowest),
        )


def kto(runs: ExportedRuns, options: ExportOptions, counts: RowCounts) -> Iterator[pl.DataFrame]:
    for part in runs.parts:
        for rows in _selected(runs, part, options, counts):
            yield rows.select(
                *("prompt_hash", "tools"),
                prompt="task_prompt",
                completion="replies",
                label=selection.PASSED,
            )


def dpo(runs: ExportedRuns, options: ExportOptions, counts: RowCounts) -> Iterator[pl.DataFrame]:
    """Reads twice, since a task's widest margin may be in any part."""
    parts = [part for part in runs.parts if part.num_rows()]
    if not parts:
        return
    candidates = pl.concat(
        _candidates(runs, part, options, counts).with_columns(part=pl.lit(number, pl.UInt32))
        for number, part in enumerate(parts)
    )
    pairs = selection.best_pairs(candidates, options.pairs_per_task)
    counts.add_left_out("enough_pairs", 2 * (len(candidates) - len(pairs)))
    for number, part in enumerate(parts):
        yield from _with_text(runs, part, pairs.filter(part=number), options)


def _candidates(
    runs: ExportedRuns, part: TablePart, options: ExportOptions, counts: RowCounts
) -> pl.DataFrame:
    """Numbers stand in for ids and texts, so that millions of pairs fit in memory."""
    rows = pl.concat(
        _for_pairing(runs, rows.with_columns(rollout_id=ROW))
        for rows in _selected(runs, part, options, counts, *selection.PAIR_COLUMNS)
    )
    candidates = selection.candidate_pairs(rows, options.min_margin)
    counts.add_left_out("no_pair", len(rows) - 2 * len(candidates))
    return candidates


def _for_pairing(runs: ExportedRuns, rows: pl.DataFrame) -> pl.DataFrame:
    """Replies are compared as they are written, which may be without their thinking."""
    paired = selection.for_pairing(rows)
    if not runs.has_tools:
        return paired
    written = (json.loads(own) for own in rows["replies"].list.last())
    texts = [
        repr((own["content"], [call["function"] for call in own.get("tool_calls", ())]))
        for own in written
    ]
    return paired.with_columns(replies=pl.Series(texts, dtype=pl.String).hash())


def _with_text(
    runs: ExportedRuns, part: TablePart, pairs: pl.DataFrame, options: ExportOptions
) -> Iterator[pl.DataFrame]:
    wanted = pl.concat(
        pairs.select(pl.col(side).alias(ROW), pair="chosen") for side in ("chosen", "rejected")
    )
    waiting: list[pl.DataFrame] = []
    for batch in part.take(_columns(runs), wanted):
        rows = pl.concat([*waiting, _with_replies(runs, batch, options, RowCounts())])
        is_chosen = pl.col(ROW) == pl.col("pair")
        rejected = rows.filter(~is_chosen).select("pair", rejected="replies")
        whole = rows.filter(is_chosen).join(rejected, on="pair", maintain_order="left")
        waiting = [rows.filter(pl.col("pair").is_unique())]
        yield whole.select(
            *("prompt_hash", "tools", "rejected"),
            prompt="task_prompt",
            chosen="replies",
        )


def _selected(
    runs: ExportedRuns, part: TablePart, options: ExportOptions, counts: RowCounts, *columns: str
) -> Iterator[pl.DataFrame]:
    """With `task_prompt` and `replies` as the file holds them."""
    conditions = {
        reason: met
        for reason, met in _conditions(options).items()
        if runs.has_episodes or "messages" not in met.meta.root_names()  # which is slow to read
    }
    for rows in counts.scan(part, conditions, (*_columns(runs), *columns)):
        yield _with_replies(runs, rows, options, counts)


def _conditions(options: ExportOptions) -> dict[str, pl.Expr]:
    conditions = selection.CONDITIONS[options.format]
    if options.format != "sft":
        return conditions
    # Counted apart, so that the summary shows what a lower threshold could add.
    is_partial = pl.col("score").is_between(0, 1, "none") & (pl.col("score_kind") != "relative")
    listed = list(conditions.items())
    place = list(conditions).index("not_passed")
    listed.insert(place, ("partial_score", selection.PASSED | ~is_partial.fill_null(False)))
    return dict(listed)


def _columns(runs: ExportedRuns) -> tuple[str, ...]:
    return (*_TEXT, *episodes.COLUMNS) if runs.has_episodes else _TEXT


def _with_replies(
    runs: ExportedRuns, rows: pl.DataFrame, options: ExportOptions, counts: RowCounts
) -> pl.DataFrame:
    strips = options.thinking == "strip"
    if not runs.has_episodes:
        rows = counts.filter(strip_thinking(rows), _ANSWERED) if strips else rows
        return rows.with_columns(replies=as_messages("completion"), tools=None)
    replies = episodes.replies_of(rows)
    faults = [
        episodes.parse_arguments(own) or (episodes.strip_replies(own) if strips else None)
        for own in replies
    ]
    for fault in filter(None, faults):
        counts.add_left_out(fault, 1)
    is_whole = pl.Series([fault is None for fault in faults], dtype=pl.Boolean)
    rows = rows.filter(is_whole)
    return rows.with_columns(
        task_prompt=runs.column(rows["task_prompt"].to_list()),
        replies=runs.column(itertools.compress(replies, is_whole)),
        tools=episodes.TOOLS,
    )


def strip_thinking(rows: pl.DataFrame) -> pl.DataFrame:
    """As `after_thinking` does for the scorers, on a whole column."""
    return rows.with_columns(_COMPLETION.str.replace(episodes.UP_TO_THE_ANSWER, ""))
