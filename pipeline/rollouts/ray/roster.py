"""The workers that are ready, the models that they should have, and the jobs that wait."""

import asyncio
from collections import deque
from typing import Any

from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.rollouts.ray.demand import is_shared
from rollmill.pipeline.rollouts.ray.messages import Models
from rollmill.pipeline.rollouts.ray.session import Job, Session


class Roster:
    def __init__(self, models: Models) -> None:
        self.models = models
        self.logprobs_mode: str | None = None
        self.placed: set[Session] = set()
        """Those that are ready, and those that are still loading."""
        self.ready: list[Session] = []
        self._policy = models.roles["policy"]
        self._waiting: deque[Job] = deque()
        self._failure: RollmillError | None = None
        self._changed = asyncio.Event()

    def capacity(self) -> int:
        """A worker that is still loading counts, so that its first groups are waiting for it."""
        if is_shared(self._policy):
            return self._policy.requests_in_flight
        return self._policy.concurrency * max(1, len(self.placed))

    async def use(self, models: Models) -> None:
        self.models = models
        self.notify()
        while not self._failure:
            if self.ready and all(session.models is models for session in self.ready):
                return
            await self._changed.wait()
        raise self._failure

    async def outdates(self, session: Session) -> None:
        while session.models is self.models:
            await self._changed.wait()

    async def do(self, job: Job) -> Any:
        if self._failure:
            raise self._failure
        self._waiting.append(job)
        self.hand_out()
        return await job.result

    def hand_out(self) -> None:
        while self._waiting and self.ready:
            idlest = min(self.ready, key=lambda session: len(session.sampling))
            if not is_shared(self._policy) and len(idlest.sampling) >= self._policy.concurrency:
                return
            if not (job := self._waiting.popleft()).result.done():
                idlest.give(job)

    def join(self, session: Session) -> None:
        self.ready.append(session)
        self._share_out()

    def leave(self, session: Session) -> None:
        self.placed.discard(session)
        if session in self.ready:
            self.ready.remove(session)
            self._share_out()

    def fail(self, error: RollmillError) -> None:
        self._failure = self._failure or error
        while self._waiting:
            if not (job := self._waiting.popleft()).result.done():
                job.result.set_exception(self._failure)
        self.notify()

    def notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _share_out(self) -> None:
        for place, session in enumerate(self.ready):
            session.send("share", place, len(self.ready))
        self.hand_out()
        self.notify()
