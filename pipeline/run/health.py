"""Plain warnings that a run is not learning what it should. Each is stored, and logged once."""

import logging
from collections import Counter
from datetime import datetime
from functools import cached_property
from typing import Any

import polars as pl

from rollmill.pipeline.collapse import has_collapsed
from rollmill.pipeline.evaluation.held_out import EvaluationSet
from rollmill.pipeline.evaluation.results import accuracies_by_version
from rollmill.pipeline.run import trends
from rollmill.pipeline.run.context import RunContext
from rollmill.pipeline.run.history import (
    History,
    HistoryReader,
    LearningRates,
    probe_shift,
    share_of_one_reply,
)
from rollmill.pipeline.run.train_defaults import with_first_defaults
from rollmill.pipeline.store.policies import saved_policies
from rollmill.pipeline.store.sources import scan_table
from rollmill.pipeline.text import shortened
from rollmill.pipeline.training.job import StepMetrics
from rollmill.pipeline.training.selection import REPLIES

log = logging.getLogger(__name__)

_CANDIDATES = 16  # from each file, for the commonest answer of all
# A token's mean |log ratio|. Rounding to bfloat16 alone gives about 0.02.
_MAX_SAME_POLICY_GAP = 0.1
_MAX_STALE_POLICY_GAP = 0.5
_REMEDIES = ("train.", "groups", "keep")
_ROUNDS_TO_TAKE_EFFECT = 2


class TrainingMonitor:
    """Runs the checks of `trends` after each stage. Each warns once, even across resumes."""

    def __init__(
        self, context: RunContext, first_round: int = 0, rounds: int | None = None
    ) -> None:
        """The first is that after any warm start. `rounds` is None for `rollmill train`."""
        self._context, self._recipe, self._rounds = context, context.recipe, rounds
        self._first_round = first_round

    def after_sampling(self, number: int) -> None:
        history, recipe = self._reader.until(number), self._recipe
        self._warn(number, "unstable", trends.crashed(history, recipe))
        self._warn(number, "more_cut_off", trends.more_cut_off(history, recipe))
        if text := trends.exploration_died(history, recipe, self._share_of_one_reply):
            self._warn(number, "no_exploration", text)
        else:
            self._warn(number, "few_kept", trends.few_kept(history, recipe))

    def after_training(self, number: int) -> None:
        history, recipe = self._reader.until(number), self._recipe
        left = self._rounds and self._rounds - number - 1
        self._warn(number, "unstable", trends.crashed(history, recipe))
        self._warn(
            number, "hardly_moves", trends.hardly_moves(history, recipe, self._shift(history), left)
        )

    def after_evaluation(self, number: int, held_out: EvaluationSet) -> None:
        results = accuracies_by_version(self._context.folder, held_out)
        if found := trends.held_out_fell(self._reader.until(number), self._recipe, results):
            self._warn(number, *found)

    def lost_peak(self, number: int) -> int | None:
        """A policy since the last evaluation that sampled far better than this round's."""
        return trends.lost_peak(self._reader.until(number), self._recipe.evaluation.every)

    @cached_property
    def _reader(self) -> HistoryReader:
        context = self._context
        return HistoryReader(context.folder, self._first_round, learning_rates(context))

    def _warn(self, number: int, name: str, text: str | None) -> None:
        if text:
            warn_once(self._context, number, name, text)

    def _shift(self, history: History) -> float | None:
        if not history.policies:
            return None
        first, last = history.policies[0]["version"], history.policies[-1]["version"]
        return probe_shift(self._context.folder, first - 1, last)

    def _share_of_one_reply(self, rounds: list[int]) -> float:
        folder = self._context.folder
        return share_of_one_reply([file for n in rounds for file in folder.parts("rollouts", n)])


def learning_rates(context: RunContext) -> LearningRates:
    """For a command that trains, as it needs torch."""
    from rollmill.pipeline.models.loading import declared_hidden_size

    settings = with_first_defaults(context, context.recipe.train)
    width = declared_hidden_size(context.policies.base_model)
    usual = settings.model_copy(update={"algo": "grpo", "learning_rate": None})
    return LearningRates(settings.peak_rate(width), usual.peak_rate(width))


def warn(context: RunContext, round_number: int, name: str, text: str) -> None:
    if name not in context.warned:
        context.warned.add(name)
        log.warning("%s", text)
    context.record(context.metrics("warning", round_number, {name: text}))


def warn_once(context: RunContext, round_number: int, name: str, text: str) -> None:
    """Once more only if a resume has changed the settings, and the fault outlasts that."""
    if name in context.warned:
        return
    metrics = scan_table("metrics", context.folder.parts("metrics"))
    times = metrics.select("stage", "name", "created_at")
    last = times.filter(stage="warning", name=name).select(pl.col("created_at").max())
    if (warned_at := last.collect().item()) is not None:
        changes = (
            own for own in context.description["changes"] if own["field"].startswith(_REMEDIES)
        )
        later = [at for own in changes if (at := datetime.fromisoformat(own["at"])) > warned_at]
        finished = times.filter(stage="round", name="finished").collect()["created_at"]
        if not later or (finished > min(later)).sum() < _ROUNDS_TO_TAKE_EFFECT:
            return
    warn(context, round_number, name, text)


def stored_warnings(context: RunContext) -> list[dict[str, Any]]:
    """The latest of each kind, as `round`, `warning` and `message`."""
    context.writer.seal()
    rows = scan_table("metrics", context.folder.parts("metrics")).filter(stage="warning")
    latest = rows.sort("created_at").unique("name", keep="last", maintain_order=True)
    return latest.select("round", warning="name", message="text").collect().to_dicts()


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
        advice = "Try a warm start (warm_start.demonstrations=256), or easier tasks."
        if any(own["algo"] != "sft" for own in saved_policies(context.folder)):
            advice = f"If training did this, start again with {learning_rates(context).gentler}."
        text = (
            f"The answers have collapsed: {share:.0%} of those in round {round_number} are "
            f"{shortened(value[:80].rstrip(), 40)!r}, whatever the task. {advice}"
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
