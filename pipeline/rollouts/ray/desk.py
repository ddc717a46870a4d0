"""A worker's side of one session: what it is told, and the jobs that it has in hand."""

import asyncio
from collections.abc import Mapping
from functools import partial

from rollmill.pipeline.engines.base import Engine
from rollmill.pipeline.envs.user_code import describe_failure
from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.rollouts.ray.demand import is_shared
from rollmill.pipeline.rollouts.ray.messages import Message
from rollmill.pipeline.rollouts.ray.outpost import Outpost
from rollmill.pipeline.rollouts.ray.work import Work
from rollmill.pipeline.rollouts.scorer import first_cause


class Desk:
    def __init__(self, session: int, context: Outpost, engines: Mapping[str, Engine]) -> None:
        self.session, self.context, self._engines = session, context, engines
        self._tasks: dict[int, asyncio.Task[None]] = {}

    async def obey(self, messages: list[Message]) -> None:
        for message in messages:
            match message:
                case ("do", number, work):
                    self._tasks[number] = asyncio.create_task(self._do(number, work))
                case ("cancel", number) if number in self._tasks:
                    self._tasks.pop(number).cancel()
                case ("answer",):
                    self.context.meter.answered()
                case ("refuse", cause):
                    self.context.meter.refusal = cause
                case ("share", place, among):
                    for engine in self._engines.values():
                        if is_shared(engine.settings):
                            engine.share_limits(place, among)

    async def clear(self) -> None:
        tasks, self._tasks = self._tasks.values(), {}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _do(self, number: int, work: Work) -> None:
        send = self.context.writer.send
        try:
            made = await work.do(self.context, self._engines, partial(send, "sampled", number))
        except Exception as error:
            cause = first_cause(error)
            if not isinstance(cause, RollmillError):  # the driver may not have its class
                cause = RollmillError(describe_failure(cause))
            send("failed", number, cause)
        else:
            send("done", number, made)
        self._tasks.pop(number, None)
