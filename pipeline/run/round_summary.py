"""What a round's stored groups came to. It reads one file at a time, so memory stays flat."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from rollmill.pipeline.curriculum.filter import NOT_IN_FILE
from rollmill.pipeline.evaluation.results import reply_statistics
from rollmill.pipeline.rollouts.group import UNANSWERED
from rollmill.pipeline.run.context import RunContext
from rollmill.pipeline.run.coverage import kept_groups_required
from rollmill.pipeline.store.sources import scan_table

_SAMPLED = (pl.col("source") != "demonstration") & pl.col("drop_reason").ne_missing(NOT_IN_FILE)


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
        groups = _groups(scan_table("rollouts", [file]).filter(_SAMPLED), first)
        answered = groups.filter("answered")
        totals.update(groups.select("rollouts", "failed").sum().row(0, named=True))
        totals.update(groups=len(answered), kept=int(answered["kept"].sum()))
        totals.update(rated=answered["pass_rate"].count())
        rates += float(answered["pass_rate"].sum())
        dropped.update(answered.filter(~pl.col("kept"))["reason"].fill_null("error"))
        if len(groups):
            newest = max(newest, groups.select("group_seq", "ladder_level").row(-1))
    rows = scan_table("rollouts", files).filter(_SAMPLED)
    return Generated(
        groups=totals["groups"],
        kept=totals["kept"],
        rollouts=totals["rollouts"],
        failed_rollouts=totals["failed"],
        pass_rate=rates / totals["rated"] if totals["rated"] else None,
        dropped=dict(dropped.most_common()),
        level=newest[1],
        statistics=reply_statistics(rows, context.env) | _reverse_kl(rows, context),
        short_by=max(0, kept_groups_required(context) - totals["kept"]),
    )


def describe_episodes(statistics: dict[str, float]) -> str:
    failed = statistics.get("tool_error_rate")
    return (
        f"{statistics['mean_turns']:.1f} turns an episode, "
        f"{statistics['stopped_at_limit_rate']:.0%} stopped at a limit"
        + ("" if failed is None else f", {failed:.0%} of tool calls failed")
    )


def _reverse_kl(rows: pl.LazyFrame, context: RunContext) -> dict[str, float]:
    """From the sampler to the teacher, per sampled token. Other tokens have 0 in both columns."""
    if context.recipe.teacher is None:
        return {}
    ours, theirs, tokens = (
        pl.col(name).list.sum().cast(pl.Float64).sum()
        for name in ("logprobs", "teacher_logprobs", "loss_mask")
    )
    scored = rows.filter(pl.col("teacher_logprobs").is_not_null())
    total, count = scored.select(ours - theirs, tokens).collect(engine="streaming").row(0)
    return {"reverse_kl": total / count} if count else {}


def _answers_before_any_stop(files: Sequence[Path]) -> int | None:
    stopped = scan_table("rollouts", files).filter(drop_reason="screened_out")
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
