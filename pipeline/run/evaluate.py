"""The evaluate stage: the newest policy on held-out tasks. It never moves the ladder."""

import asyncio
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial

import polars as pl

from rollmill.pipeline.envs.task import Task
from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.evaluation.figures import Accuracy
from rollmill.pipeline.evaluation.held_out import EvaluationSet
from rollmill.pipeline.evaluation.results import (
    OPPONENT,
    Evaluated,
    evaluation_rows,
    stored_evaluation,
)
from rollmill.pipeline.rollouts.context import RolloutContext
from rollmill.pipeline.rollouts.judge_client import GroupJudgeClient
from rollmill.pipeline.run.context import RunContext
from rollmill.pipeline.run.evaluation_sampling import EvaluationSampler, NumberedScoring
from rollmill.pipeline.scoring.verdict import Reply, Verdict
from rollmill.pipeline.store.frames import scan
from rollmill.schemas.records import Metric


def evaluate(context: RunContext, held_out: EvaluationSet, round_number: int) -> Evaluated:
    policy, opponent = context.policy(), context.opponent()
    sampled, scoring, against = False, None, None
    if opponent is not None:
        is_relative = context.env.score_kind == "relative"
        deferred = (lambda _: _left_for_the_duel) if is_relative else None
        theirs = EvaluationSampler(context, held_out, round_number, OPPONENT, deferred)
        sampled = theirs.sample(opponent)
        scoring, against = _duels(context, held_out) if is_relative else None, opponent.policy_id
    ours = EvaluationSampler(context, held_out, round_number, policy.version, scoring, against)
    sampled |= ours.sample(policy)

    result = stored_evaluation(context, held_out, policy.version)
    if result is None:
        failure = evaluation_rows(context, held_out, policy.version).select("error").tail(1)
        raise RollmillError(
            f"No evaluation task got a verdict. The last error: {failure.collect().item()}"
        )
    metrics = scan("metrics", context.folder.parts("metrics"))
    recorded = metrics.filter(stage="evaluate", version=policy.version).head(1).collect()
    if sampled or recorded.is_empty():  # a kill may have come right after the last answer
        context.record(_metrics(context, result, round_number))
    return result


def _metrics(context: RunContext, result: Evaluated, round_number: int) -> list[Metric]:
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
        for metric in context.metrics("evaluate", round_number, values, version=result.version)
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
    context: RolloutContext, task: Task, replies: dict[int, Reply], judge_client: GroupJudgeClient
) -> list[Verdict]:
    return [Verdict(0.0)] * len(replies)


def _duels(context: RunContext, held_out: EvaluationSet) -> Callable[[int], NumberedScoring]:
    """A relative score needs a second answer: the opponent's of the same task and number."""
    rows = evaluation_rows(context, held_out, OPPONENT).filter(status="ok")
    columns = ("rollout_id", "completion", pl.col("finish_reason") == "length")
    table = rows.select("task_index", "sample_index", *columns).collect()
    opponents: dict[int, dict[int, tuple[str, Reply]]] = defaultdict(dict)
    for index, number, rollout_id, text, cut_off in table.iter_rows():
        opponents[index][number] = rollout_id, Reply(text, cut_off)
    return lambda index: partial(_duel, opponents[index])


async def _duel(
    opponents: dict[int, tuple[str, Reply]],
    context: RolloutContext,
    task: Task,
    replies: dict[int, Reply],
    judge_client: GroupJudgeClient,
) -> list[Verdict]:
    # A pair that comes twice is judged, and paid for, once.
    by_pair: dict[tuple[Reply, Reply], asyncio.Task[list[Verdict]]] = {}
    by_number = {}
    async with asyncio.TaskGroup() as judging:
        for our_id, (number, ours) in zip(judge_client.rollout_ids, replies.items(), strict=True):
            if number not in opponents:
                continue
            their_id, theirs = opponents[number]
            if (ours, theirs) not in by_pair:
                own = dataclasses.replace(judge_client, rollout_ids=[our_id, their_id])
                verdicts = context.scorer.score(task, [ours, theirs], own)
                by_pair[ours, theirs] = judging.create_task(verdicts)
            by_number[number] = by_pair[ours, theirs]
    alone = Verdict.failed("request_failed", "the opponent gave no answer to this task")
    return [by_number[n].result()[0] if n in by_number else alone for n in replies]
