"""Which worker gets a group, and when. The driver and the workers talk with no cluster between."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.recipe.engine import EngineSettings, SamplingSettings
from rollmill.pipeline.rollouts.activity import Activity
from rollmill.pipeline.rollouts.ray import worker
from rollmill.pipeline.rollouts.ray.executor import RayExecutor
from rollmill.pipeline.rollouts.ray.messages import ModelState, Work
from rollmill.pipeline.rollouts.ray.pool import WorkerRegistry
from rollmill.pipeline.rollouts.ray.session import DriverSession, WorkerLostError
from rollmill.pipeline.rollouts.scheduler import run_groups

POLICY = EngineSettings(engine="vllm", model="m", concurrency=8)


async def settle():
    for _ in range(200):
        await asyncio.sleep(0)


class Worker:
    """Its cache has room for so many groups, which never end."""

    def __init__(self, registry, room):
        self.settings, self.room, self.groups = POLICY, room, []
        own = worker._WorkerSession(0, "run", Mock(), None, {"policy": self}, Activity())

        async def poll(_):
            await asyncio.sleep(0)
            return [own.outbox._queue.get() for _ in range(own.outbox._queue.qsize())]

        actor = Mock(**{"poll.remote": poll, "receive.remote": lambda _, sent: own.handle(sent)})
        state = SimpleNamespace(refusal=lambda: None)
        self.session = DriverSession(actor, None, state, registry.dispatch)
        loops = self.session.send_loop(), self.session.receive_loop(None)
        self.tasks = list(map(asyncio.create_task, loops))
        registry.join(self.session)

    async def wait_for_room(self):
        while len(self.groups) > self.room:
            await asyncio.sleep(0)


@pytest.fixture
def executor(monkeypatch):
    async def run_group(context, request, on_sampled):
        context.engines["policy"].groups.append(request.group_id)
        await asyncio.Future()

    monkeypatch.setattr(worker, "run_group", run_group)
    executor = RayExecutor.__new__(RayExecutor)
    executor._registry = WorkerRegistry(ModelState({"policy": POLICY}, {}, {}, {}), lambda n: n)
    executor._state = Mock(wait_for_disk=AsyncMock(), work_for=lambda own: Work(own, {}))
    return executor


def request(number, journalled=None):
    sampling = SamplingSettings(group_size=16)
    return SimpleNamespace(group_id=number, sampling=sampling, journalled=journalled)


def test_a_worker_gets_what_its_cache_holds_and_one_group_more(executor):
    registry, asked = executor._registry, []

    def next_request():
        asked.append(request(len(asked)))
        return asked[-1]

    async def play():
        small, large = Worker(registry, 1), Worker(registry, 4)
        scheduler = asyncio.create_task(run_groups(executor, next_request, None))
        await settle()
        assert (len(small.groups), len(large.groups), len(asked)) == (2, 5, 8)

        endless = Worker(registry, 1000)
        await settle()
        assert (len(endless.groups), len(asked)) == (POLICY.concurrency, 16)

        registry.leave(small.session)
        small.session.end("lost")
        await settle()
        large.room += 2
        await settle()
        assert sorted(large.groups[5:]) == small.groups and len(asked) == 16
        scheduler.cancel()

    asyncio.run(play())


def test_only_losses_without_progress_stop_the_run(executor):
    lengths = iter([*range(8), *[7] * 5])
    executor._state.work_for = lambda own: Work(request(0, next(lengths)), {})
    executor._registry.submit = submit = AsyncMock(side_effect=WorkerLostError("It was lost."))
    with pytest.raises(RollmillError, match="outlived 5 workers"):
        asyncio.run(executor.run(request(0), None))
    assert submit.await_count == 6 + 5
