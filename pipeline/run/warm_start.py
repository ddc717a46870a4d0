"""The first half of a warm start: stores the environment's own worked answers as rollouts."""

import itertools
from collections.abc import Iterator

from rollmill.pipeline.curriculum.ladder import Ladder
from rollmill.pipeline.envs.task import TaskKey
from rollmill.pipeline.rollouts.group import GroupRequest, group_id, rollout_id, task_columns
from rollmill.pipeline.rollouts.replay import demonstration_columns
from rollmill.pipeline.run.context import RunContext
from rollmill.pipeline.run.position import run_position
from rollmill.schemas.records import Rollout


def demonstrate(context: RunContext, round_number: int) -> int:
    """They use up task indices like any group, so that no later round repeats their tasks."""
    recipe, env = context.recipe, context.env
    level, prefill = Ladder(recipe.curriculum, env.levels).level, recipe.sampling.prefill
    position = run_position(context.folder)
    missing = recipe.warm_start.demonstrations - position.groups[round_number].answered

    def requests() -> Iterator[GroupRequest]:
        free = itertools.islice(position.free, missing)
        for seq, (index, _) in enumerate(free, position.next_seq):
            key = TaskKey(recipe.seed, "train", index, level)
            task, group = env.task(key), group_id(context.run_id, index)
            replies = demonstration_columns(env, task, prefill)
            rollout = Rollout(
                **task_columns(context.run_id, env, task),
                rollout_id=rollout_id(group, 0),
                group_id=group,
                task_index=index,
                sample_index=0,
                group_size=1,
                group_seq=seq,
                round=round_number,
                source="demonstration",
                drop_reason="demonstration",
                **replies,
                prefill=prefill * replies["completion"].startswith(prefill),
                finish_reason="stop",
            )
            yield GroupRequest.to_score(recipe, task, [rollout])

    # Made here, since the user's `demonstration` may block, or start an event loop of its own.
    if waiting := list(requests()):
        context.start_engines()
    # One at a time, so that they are stored, and so trained on, in the same order in every run.
    context.run_groups(waiting, context.store_group, in_flight=1)
    return recipe.warm_start.demonstrations
