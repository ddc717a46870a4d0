"""The calibrate stage: the recipe's judge on pairs whose better answer is known."""

import asyncio

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.evaluation import calibration
from rollmill.pipeline.progress import Progress
from rollmill.pipeline.rollouts.group import group_id
from rollmill.pipeline.rollouts.judge_client import GroupJudgeClient
from rollmill.pipeline.rollouts.scorer import first_cause
from rollmill.pipeline.run.context import RunContext
from rollmill.pipeline.scoring.judges.pairwise import PairwiseJudge


def calibrate(context: RunContext) -> calibration.Calibration:
    recipe, judge = context.recipe, getattr(context.env, "pairwise", None)
    if not isinstance(judge, PairwiseJudge) or recipe.judge is None:
        raise InputError(f"{context.invocation.recipe} has no judge to calibrate.")
    assert recipe.labels is not None
    pairs = calibration.read_labels(recipe.labels)
    context.start_engines()
    judged: dict[int, calibration.JudgedPair] = {}
    waiting = iter(enumerate(pairs))

    async def work(progress: Progress) -> None:
        for index, pair in waiting:
            judge_client = GroupJudgeClient(
                context.rollout_context, group_id(context.run_id, index), 0
            )
            judged[index] = await calibration.judge_pair(judge, pair, judge_client)
            progress.update(len(judged))

    async def work_side_by_side(progress: Progress, workers: int) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(workers):
                    group.create_task(work(progress))
        except ExceptionGroup as failures:
            raise first_cause(failures) from None

    in_batch = context.waves and context.waves.senders.keys() == {"judge"}
    workers = recipe.judge.batch_api.in_flight if in_batch else recipe.judge.requests_in_flight
    with Progress("Judging", len(pairs), "pairs") as progress:
        context.loop.run(work_side_by_side(progress, min(workers, len(pairs))))
    in_order = [judged[index] for index in range(len(pairs))]
    return calibration.summarise(in_order, from_probabilities=recipe.judge.reads_probabilities)
