"""Plain warnings that a run is not learning what it should. Each is logged, and stored."""

import logging
from collections import Counter

import polars as pl

from rollmill.pipeline.collapse import has_collapsed
from rollmill.pipeline.run.context import RunContext
from rollmill.pipeline.store.sources import scan_table
from rollmill.pipeline.text import shortened
from rollmill.pipeline.training.job import StepMetrics
from rollmill.pipeline.training.selection import REPLIES

log = logging.getLogger(__name__)

_CANDIDATES = 16  # from each file, for the commonest answer of all
# A token's mean |log ratio|. Rounding to bfloat16 alone gives about 0.02.
_MAX_SAME_POLICY_GAP = 0.1
_MAX_STALE_POLICY_GAP = 0.5


def warn(context: RunContext, round_number: int, name: str, text: str) -> None:
    log.warning("%s", text)
    context.record(context.metrics("warning", round_number, {name: text}))


def check_answers(context: RunContext, round_number: int) -> dict[str, float]:
    """Returns the metrics that it checked."""
    count = tasks = rewards = 0
    given, gold = Counter[str](), Counter[str]()
    # Different episodes may well end on the same words.
    replies = pl.col("completion") if context.env.is_single_turn else REPLIES
    for file in context.folder.parts("rollouts", round_number):
        scored = scan_table("rollouts", [file]).filter(status="ok")
        totals = scored.select(pl.len(), pl.col("task_hash").n_unique(), pl.col("reward").sum())
        file_count, file_tasks, file_rewards = totals.collect(engine="streaming").row(0)
        count, tasks, rewards = count + file_count, max(tasks, file_tasks), rewards + file_rewards
        given.update(_commonest(scored, pl.coalesce("given_answer", replies)))
        gold.update(_commonest(scored, pl.col("answer")))
    if not count:
        return {}
    [(value, times)] = given.most_common(1) or [("", 0)]
    reward, share, gold_share = (
        rewards / count,
        times / count,
        max(gold.values(), default=0) / count,
    )
    if context.env.score_kind == "none":  # a classifier may well give most rows one label
        return {"commonest_answer_share": share}
    if has_collapsed(tasks, share, gold_share):
        text = (
            f"The answers have collapsed: {share:.0%} of those in round {round_number} are "
            f"{shortened(value[:80].rstrip(), 40)!r}, whatever the task. Try a warm start, a lower "
            "train.learning_rate, or train.kl_weight."
        )
        warn(context, round_number, "collapse", text)
    return {"reward": reward, "commonest_answer_share": share}


def warn_of_no_kept_group(context: RunContext, round_number: int, dropped: dict[str, int]) -> None:
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in dropped.items())
    text = (
        f"No group was kept in round {round_number}, so GRPO and DPO have nothing to learn from "
        f"there.{f' Dropped: {reasons}.' if reasons else ''}"
    )
    warn(context, round_number, "no_kept_group", text)


def gap_warning(update: StepMetrics) -> str | None:
    if (gap := update.get("fresh_logprob_gap", 0)) > _MAX_SAME_POLICY_GAP:
        return (
            f"The sampler and the trainer are not the same model: for one policy, their "
            f"log-probabilities differ by {gap:.2f} a token. Check the server's revision, "
            "quantisation and adapter."
        )
    if (gap := update.get("logprob_gap", 0)) > _MAX_STALE_POLICY_GAP:
        advice = "Lower max_staleness or train.learning_rate."
        if "staleness" not in update:
            advice = "--model and --policy choose the one to train."
        return (
            f"The sampler and the trainer are not the same model: the stored log-probabilities "
            f"differ by {gap:.2f} a token, so the rows come from quite another policy. {advice}"
        )
    return None


def _commonest(rows: pl.LazyFrame, values: pl.Expr) -> Counter[str]:
    # By hash, so that long replies are not all held at once.
    hashed = rows.select(value=values).drop_nulls().group_by(pl.col("value").hash().alias("key"))
    counts = hashed.agg(pl.col("value").str.head(80).first(), pl.len()).top_k(_CANDIDATES, by="len")
    found = counts.collect(engine="streaming").iter_rows()
    return Counter({f"{value:80}{key}": times for key, value, times in found})
