"""An evaluation's figures, from its stored rows."""

from dataclasses import dataclass
from typing import NamedTuple

import polars as pl

from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.evaluation.figures import (
    Accuracy,
    Duel,
    accuracy_of,
    by_task,
    compare,
    duel_of,
    outcome,
    verdict_of,
)
from rollmill.pipeline.evaluation.held_out import EvaluationSet
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.sources import scan_table

OPPONENT = "opponent"
LIMITS = ("max_turns", "max_tokens", "max_tool_calls", "timeout")
"""The stop reasons of an episode that did not end by itself, and is scored all the same."""


@dataclass(frozen=True)
class Evaluated:
    version: int
    policy_id: str
    opponent_policy_id: str | None
    kind: str
    samples: int
    overall: Accuracy
    by_level: dict[int, Accuracy]
    duel: Duel | None
    errors: int
    """Tasks without a verdict, which are in none of the figures."""
    failed_answers: int
    """Answers without a verdict, those of `errors` included."""
    statistics: dict[str, float]

    @property
    def verdict(self) -> str | None:
        """How the policy stands to its opponent."""
        if comparison := self.overall.comparison:
            return comparison.verdict
        return verdict_of(self.duel.win_rate_interval, even=0.5) if self.duel else None


class HeldOutScore(NamedTuple):
    score: float
    """The accuracy, or for relative scores the win rate."""
    tasks: int


def eval_id(held_out: EvaluationSet, side: int | str) -> str:
    """`side` is a policy's version, or OPPONENT."""
    return f"{held_out.name}-{side if side == OPPONENT else f'v{side}'}"


def evaluation_rows(folder: RunFolder, held_out: EvaluationSet, side: int | str) -> pl.LazyFrame:
    return scan_table("evals", folder.parts("evals")).filter(eval_id=eval_id(held_out, side))


def stored_evaluation(folder: RunFolder, held_out: EvaluationSet, version: int) -> Evaluated | None:
    kind, samples = held_out.score_kind, held_out.samples
    ours, theirs = (_answers(folder, held_out, side) for side in (version, OPPONENT))
    if ours.is_empty():
        return None
    tasks, opponents = by_task(ours), by_task(theirs)
    levels = tasks.drop_nulls("level").sort("level").partition_by("level")
    return Evaluated(
        version=version,
        policy_id=ours["policy_id"][0],
        opponent_policy_id=ours["opponent_policy_id"][0],
        kind=kind,
        samples=samples,
        overall=accuracy_of(tasks, opponents, kind, samples),
        by_level={part["level"][0]: accuracy_of(part, opponents, kind, samples) for part in levels},
        duel=duel_of(ours, theirs, kind, samples),
        errors=len(held_out.tasks) - len(tasks),
        failed_answers=len(held_out.tasks) * samples - len(ours),
        statistics=reply_statistics(evaluation_rows(folder, held_out, version), held_out.env),
    )


def scores_by_version(folder: RunFolder, held_out: EvaluationSet) -> dict[int, HeldOutScore]:
    """Of each policy that has any verdict on these tasks, in one pass over the rows."""
    tasks = _tasks_by_version(folder, held_out, _score(held_out))
    # Rounded, or the order of a sum would decide a tie.
    policies = tasks.group_by("version").agg(pl.col("score").mean().round(12), pl.len())
    return {own: HeldOutScore(score, count) for own, score, count in policies.collect().rows()}


def accuracies_by_version(folder: RunFolder, held_out: EvaluationSet) -> dict[int, pl.DataFrame]:
    """Each task's share of right answers as `score`, or its score where none is right or wrong.

    Partial credit can rise while fewer answers are right.
    """
    right = pl.coalesce(pl.col("correct").cast(pl.Float64), _score(held_out))
    tasks = _tasks_by_version(folder, held_out, right).collect()
    return {own["version"][0]: own for own in tasks.partition_by("version")}


def paired_gain(
    folder: RunFolder, held_out: EvaluationSet, before: int, after: int
) -> tuple[float, float] | None:
    """The change in accuracy between two versions, and the wider side of its 95% interval."""
    change = compare(*(by_task(_answers(folder, held_out, side)) for side in (after, before)))
    if change is None:
        return None
    return change.difference, max(abs(end - change.difference) for end in change.interval)


def reply_statistics(rows: pl.LazyFrame, env: Environment) -> dict[str, float]:
    """Rates of errors and mean lengths, of an evaluation or of a round."""
    scored = pl.col("status") == "ok"
    at_limit = pl.col("stop_reason").is_in(LIMITS)
    # An episode that was stopped between turns had no chance to answer in any format.
    stopped = at_limit & pl.col("finish_reason").ne_missing("length")
    fault = pl.when(~stopped.fill_null(False)).then("format_error")

    def share_of_scored(test: pl.Expr) -> pl.Expr:
        return pl.when(scored).then(test.fill_null(False)).mean()

    calls, errors = (pl.col(f"tool_{n}_count").cast(pl.Int64).sum() for n in ("call", "error"))
    of_episodes = {
        "mean_turns": pl.when(scored).then("turns").mean(),
        "tool_error_rate": pl.when(calls > 0).then(errors / calls),
        "stopped_at_limit_rate": share_of_scored(at_limit),
    }
    common = rows.select(
        error_rate=(~scored).mean(),
        think_format_error_rate=share_of_scored(fault == "think"),
        answer_format_error_rate=share_of_scored((fault != "think") & (fault != "cut_off")),
        cut_off_rate=share_of_scored(pl.col("finish_reason") == "length"),
        mean_completion_tokens=pl.col("completion_tokens").mean(),
        **({} if env.is_single_turn else of_episodes),
    )
    figures = common.collect(engine="streaming").row(0, named=True)
    figures |= env.statistics(rows.filter(pl.col("sample_index") == 0))
    return {name: value for name, value in figures.items() if value is not None}


def _tasks_by_version(folder: RunFolder, held_out: EvaluationSet, score: pl.Expr) -> pl.LazyFrame:
    version = pl.col("eval_id").str.extract(f"^{held_out.name}-v([0-9]+)$").cast(pl.Int64)
    rows = scan_table("evals", folder.parts("evals")).filter(status="ok")
    rows = rows.select("task_index", score=score, version=version).drop_nulls("version")
    return rows.group_by("version", "task_index").agg(pl.col("score").mean())


def _score(held_out: EvaluationSet) -> pl.Expr:
    return outcome(pl.col("score")) if held_out.score_kind == "relative" else pl.col("score")


def _answers(folder: RunFolder, held_out: EvaluationSet, side: int | str) -> pl.DataFrame:
    rows = evaluation_rows(folder, held_out, side).filter(status="ok")
    task = ("task_index", "level", "answer")
    policies = ("policy_id", "opponent_policy_id")
    return rows.select(*task, "sample_index", _score(held_out), "correct", *policies).collect()
