"""The driver's exchange with one worker, from its start until it is lost."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.rollouts.ray.ledger import Ledger
from rollmill.pipeline.rollouts.ray.messages import Message, Models
from rollmill.pipeline.rollouts.ray.work import Work
from rollmill.pipeline.rollouts.ray.worker import Place

log = logging.getLogger(__name__)

_numbers = itertools.count()


class WorkerLostError(Exception):
    """The work may be given to another."""


@dataclass(eq=False)
class Job:
    work: Work
    on_sampled: Callable[[], None]
    result: asyncio.Future[Any] = field(default_factory=asyncio.Future)
    number: int = field(default_factory=_numbers.__next__)


class Session:
    """Once it has ended nothing more is read from it, so no group can arrive twice."""

    def __init__(self, actor: Any, place: Place, ledger: Ledger, has_room: Callable[[], None]):
        self.actor, self.place, self.number = actor, place, next(_numbers)
        self.models: Models | None = None
        """Those that it is ready with."""
        self.sampling: set[int] = set()
        self._ledger, self._has_room = ledger, has_room
        self._jobs: dict[int, Job] = {}
        self._unsent: list[Message] = []
        self._has_unsent = asyncio.Event()
        self._refused = False

    def send(self, *message: object) -> None:
        self._unsent.append(message)
        self._has_unsent.set()

    def give(self, job: Job) -> None:
        self._jobs[job.number] = job
        self.sampling.add(job.number)
        job.result.add_done_callback(lambda _: self._forget(job))
        self.send("do", job.number, job.work)

    def end(self, cause: str) -> int:
        """Gives the number of jobs that it leaves undone."""
        undone = [job for job in self._jobs.values() if not job.result.done()]
        for job in undone:
            job.result.set_exception(WorkerLostError(cause))
        return len(undone)

    async def talk(self) -> None:
        while await self._has_unsent.wait():
            self._has_unsent.clear()
            messages, self._unsent = self._unsent, []
            await self.actor.tell.remote(self.number, messages)

    async def listen(self, is_own_fault: Callable[[RollmillError], bool]) -> None:
        """Raises a job's error if another worker might do better."""
        while True:
            messages = await self.actor.listen.remote(self.number)
            for message in messages:
                self._book(message)
            if not self._refused and (refusal := self._ledger.refusal()):
                self._refused = True
                self.send("refuse", refusal)
            faults = [fault for message in messages if (fault := self._hear(message, is_own_fault))]
            if faults:
                raise faults[0]
            self._has_room()

    def _book(self, message: Message) -> None:
        match message:
            case ("charge", tokens, dollars):
                self._ledger.charge(tokens, dollars)
            case ("hold", key, note):
                self._ledger.hold(key, note)
            case ("commit", records):
                self._ledger.commit(records)

    def _hear(
        self, message: Message, is_own_fault: Callable[[RollmillError], bool]
    ) -> RollmillError | None:
        match message:
            case ("ask",):
                self.send("answer")
            case ("warn", text):
                log.warning("On %s: %s", self.place, text)
            case ("sampled", number) if job := self._open(number):
                self.sampling.discard(number)
                job.on_sampled()
            case ("done", number, made) if job := self._open(number):
                job.result.set_result(made)
            case ("failed", number, RollmillError() as error) if job := self._open(number):
                if is_own_fault(error):
                    return error
                job.result.set_exception(error)
        return None

    def _open(self, number: int) -> Job | None:
        job = self._jobs.get(number)
        return None if job is None or job.result.done() else job

    def _forget(self, job: Job) -> None:
        del self._jobs[job.number]
        self.sampling.discard(job.number)
        if job.result.cancelled():
            self.send("cancel", job.number)
