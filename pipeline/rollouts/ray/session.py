"""The driver's side of the exchange with one worker, from its start until it is lost."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.rollouts.activity import ActivitySnapshot
from rollmill.pipeline.rollouts.budget import BudgetSpentError, BudgetTracker
from rollmill.pipeline.rollouts.context import RolloutContext
from rollmill.pipeline.rollouts.group import Group, GroupRequest
from rollmill.pipeline.rollouts.ray.messages import Message, ModelState, Work, WorkerLocation
from rollmill.pipeline.rollouts.runner import with_journalled
from rollmill.pipeline.scoring.verdict import Reply
from rollmill.pipeline.store.notes import Notes
from rollmill.pipeline.store.writer import RunWriter
from rollmill.schemas.records import Judgement, Record

log = logging.getLogger(__name__)

_numbers = itertools.count()
_QUEUED_REPLIES = 16  # enough to fill the room that frees while the next group is on its way


class WorkerLostError(Exception):
    """The work may be given to another."""


@dataclass(eq=False)
class PendingWork:
    work: Work
    on_sampled: Callable[[], None]
    result: asyncio.Future[Group] = field(default_factory=asyncio.Future)
    number: int = field(default_factory=_numbers.__next__)


class RunState:
    """Journals what workers pay for, and keeps an unfinished group's share in case one dies."""

    def __init__(self, context: RolloutContext, writer: RunWriter, budget: BudgetTracker) -> None:
        self._env, self._replies = context.env, context.judge_replies
        self._writer, self._budget = writer, budget
        self._notes = Notes()
        self.charge, self.wait_for_disk = budget.charge, writer.wait_for_disk

    def work_for(self, request: GroupRequest) -> Work:
        """With all that a killed process or a lost worker has paid for."""
        request = with_journalled(request, self._env, self._note_of)
        owners = self._replies.keys() & {request.group_id, request.preparation_id}
        return Work(request, {owner: dict(self._replies[owner]) for owner in owners})

    def hold(self, key: str, note: bytes | None) -> None:
        if note is None:
            self._notes.take(key)
        else:
            self._notes.put(key, note)
        self._writer.hold(key, note)

    def commit(self, records: Sequence[Record]) -> None:
        self._writer.commit(records)
        for record in records:
            if isinstance(record, Judgement) and record.reply is not None:
                reply = Reply(record.reply, record.cut_off)
                self._replies.setdefault(record.group_id, {})[record.judgement_id] = reply

    def _note_of(self, key: str) -> Any:
        if (resumed := self._writer.take_resumed(key)) and key not in self._notes:
            self._notes.put(key, resumed)
        return self._notes.get(key)

    def forget(self, group: Group) -> None:
        self._replies.pop(group.request.group_id, None)
        for key in group.journal_keys:
            self._notes.take(key)

    def refusal(self) -> str | None:
        try:
            self._budget.check()
        except BudgetSpentError as error:
            return str(error)
        return None


class DriverSession:
    """Once it has ended nothing more is read from it, so no group can arrive twice."""

    def __init__(
        self, actor: Any, location: WorkerLocation, state: RunState, on_capacity: Callable[[], None]
    ):
        self.actor, self.location, self.number = actor, location, next(_numbers)
        self.models: ModelState | None = None
        """Those that it is ready with."""
        self.activity: ActivitySnapshot | None = None
        self.sampling: set[int] = set()
        self._queued: dict[int, int] = {}
        """The sizes of the groups that may still be waiting for room in its KV cache."""
        self._state, self._on_capacity = state, on_capacity
        self._pending: dict[int, PendingWork] = {}
        self._unsent: list[Message] = []
        self._has_unsent = asyncio.Event()
        self._refused = False

    @property
    def has_queue(self) -> bool:
        return sum(self._queued.values()) >= _QUEUED_REPLIES

    def send(self, *message: object) -> None:
        self._unsent.append(message)
        self._has_unsent.set()

    def assign(self, pending: PendingWork) -> None:
        self._pending[pending.number] = pending
        self.sampling.add(pending.number)
        self._queued[pending.number] = pending.work.request.sampling.group_size
        pending.result.add_done_callback(lambda _: self._forget(pending))
        self.send("do", pending.number, pending.work)

    def end(self, cause: str) -> int:
        """Returns how many pieces of work it leaves undone."""
        undone = [pending for pending in self._pending.values() if not pending.result.done()]
        for pending in undone:
            pending.result.set_exception(WorkerLostError(cause))
        return len(undone)

    async def send_loop(self) -> None:
        while await self._has_unsent.wait():
            self._has_unsent.clear()
            messages, self._unsent = self._unsent, []
            await self.actor.receive.remote(self.number, messages)

    async def receive_loop(self, is_worker_fault: Callable[[RollmillError], bool]) -> None:
        """Raises the error of a piece of work if another worker might do better."""
        while True:
            messages = await self.actor.poll.remote(self.number)
            for message in messages:
                self._record(message)
            if not self._refused and (refusal := self._state.refusal()):
                self._refused = True
                self.send("refuse", refusal)
            faults = [
                fault for message in messages if (fault := self._handle(message, is_worker_fault))
            ]
            if faults:
                raise faults[0]
            self._on_capacity()

    def _record(self, message: Message) -> None:
        match message:
            case ("activity", snapshot):
                self.activity = snapshot
            case ("charge", tokens, dollars):
                self._state.charge(tokens, dollars)
            case ("hold", key, note):
                self._state.hold(key, note)
            case ("commit", records):
                self._state.commit(records)

    def _handle(
        self, message: Message, is_worker_fault: Callable[[RollmillError], bool]
    ) -> RollmillError | None:
        match message:
            case ("ask_permit",):
                self.send("permit")
            case ("warn", text):
                log.warning("On %s: %s", self.location, text)
            case ("admitted", number):
                self._queued.pop(number, None)
            case ("sampled", number) if pending := self._unfinished(number):
                self.sampling.discard(number)
                pending.on_sampled()
            case ("done", number, result) if pending := self._unfinished(number):
                pending.result.set_result(result)
            case ("failed", number, RollmillError() as error) if pending := self._unfinished(
                number
            ):
                if is_worker_fault(error):
                    return error
                pending.result.set_exception(error)
        return None

    def _unfinished(self, number: int) -> PendingWork | None:
        pending = self._pending.get(number)
        return None if pending is None or pending.result.done() else pending

    def _forget(self, pending: PendingWork) -> None:
        del self._pending[pending.number]
        self.sampling.discard(pending.number)
        self._queued.pop(pending.number, None)
        if pending.result.cancelled():
            self.send("cancel", pending.number)
        self._on_capacity()
