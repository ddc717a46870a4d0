"""The calibrate stage: the recipe's judge on pairs whose better answer is known."""

import asyncio

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.progress import Progress
from rollmill.pipeline.scoring.judges import calibration
from rollmill.pipeline.scoring.judges.pairwise import PairwiseJudge
from rollmill.pipeline.stages.panel import GroupPanel
from rollmill.pipeline.stages.position import group_id
from rollmill.pipeline.stages.scoring import first_cause
from rollmill.pipeline.stages.workspace import Workspace


def calibrate(workspace: Workspace) -> calibration.Calibration:
    recipe, judge = workspace.recipe, getattr(workspace.env, "pairwise", None)
    if not isinstance(judge, PairwiseJudge) or recipe.judge is None:
        raise InputError(f"{workspace.invocation.recipe} has no judge to calibrate.")
    assert recipe.labels is not None
    pairs = calibration.read_labels(recipe.labels)
    workspace.ready_helpers()
    judged: dict[int, calibration.JudgedPair] = {}
    waiting = iter(enumerate(pairs))

    async def work(progress: Progress) -> None:
        for index, pair in waiting:
            panel = GroupPanel(workspace.helpers, group_id(workspace.run_id, index, 0), 0)
            judged[index] = await calibration.judge_pair(judge, pair, panel)
            progress.update(len(judged))

    async def work_side_by_side(progress: Progress, workers: int) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(workers):
                    group.create_task(work(progress))
        except ExceptionGroup as failures:
            raise first_cause(failures) from None

    with Progress("Judging", len(pairs), "pairs") as progress:
        workspace.loop.run(work_side_by_side(progress, recipe.judge.requests_in_flight))
    return calibration.summarise([judged[index] for index in range(len(pairs))])
