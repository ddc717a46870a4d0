"""A worker's stand-ins for the run's journal and meter. Both pass everything on to the driver."""

import asyncio
import contextlib
import logging
import queue
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from rollmill.pipeline.engines.base import Engine, Sample, SampleRequest
from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.recipe.budget import BudgetSettings
from rollmill.pipeline.recipe.fields import Recipe
from rollmill.pipeline.rollouts.budget import Budget, BudgetSpentError
from rollmill.pipeline.rollouts.judge_client import AuxiliaryModels
from rollmill.pipeline.rollouts.ray.messages import Message
from rollmill.pipeline.rollouts.scorer import Scorer
from rollmill.schemas.records import Record

_GATHER_S = 0.002


class Outbox(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._queue: queue.SimpleQueue[Message] = queue.SimpleQueue()

    def send(self, *message: object) -> None:
        self._queue.put(message)

    def hold(self, key: str, note: object) -> None:
        self.send("hold", key, note)

    def commit(self, records: Iterable[Record]) -> None:
        if listed := list(records):
            self.send("commit", listed)

    def emit(self, record: logging.LogRecord) -> None:
        self.send("warn", record.getMessage())

    def collect(self, wait_s: float) -> list[Message]:
        """All that has gathered, as soon as there is anything."""
        messages = []
        with contextlib.suppress(queue.Empty):
            messages.append(self._queue.get(timeout=wait_s))
            time.sleep(_GATHER_S)
            while True:
                messages.append(self._queue.get_nowait())
        return messages


class RemoteTill(Budget):
    """Under a budget each request asks first, and its question follows this worker's charges."""

    def __init__(self, budget: BudgetSettings, outbox: Outbox) -> None:
        super().__init__(budget)
        self._outbox = outbox
        self._asking: deque[asyncio.Future[None]] = deque()
        self.refusal: str | None = None

    async def sample(self, engine: Engine, request: SampleRequest) -> list[Sample]:
        if self._is_limited:
            self._asking.append(answer := asyncio.get_running_loop().create_future())
            self._outbox.send("ask")
            await answer
        return await super().sample(engine, request)

    def answered(self) -> None:
        if not (answer := self._asking.popleft()).cancelled():
            answer.set_result(None)

    def charge(self, tokens: int, dollars: float) -> None:
        self._outbox.send("charge", tokens, dollars)

    def check(self) -> None:
        if self.refusal:
            raise BudgetSpentError(self.refusal)


@dataclass(frozen=True)
class Outpost:
    """The context at which a worker finishes groups."""

    run_id: str
    recipe: Recipe
    env: Environment
    scorer: Scorer
    helpers: AuxiliaryModels
    meter: RemoteTill
    writer: Outbox
