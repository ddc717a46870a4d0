"""The evaluate stage: the newest policy on held-out tasks. It never moves the ladder."""

import asyncio
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial

import polars as pl

from rollmill.pipeline.envs.task import Reply, Task, Verdict
from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.stages.evaluation_figures import Accuracy
from rollmill.pipeline.stages.evaluation_results import (
    OPPONENT,
    Evaluated,
    evaluation_rows,
    stored_evaluation,
)
from rollmill.pipeline.stages.evaluation_sampling import EvaluationSampler, NumberedScoring
from rollmill.pipeline.stages.evaluation_set import EvaluationSet
from rollmill.pipeline.stages.panel import GroupPanel
from rollmill.pipeline.stages.site import Site
from rollmill.pipeline.stages.workspace import Workspace
from rollmill.pipeline.store.frames import scan
from rollmill.schemas.records import Metric


def evaluate(workspace: Workspace, held_out: EvaluationSet, round_number: int) -> Evaluated:
    policy, opponent = workspace.policy(), workspace.opponent()
    sampled, scoring, against = False, None, None
    if opponent is not None:
        is_relative = workspace.env.score_kind == "relative"
        deferred = (lambda _: _left_for_the_duel) if is_relative else None
        theirs = EvaluationSampler(workspace, held_out, round_number, OPPONENT, deferred)
        sampled = theirs.sample(opponent)
        scoring, against = _duels(workspace, held_out) if is_relative else None, opponent.policy_id
    ours = EvaluationSampler(workspace, held_out, round_number, policy.version, scoring, against)
    sampled |= ours.sample(policy)

    result = stored_evaluation(workspace, held_out, policy.version)
    if result is None:
        failure = evaluation_rows(workspace, held_out, policy.version).select("error").tail(1)
        raise RollmillError(
            f"No evaluation task got a verdict. The last error: {failure.collect().item()}"
        )
    metrics = scan("metrics", workspace.folder.parts("metrics"))
    recorded = metrics.filter(stage="evaluate", version=policy.version).head(1).collect()
    if sampled or recorded.is_empty():  # a kill may have come right after the last answer
        workspace.record(_metrics(workspace, result, round_number))
    return result


def _metrics(workspace: Workspace, result: Evaluated, round_number: int) -> list[Metric]:
    overall = {
        "win_rate" if result.kind == "relative" else "accuracy": result.overall.accuracy,
        "constant_baseline": result.overall.constant_baseline,
        "tasks": result.overall.tasks,
        **result.statistics,
        **_estimates(result.overall, result.samples),
    }
    by_level: dict[int | None, Mapping[str, float | None]] = {None: overall}
    for level, part in result.by_level.items():
        by_level[level] = _estimates(part, result.samples)
    return [
        dataclasses.replace(metric, level=level)
        for level, values in by_level.items()
        for metric in workspace.metrics("evaluate", round_number, values, version=result.version)
    ]


def _estimates(part: Accuracy, samples: int) -> dict[str, float]:
    def with_interval(name: str, value: float, interval: tuple[float, float]) -> dict[str, float]:
        return {name: value, f"{name}_low": interval[0], f"{name}_high": interval[1]}

    values: dict[str, float] = {}
    if samples > 1:
        for k, passed in part.pass_at_k.items():
            values |= with_interval(f"pass_at_{k}", passed.estimate, passed.interval)
    if paired := part.comparison:
        values |= with_interval("difference", paired.difference, paired.interval)
        values |= {"opponent_accuracy": paired.opponent_accuracy, "p_value": paired.p_value}
    return values


async def _left_for_the_duel(
    site: Site, task: Task, replies: dict[int, Reply], panel: GroupPanel
) -> list[Verdict]:
    return [Verdict(0.0)] * len(replies)


def _duels(workspace: Workspace, held_out: EvaluationSet) -> Callable[[int], NumberedScoring]:
    """A relative score needs a second answer: the opponent's of the same task and number."""
    rows = evaluation_rows(workspace, held_out, OPPONENT).filter(status="ok")
    columns = ("rollout_id", "completion", pl.col("finish_reason") == "length")
    table = rows.select("task_index", "sample_index", *columns).collect()
    opponents: dict[int, dict[int, tuple[str, Reply]]] = defaultdict(dict)
    for index, number, rollout_id, text, cut_off in table.iter_rows():
        opponents[index][number] = rollout_id, Reply(text, cut_off)
    return lambda index: partial(_duel, opponents[index])


async def _duel(
    opponents: dict[int, tuple[str, Reply]],
    site: Site,
    task: Task,
    replies: dict[int, Reply],
    panel: GroupPanel,
) -> list[Verdict]:
    # A pair that comes twice is judged, and paid for, once.
    by_pair: dict[tuple[Reply, Reply], asyncio.Task[list[Verdict]]] = {}
    by_number = {}
    async with asyncio.TaskGroup() as judging:
        for our_id, (number, ours) in zip(panel.rollout_ids, replies.items(), strict=True):
            if number not in opponents:
                continue
            their_id, theirs = opponents[number]
            if (ours, theirs) not in by_pair:
                own = dataclasses.replace(panel, rollout_ids=[our_id, their_id])
                verdicts = site.scorer.score(task, [ours, theirs], own)
                by_pair[ours, theirs] = judging.create_task(verdicts)
            by_number[number] = by_pair[ours, theirs]
    alone = Verdict.failed("request_failed", "the opponent gave no answer to this task")
    return [by_number[n].result()[0] if n in by_number else alone for n in replies]
