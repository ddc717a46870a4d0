"""Runs groups in this process, of which many thousands may be waiting for a provider's batches."""

from collections.abc import Callable
from dataclasses import replace

from rollmill.pipeline.engines.batch.waiters import OpenGroup
from rollmill.pipeline.engines.batch.waves import Waves
from rollmill.pipeline.rollouts.executor import Executor, LocalExecutor
from rollmill.pipeline.rollouts.group import Group, GroupRequest
from rollmill.pipeline.rollouts.runner import run_group

# Waiting groups stay in memory, and an episode keeps a thread too.
_CHARACTERS_A_GROUP, _CHARACTERS_ALWAYS = 2000, 100_000_000
_MOST_EPISODES = 2048


class BatchExecutor(Executor):
    def __init__(self, local: LocalExecutor, waves: Waves) -> None:
        self._local, self._waves, context = local, waves, local.context
        waves.is_blocked = context.env.recipe_tools.has_no_free_process
        most = min(own.settings.batch_api.in_flight for own in waves.senders.values())
        self._most_characters = max(most * _CHARACTERS_A_GROUP, _CHARACTERS_ALWAYS)
        if not context.env.is_single_turn:
            most = min(most, _MOST_EPISODES)
        if waves.senders.keys() != {"policy"} or not context.env.is_single_turn:
            most //= context.recipe.sampling.group_size  # each of its replies waits
        self.most_groups = max(1, most)
        self._characters = 0

    def capacity(self) -> int:
        return self._local.capacity()

    async def wait_for_room(self) -> None:
        await self._local.wait_for_room()

    def has_room(self, unfinished: int, most_awake: int) -> bool:
        return (
            unfinished < self.most_groups
            and unfinished - self._waves.waiters.waiting_groups < most_awake
            and self._characters < self._most_characters
        )

    async def run(self, request: GroupRequest, on_sampled: Callable[[], None]) -> Group:
        """A group that begins to wait makes room for the next, as one that is sampled does."""
        key = request.key
        level = self._waves.bought.get(request.group_id, (key.index, key.level))[1]
        if level != key.level and not (request.supplied or request.evaluation):
            key = replace(key, level=level)  # the ladder has moved since it was sent
            request = replace(request, key=key, task=self._local.context.env.task(key))
        request = self._local.resumed(request)
        characters = _characters(request)
        self._characters += characters
        try:
            opened = OpenGroup(key.index, request.key.level, on_sampled)
            with self._waves.waiters.running(request.group_id, opened):
                await self._local.writer.wait_for_disk()
                return await run_group(self._local.context, request, on_sampled)
        finally:
            self._characters -= characters


def _characters(request: GroupRequest) -> int:
    texts = [message["content"] for message in request.task.prompt]
    texts += [rollout.completion for rollout in request.supplied]
    texts += (request.task.columns or {}).values()
    return sum(len(text) for text in texts if isinstance(text, str | bytes))
