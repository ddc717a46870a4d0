"""Atropos's format: a group a row, with the tokens as they were sampled."""

from collections.abc import Iterator

import polars as pl
import pyarrow as pa

from rollmill.pipeline.datasets.export import episodes
from rollmill.pipeline.datasets.export.episodes import ExportedRuns
from rollmill.pipeline.datasets.export.options import ExportOptions
from rollmill.pipeline.datasets.export.rows import RowCounts, as_messages, is_validation
from rollmill.pipeline.datasets.parts import ROW, TablePart
from rollmill.pipeline.training import selection

_MASKED, _PROMPT_LOGPROB = -100, 1.0
_PROMPT, _REPLY = pl.col("prompt_token_ids"), pl.col("completion_token_ids")
_IS_IMPORTED = pl.col("source") == "imported"
_COLUMNS = (
    *("group_id", "prompt_hash", "source", "task_prompt", "completion", "reward"),
    *("prompt_token_ids", "completion_token_ids", "logprobs", "loss_mask"),
)
# A run has 0.0 on the tokens that were not sampled. An imported group keeps what it came with.
_IS_MASKED = 1 - pl.col("loss_mask").cast(pl.List(pl.Float32))
_AS_IN_ATROPOS = pl.coalesce(
    pl.when(~_IS_IMPORTED).then(pl.col("logprobs") + _IS_MASKED * _PROMPT_LOGPROB), "logprobs"
)
_SEQUENCES = {
    "tokens": pl.concat_list(_PROMPT, _REPLY),
    "masks": pl.concat_list(
        _PROMPT * 0 + _MASKED,
        pl.coalesce(
            (_REPLY - _MASKED) * pl.col("loss_mask").cast(pl.List(pl.Int32)) + _MASKED, _REPLY
        ),
    ),
    "scores": pl.col("reward"),
    "inference_logprobs": pl.concat_list(
        _PROMPT.cast(pl.List(pl.Float32)) * 0 + _PROMPT_LOGPROB, "logprobs"
    ),
    "messages": pl.when(pl.col("completion").is_not_null()).then(
        pl.concat_list("task_prompt", as_messages("completion"))
    ),
}


def atropos(
    runs: ExportedRuns, options: ExportOptions, counts: RowCounts
) -> Iterator[pl.DataFrame]:
    conditions = selection.CONDITIONS["grpo"].copy()
    # Atropos chose an imported group already, so it goes back as it came, with or without signal.
    conditions["not_kept"] |= _IS_IMPORTED | options.all_groups
    conditions = {
        **selection.USABLE,
        "no_tokens": _PROMPT.is_not_null() & _REPLY.is_not_null(),
        **conditions,
    }
    columns = (*_COLUMNS, *(episodes.COLUMNS if runs.has_episodes else ()))
    for part in runs.parts:
        for groups in _whole_groups(part, counts.scan(part, conditions, columns)):
            # The rows of an imported group may differ in their prompts, and so in their sides.
            side = is_validation(groups["prompt_hash"], options.validation)
            rows = groups.with_columns(group=2 * pl.col("last_row").cast(pl.Int64) + side)
            has_rival = pl.col("group").is_duplicated() | _IS_IMPORTED | options.all_groups
            if len(rows := counts.filter(rows, {"alone": has_rival})):
                rows = rows if rows["group"].is_sorted() else rows.sort("group", ROW)
                yield _nested(rows, _sequences(runs, rows))


def _sequences(runs: ExportedRuns, rows: pl.DataFrame) -> pl.DataFrame:
    if not runs.has_episodes:
        return rows.select(**_SEQUENCES)
    parts = (rows["task_prompt"].to_list(), episodes.replies_of(rows), rows["completion"])
    whole = (
        None if last is None else [*prompt, *replies]
        for prompt, replies, last in zip(*parts, strict=True)
    )
    own: dict[str, pl.Series | pl.Expr] = {"messages": runs.column(whole), "tools": episodes.TOOLS}
    return rows.with_columns(logprobs=_AS_IN_ATROPOS).select(**(_SEQUENCES | own))


def _whole_groups(part: TablePart, batches: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Each row gets `last_row`, the row where its group ends."""
    if not (names := list(part.frames(["group_id"]))):
        return
    ends = pl.concat(names).select(pl.col(ROW).max().over("group_id")).to_series()
    waiting: list[pl.DataFrame] = []
    for batch in filter(len, batches):
        rows = pl.concat([*waiting, batch.with_columns(last_row=ends.gather(batch[ROW]))])
        is_whole = pl.col("last_row") <= batch[ROW][-1]
        waiting = [rows.filter(~is_whole)]
        yield rows.filter(is_whole)
    yield from waiting


def _nested(rows: pl.DataFrame, sequences: pl.DataFrame) -> pl.DataFrame:
    """Puts offsets around the columns, where a `group_by` would copy every token again."""
    sizes = rows["group"].rle().struct.field("len").cast(pl.Int64)
    offsets = pa.array([0, *sizes.cum_sum()], pa.int64())
    groups = {"prompt_hash": rows["prompt_hash"].gather(sizes.cum_sum() - 1).to_arrow()}
    for column in sequences.rechunk():
        lacking = column.is_null().to_frame().group_by(rows["group"], maintain_order=True)
        mask = lacking.agg(pl.col(column.name).any())[column.name].to_arrow()
        groups[column.name] = pa.LargeListArray.from_arrays(offsets, column.to_arrow(), mask=mask)
    return pl.DataFrame(pa.table(groups))
