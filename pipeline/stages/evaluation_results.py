"""An evaluation's figures, from its stored rows."""

from dataclasses import dataclass

import polars as pl

from rollmill.pipeline.stages.evaluation_set import EvaluationSet
from rollmill.pipeline.stages.statistics import mean_with_margin, reply_statistics, wilson_interval
from rollmill.pipeline.stages.workspace import Workspace
from rollmill.pipeline.store.frames import scan

OPPONENT = "opponent"


@dataclass(frozen=True)
class Accuracy:
    accuracy: float
    """The mean score; for relative scores, the win rate."""
    interval: tuple[float, float]
    tasks: int
    constant_baseline: float | None
    """The accuracy of always giving `constant_answer`, the commonest right answer."""
    constant_answer: str | None


@dataclass(frozen=True)
class Duel:
    win_rate: float
    """A tie counts as half a win."""
    win_rate_interval: tuple[float, float]
    wins: int
    ties: int
    losses: int


@dataclass(frozen=True)
class Evaluated:
    version: int
    policy_id: str
    kind: str
    overall: Accuracy
    by_level: dict[int, Accuracy]
    duel: Duel | None
    errors: int
    """Tasks without a verdict, which are in none of the figures."""
    statistics: dict[str, float]


def eval_id(held_out: EvaluationSet, side: int | str) -> str:
    """`side` is a policy's version, or OPPONENT."""
    return f"{held_out.name}-{side if side == OPPONENT else f'v{side}'}"


def evaluation_rows(workspace: Workspace, held_out: EvaluationSet, side: int | str) -> pl.LazyFrame:
    return scan("evals", workspace.folder.parts("evals")).filter(eval_id=eval_id(held_out, side))


def stored_evaluation(
    workspace: Workspace, held_out: EvaluationSet, version: int
) -> Evaluated | None:
    rows, kind = evaluation_rows(workspace, held_out, version), workspace.env.score_kind
    table = _scores(workspace, held_out, version).collect()
    if table.is_empty():
        return None
    if kind == "relative":
        margins = table["score"] - 0.5
    else:
        margins = _changes(workspace, held_out, OPPONENT, version)
    levels = table.drop_nulls("level").sort("level").partition_by("level")
    return Evaluated(
        version=version,
        policy_id=table["policy_id"][0],
        kind=kind,
        overall=_accuracy(table, kind),
        by_level={part["level"][0]: _accuracy(part, kind) for part in levels},
        duel=_duel(margins) if len(margins) else None,
        errors=len(held_out.tasks) - len(table),
        statistics=reply_statistics(rows, workspace.env),
    )


def paired_gain(
    workspace: Workspace, held_out: EvaluationSet, before: int, after: int
) -> tuple[float, float | None] | None:
    """The change in accuracy between two versions on the same tasks, and its 95% margin."""
    changes = _changes(workspace, held_out, before, after)
    return mean_with_margin(changes) if len(changes) else None


def _scores(workspace: Workspace, held_out: EvaluationSet, side: int | str) -> pl.LazyFrame:
    score = pl.col("score")
    if workspace.env.score_kind == "relative":
        score = (score.sign() + 1) / 2
    rows = evaluation_rows(workspace, held_out, side).filter(status="ok")
    return rows.select("task_index", "level", score, "answer", "policy_id")


def _changes(
    workspace: Workspace, held_out: EvaluationSet, before: int | str, after: int
) -> pl.Series:
    old, new = (_scores(workspace, held_out, side) for side in (before, after))
    both = new.join(old, on="task_index", suffix="_before")
    return both.select(pl.col("score") - pl.col("score_before")).collect().to_series()


def _duel(margins: pl.Series) -> Duel:
    wins, losses = int((margins > 0).sum()), int((margins < 0).sum())
    ties = len(margins) - wins - losses
    rate = (wins + ties / 2) / len(margins)
    return Duel(rate, wilson_interval(rate, len(margins)), wins, ties, losses)


def _accuracy(table: pl.DataFrame, kind: str) -> Accuracy:
    share = float(table["score"].sum()) / len(table)
    answers = table["answer"].drop_nulls().value_counts().sort("count", "answer")
    answer, count = answers.row(-1) if len(answers) and kind == "binary" else (None, 0)
    interval = wilson_interval(min(1.0, max(0.0, share)), len(table))
    return Accuracy(share, interval, len(table), count / len(table) if count else None, answer)
