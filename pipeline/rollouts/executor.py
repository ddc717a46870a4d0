"""Where a run's groups run. By default that is its own process; `ray` has the other executor."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from rollmill.pipeline.rollouts.activity import ActivitySnapshot
from rollmill.pipeline.rollouts.context import RolloutContext
from rollmill.pipeline.rollouts.group import Group, GroupRequest
from rollmill.pipeline.rollouts.runner import run_group, with_journalled
from rollmill.pipeline.store.writer import RunWriter


class Executor(Protocol):
    def capacity(self) -> int:
        """How many groups may be sampled at once. On a cluster it changes."""

    def has_room(self, unfinished: int, most_awake: int) -> bool:
        """For one more group. Only those that wait for a provider's batch are not awake."""
        return unfinished < most_awake

    async def wait_for_room(self) -> None:
        """After a group has started, so that the next one does not begin by waiting in a queue."""

    def snapshots(self) -> list[ActivitySnapshot]:
        """What its workers are doing, if it has any."""
        return []

    def run(self, request: GroupRequest, on_sampled: Callable[[], None]) -> Awaitable[Group]:
        """As `run_group`, and without paying again for what the journal holds."""


@dataclass(frozen=True)
class LocalExecutor(Executor):
    context: RolloutContext
    writer: RunWriter

    def capacity(self) -> int:
        return self.context.groups_to_fill(self.context.recipe.policy.requests_in_flight)

    async def wait_for_room(self) -> None:
        await self.writer.wait_for_disk()
        if engine := self.context.engines.get("policy"):
            await engine.wait_for_room()

    async def run(self, request: GroupRequest, on_sampled: Callable[[], None]) -> Group:
        await self.writer.wait_for_disk()
        return await run_group(self.context, self.resumed(request), on_sampled)

    def resumed(self, request: GroupRequest) -> GroupRequest:
        return with_journalled(request, self.context.env, self.writer.take_resumed)
