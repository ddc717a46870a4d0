"""What a round's stored groups came to. It reads one file at a time, so memory stays flat."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.rollouts.group import UNANSWERED
from rollmill.pipeline.run.context import RunContext
from rollmill.pipeline.store.frames import scan

_SAMPLED = pl.col("source") != "demonstration"


@dataclass(frozen=True)
class Generated:
    """All that the round holds, also from before a resume."""

    groups: int
    kept: int
    rollouts: int
    failed_rollouts: int
    pass_rate: float | None
    dropped: dict[str, int]
    level: int | None
    statistics: dict[str, float]
    short_by: int
    """Kept groups that are missing to `keep`."""


def summarise_round(context: RunContext, round_number: int | None) -> Generated:
    """Of one round, or with None of all."""
    files = context.folder.parts("rollouts", round_number)
    totals, dropped, rates = Counter[str](), Counter[str](), 0.0
    newest: tuple[int, int | None] = (-1, None)
    first = _answers_before_any_stop(files)
    for file in files:
        groups = _groups(scan("rollouts", [file]).filter(_SAMPLED), first)
        answered = groups.filter("answered")
        totals.update(groups.select("rollouts", "failed").sum().row(0, named=True))
        totals.update(groups=len(answered), kept=int(answered["kept"].sum()))
        totals.update(rated=answered["pass_rate"].count())
        rates += float(answered["pass_rate"].sum())
        dropped.update(answered.filter(~pl.col("kept"))["reason"].fill_null("error"))
        if len(groups):
            newest = max(newest, groups.select("group_seq", "ladder_level").row(-1))
    keep, invocation = context.recipe.keep or 0, context.invocation
    if invocation.command == "generate" and not {"groups", "keep"} & invocation.fields.keys():
        keep *= not context.env.size("train")  # a recipe's `keep` asks for no more than one pass
    return Generated(
        groups=totals["groups"],
        kept=totals["kept"],
        rollouts=totals["rollouts"],
        failed_rollouts=totals["failed"],
        pass_rate=rates / totals["rated"] if totals["rated"] else None,
        dropped=dict(dropped.most_common()),
        level=newest[1],
        statistics=reply_statistics(scan("rollouts", files).filter(_SAMPLED), context.env),
        short_by=max(0, keep - totals["kept"]),
    )


def _answers_before_any_stop(files: Sequence[Path]) -> int | None:
    stopped = scan("rollouts", files).filter(drop_reason="screened_out")
    first: int | None = stopped.select(pl.col("group_size").min()).collect().item()
    return first


def _groups(rows: pl.LazyFrame, first: int | None) -> pl.DataFrame:
    status, pass_rate = pl.col("status"), pl.col("pass_rate").first()
    if first is not None:
        pass_rate = pl.when(pl.col("sample_index") < first).then("score").mean()
    groups = rows.group_by("group_seq").agg(
        rollouts=pl.len(),
        failed=(status != "ok").sum(),
        answered=(~status.is_in(UNANSWERED)).any(),
        kept=pl.col("kept").any(),
        reason=pl.when(status == "ok").then("drop_reason").max(),
        pass_rate=pass_rate,
        ladder_level=pl.col("ladder_level").first(),
    )
    return groups.sort("group_seq").collect(engine="streaming")


def reply_statistics(rows: pl.LazyFrame, env: Environment) -> dict[str, float]:
    scored = pl.col("status") == "ok"
    fault = pl.col("format_error")

    def share_of_scored(test: pl.Expr) -> pl.Expr:
        return pl.when(scored).then(test.fill_null(False)).mean()

    common = rows.select(
        error_rate=(~scored).mean(),
        think_format_error_rate=share_of_scored(fault == "think"),
        answer_format_error_rate=share_of_scored((fault != "think") & (fault != "cut_off")),
        cut_off_rate=share_of_scored(pl.col("finish_reason") == "length"),
        mean_completion_tokens=pl.col("completion_tokens").mean(),
    )
    figures = common.collect(engine="streaming").row(0, named=True)
    figures |= env.statistics(rows.filter(pl.col("sample_index") == 0))
    return {name: value for name, value in figures.items() if value is not None}
