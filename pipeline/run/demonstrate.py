"""The first half of a warm start: stores the environment's own worked answers as rows."""

import itertools

from rollmill.pipeline.curriculum.ladder import Ladder
from rollmill.pipeline.envs.task import TaskKey
from rollmill.pipeline.rollouts.judge_client import GroupJudgeClient
from rollmill.pipeline.rollouts.position import group_id, run_position
from rollmill.pipeline.rollouts.rows import set_verdict, task_columns, task_record
from rollmill.pipeline.run.context import RunContext
from rollmill.pipeline.scoring.verdict import Reply
from rollmill.schemas.records import Rollout


def demonstrate(context: RunContext, round_number: int) -> int:
    """They use up task indices like any group, so that no later round repeats their tasks."""
    recipe, env = context.recipe, context.env
    level = Ladder(recipe.curriculum, env.levels).level
    at = run_position(context.folder)
    context.ready_helpers()
    missing = recipe.warm_start.demonstrations - at.groups[round_number].answered
    for seq, (index, _) in enumerate(itertools.islice(at.free, missing), at.next_seq):
        key = TaskKey(recipe.seed, "train", index, level)
        task, group = env.task(key), group_id(context.run_id, index, 0)
        judge_client = GroupJudgeClient(context.helpers, group, round_number)
        completion = env.demonstration(task, recipe.sampling.prefill)
        [verdict] = context.loop.run(context.scorer.score(task, [Reply(completion)], judge_client))
        shared = task_columns(context.run_id, env, task)
        row = Rollout(
            rollout_id=f"{group}-0",
            group_id=group,
            task_index=index,
            sample_index=0,
            group_size=1,
            group_seq=seq,
            round=round_number,
            source="demonstration",
            drop_reason="demonstration",
            prompt=task.prompt,
            prefill=recipe.sampling.prefill * completion.startswith(recipe.sampling.prefill),
            completion=completion,
            finish_reason="stop",
            score_kind=env.score_kind,
            **shared,
        )
        set_verdict(row, verdict)
        context.store_group(task_record(shared, task, key.split), [row], [])
    context.writer.seal()
    return recipe.warm_start.demonstrations
