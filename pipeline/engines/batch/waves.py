"""Gathers the requests of all of a run's models into waves, within the run's budget.

A wave goes when every unfinished group waits for a batch, so that nothing more could join it.
All of this runs on the event loop.
"""

import asyncio
import logging
import secrets
import tempfile
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple, Protocol

from rollmill.pipeline.engines.base import RequestError, SampleRequest
from rollmill.pipeline.engines.batch.client import BatchClient
from rollmill.pipeline.engines.batch.ledger import BatchRecord, Ledger, RequestRecord
from rollmill.pipeline.engines.batch.submissions import BYTES_PER_TOKEN, BatchBudget, Submissions
from rollmill.pipeline.engines.batch.waiters import Waiters, WaitingRequest
from rollmill.pipeline.engines.http.errors import TransientError
from rollmill.pipeline.engines.http.pool import Outage
from rollmill.pipeline.engines.openai.request import Fallback
from rollmill.pipeline.errors import RollmillError, StoppedShortError
from rollmill.pipeline.recipe.engine import EngineSettings

log = logging.getLogger(__name__)

TICK_S = 0.25
_QUIET_TICKS = 8
_STUCK_TICKS = 2400  # after which a wave goes without the groups that neither end nor ask
_MOST_STORED = 1000
_SMALL_SHARE = 0.25
_REPORT_EVERY_S = 60
_DELETES_WITHIN_S = 5


class BatchesCancelledError(StoppedShortError):
    pass


class BatchLine(NamedTuple):
    content: bytes
    seed: int
    samples: int
    reply_tokens: int
    """The most."""
    unsent: str

    @property
    def prompt_tokens(self) -> int:
        return len(self.content) // BYTES_PER_TOKEN


@dataclass(slots=True)
class QueuedRequest:
    role: str
    key: str
    request: SampleRequest
    fallback: Fallback
    bought: Sequence[range] = ()
    """The seeds of its samples that are answered or under way."""
    waiter: WaitingRequest = field(init=False)
    prompt_tokens: int = 0
    tokens: int = 0
    dollars: float = 0.0
    """With `tokens`: the most that it can cost."""


class BatchSender(Protocol):
    role: str
    sends: bool
    settings: EngineSettings

    async def test_settings(self, request: SampleRequest) -> None: ...
    def lines(self, queued: QueuedRequest) -> Iterator[BatchLine]: ...


class Waves:
    budget: BatchBudget

    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self.waiters = ledger, Waiters()
        self.senders: dict[str, BatchSender] = {}
        ledger.forget_failures()
        self.bought = ledger.groups()
        """The unstored groups that an earlier start sent requests for: task index and level."""
        self.cancels = False
        self.is_blocked: Callable[[], bool] = lambda: False
        """Whether groups may be waiting for something that one holds which waits for a batch."""

        self._clients: dict[str, BatchClient] = {}
        self._submissions: dict[str, Submissions] = {}
        self._gathered: list[QueuedRequest] = []
        self._admitted: defaultdict[str, deque[QueuedRequest]] = defaultdict(deque)
        """By role: the budget has room for them, and they wait for room in the provider's queue."""
        self._admitted_totals: defaultdict[str, list[float]] = defaultdict(lambda: [0, 0, 0])
        self._in_batch: defaultdict[str, list[WaitingRequest]] = defaultdict(list)
        self._stored: list[str] = []
        self._read: list[RequestRecord] = []
        self._reported, self._reported_at = ("", ""), 0.0
        self._failure: Exception | None = None
        self._task: asyncio.Task[None] | None = None

    def add_sender(self, sender: BatchSender, client: BatchClient) -> None:
        self.senders[sender.role], self._clients[sender.role] = sender, client

    def open(self, budget: BatchBudget, flush_journal: Callable[[], None], run_id: str) -> None:
        self.budget, self._flush_journal = budget, flush_journal
        for role, sender in self.senders.items():
            self._submissions[role] = Submissions(
                role, sender.settings, self._clients[role], self.ledger, budget, run_id
            )
        self._reserve()

    @property
    def sends(self) -> bool:
        return any(sender.sends for sender in self.senders.values())

    @property
    def running(self) -> list[BatchRecord]:
        return [batch for batch in self.ledger.batches.values() if batch.is_open]

    def is_running(self, name: str) -> bool:
        return name in self.ledger.batches and self.ledger.batches[name].is_open

    async def send(self, queued: QueuedRequest) -> None:
        """Returns when a batch with it has ended, however that went."""
        queued.waiter = self._waiter(queued.request.group_id)
        self._gathered.append(queued)
        await self.waiters.wait(queued.waiter)

    async def wait_for_batch(self, name: str, group_id: str) -> None:
        self._in_batch[name].append(waiter := self._waiter(group_id))
        await self.waiters.wait(waiter)

    def was_read(self, request: RequestRecord) -> None:
        if request.task_index is None:  # no group's rows will say that it is stored
            self._read.append(request)

    def forget(self, group_id: str) -> None:
        """It is stored, or its row has left the file."""
        self._stored.append(group_id)
        self.bought.pop(group_id, None)

    async def recover(self, role: str, since: float) -> None:
        """For a folder that a mirror restored, which has lost its ledger."""
        await self._submissions[role].recover(since)
        self._reserve()

    async def cancel(self) -> None:
        """Returns when every batch has ended, and is collected. No more are sent."""
        self.cancels = True
        self._task = self._task or asyncio.create_task(self._run())
        while self.running and self._failure is None:
            await asyncio.sleep(TICK_S)
        if self._failure is not None:
            raise self._failure
        self._forget_stored()
        self.ledger.forget_failures()
        self.bought = self.ledger.groups()

    async def cancel_unwanted(self) -> None:
        """Those whose rows have all left the file, which no start would ever collect."""
        self._forget_stored()
        if self.running and not self.ledger.has_requests():
            log.info("Cancelling what was sent for rows that have left the file.")
            await self.cancel()

    async def close(self) -> None:
        """Batches go on running."""
        if self._task is not None:
            self._task.cancel()
            await asyncio.gather(self._task, return_exceptions=True)
        self._forget_stored()
        self.ledger.forget_requests(self._read)
        self.ledger.forget_failures()
        with suppress(TimeoutError):
            async with asyncio.timeout(_DELETES_WITHIN_S):
                for submissions in self._submissions.values():
                    for batch in submissions.batches:
                        if not batch.is_open:
                            await submissions.delete_files(batch)

    def _waiter(self, group_id: str) -> WaitingRequest:
        if self._failure is not None:
            raise self._failure.with_traceback(None)
        self._task = self._task or asyncio.create_task(self._run())
        return WaitingRequest.of(group_id)

    def _fail_all(self, error: Exception) -> None:
        unsent = chain(self._gathered, *self._admitted.values())
        self.waiters.release(chain((own.waiter for own in unsent), *self._in_batch.values()), error)
        self._gathered = []
        for held in (self._admitted, self._admitted_totals, self._in_batch):
            held.clear()

    async def _run(self) -> None:
        outage = Outage(max(own.settings.max_outage_s for own in self.senders.values()))
        try:
            while True:
                try:
                    await self._step()
                    outage.end()
                except TransientError as fault:
                    await outage.pause(fault)
                await asyncio.sleep(TICK_S)
                self.waiters.quiet_ticks += 1
        except Exception as error:
            if isinstance(error, RequestError):
                error = RollmillError(f"Stopped, since a call about batches is refused. {error}")
            self._failure = error
            self._fail_all(error)

    async def _step(self) -> None:
        waiters = self.waiters
        try:
            for submissions in self._submissions.values():
                await submissions.poll(cancels=self.cancels)
        finally:
            self._reserve()
            for name in [name for name in self._in_batch if not self.is_running(name)]:
                waiters.release(self._in_batch.pop(name))
        self._report()
        if is_stuck := waiters.quiet_ticks >= (_QUIET_TICKS if self.is_blocked() else _STUCK_TICKS):
            waiters.wake(besides=waiters.awake_groups)
        is_quiet = waiters.quiet_ticks >= _QUIET_TICKS
        if self._stored and (is_quiet or len(self._stored) > _MOST_STORED):
            self._forget_stored()
        try:
            if is_quiet and not waiters.are_due and (waiters.awake_groups <= 0 or is_stuck):
                self.budget.check_time()
                await self._admit()
        except StoppedShortError as stop:
            self._fail_all(stop)
        for role, admitted in self._admitted.items():
            if admitted and (room := self._submissions[role].room(self._admitted_totals[role][0])):
                await self._send_batch(role, room)

    async def _admit(self) -> None:
        """Makes a wave of the gathered requests, as far as the budget has room for them."""
        self._gathered = [own for own in self._gathered if not own.waiter.future.done()]
        under_way = sum(batch.requests for batch in self.running)
        under_way += sum(map(len, self._admitted.values()))
        # A few requests wait for what is under way, and join the wave that follows from it.
        if not self._gathered or len(self._gathered) < _SMALL_SHARE * under_way:
            return
        if self.cancels:
            if not under_way:
                raise BatchesCancelledError("The batches are cancelled.")
            return
        # Judges first: their replies finish groups that are paid for.
        wave = sorted(self._gathered, key=lambda own: own.role == "policy")
        try:
            self.budget.check()
            await self._price(wave)
            tokens, dollars = self.budget.room_for_wave(
                sum(own.tokens for own in wave), sum(own.dollars for own in wave)
            )
        except StoppedShortError:
            if under_way:  # it will cost less than was reserved
                return
            raise
        taken = 0
        for queued in wave:
            tokens, dollars = tokens - queued.tokens, dollars - queued.dollars
            if min(tokens, dollars) < 0:
                break
            self._admitted[queued.role].append(queued)
            self._count_admitted(queued, +1)
            taken += 1
        self._gathered = wave[taken:] + self._gathered[len(wave) :]
        self._reserve()
        if not taken and not under_way:
            self.budget.room_for_wave(wave[0].tokens, wave[0].dollars, whole=True)

    async def _price(self, wave: list[QueuedRequest]) -> None:
        for role, sender in self.senders.items():
            requests = (own.request for own in wave if own.role == role)
            if largest := max(requests, key=lambda own: own.count, default=None):
                await sender.test_settings(largest)
        for number, queued in enumerate(own for own in wave if not own.tokens):
            sender = self.senders[queued.role]
            lines = list(sender.lines(queued))
            prompt = sum(line.prompt_tokens for line in lines)
            replies, price = (
                sum(line.reply_tokens for line in lines),
                sender.settings.price_in_batch,
            )
            queued.prompt_tokens, queued.tokens = prompt, prompt + replies
            queued.dollars = price.of(prompt, replies) if price else 0.0
            if number % 1000 == 999:
                await asyncio.sleep(0)

    async def _send_batch(self, role: str, room: float) -> None:
        sender, admitted = self.senders[role], self._admitted[role]
        limits, batch = (
            sender.settings.batch_api,
            BatchRecord(secrets.token_hex(8), role),
        )
        records: dict[tuple[str, int], RequestRecord] = {}
        waiters = self._in_batch[batch.name]
        with tempfile.TemporaryFile(dir=self.ledger.folder) as file:
            while admitted:
                queued = admitted[0]
                lines = [] if queued.waiter.future.done() else list(sender.lines(queued))
                size = sum(len(line.content) for line in lines)
                if records and (
                    len(records) + len(lines) > limits.max_requests
                    or file.tell() + size > limits.max_bytes
                    or batch.prompt_tokens + queued.prompt_tokens > room
                ):
                    break
                self._count_admitted(admitted.popleft(), -1)
                if size > limits.max_bytes:
                    fault = f"the request has {size:,} bytes, more than batch_api.max_bytes"
                    self.waiters.release([queued.waiter], RequestError("prompt_too_long", fault))
                    continue
                waiters.append(queued.waiter)
                group_id = queued.request.group_id
                index, level, _ = self.waiters.group(group_id)
                for line in lines[: limits.max_requests]:
                    if (queued.key, line.seed) not in records:
                        file.write(line.content)
                        records[queued.key, line.seed] = RequestRecord(
                            *(queued.key, line.seed, line.samples, role, batch.name, line.unsent),
                            *(group_id, index, level),
                        )
                batch.prompt_tokens += queued.prompt_tokens
                batch.tokens += queued.tokens
                batch.dollars += queued.dollars
            if not records:
                return
            batch.requests = len(records)
            # What these requests follow from must survive a kill, or they would not come again.
            self._flush_journal()
            self.ledger.add(batch, records.values())
            del records
            await self._submissions[role].send(batch, file)

    def _count_admitted(self, queued: QueuedRequest, sign: int) -> None:
        totals = self._admitted_totals[queued.role]
        for place, amount in enumerate((queued.prompt_tokens, queued.tokens, queued.dollars)):
            totals[place] += sign * amount

    def _reserve(self) -> None:
        admitted = [self._admitted_totals[role] for role, own in self._admitted.items() if own]
        self.budget.reserve(
            sum(batch.tokens for batch in self.running) + sum(own[1] for own in admitted),
            sum(batch.dollars for batch in self.running) + sum(own[2] for own in admitted),
        )

    def _forget_stored(self) -> None:
        if stored := self._stored:
            self._stored = []
            self._flush_journal()
            self.ledger.forget_groups(stored)

    def _report(self) -> None:
        seen = {name: own for role in self._submissions.values() for name, own in role.seen.items()}
        states, done = Counter[str](), 0
        for batch in (running := self.running):
            state = seen.get(batch.name)
            states[state.status.replace("_", " ") if state else "unconfirmed"] += 1
            if state and state.request_counts:
                done += state.request_counts.completed + state.request_counts.failed
        listed = ", ".join(f"{count} {state}" for state, count in sorted(states.items()))
        counts = f"{done:,} of {sum(batch.requests for batch in running):,} requests done"
        if unsent := len(self._gathered) + sum(map(len, self._admitted.values())):
            counts += f", and {unsent:,} to be sent"
        is_due = counts != self._reported[1] and (
            time.monotonic() - self._reported_at >= _REPORT_EVERY_S
        )
        if running and (listed != self._reported[0] or is_due):
            log.info("Batches: %s; %s", listed, counts)
            self._reported, self._reported_at = (listed, counts), time.monotonic()
