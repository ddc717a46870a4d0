"""Knows which groups wait for a batch, and wakes only as many at a time as are being scored."""

import asyncio
import copy
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from rollmill.pipeline.errors import StoppedShortError

_MOST_AWAKE = 256  # each has its replies in memory


class WaitingRequest(NamedTuple):
    group_id: str
    future: asyncio.Future[Exception | None]

    @classmethod
    def of(cls, group_id: str) -> "WaitingRequest":
        return cls(group_id, asyncio.get_running_loop().create_future())


class OpenGroup(NamedTuple):
    task_index: int | None = None
    level: int | None = None
    on_waiting: Callable[[], None] = lambda: None


class Waiters:
    def __init__(self) -> None:
        self.quiet_ticks = 0
        """Its owner counts them. They start again whenever a group waits, wakes or ends."""
        self._groups: dict[str, OpenGroup] = {}
        self._waiting = Counter[str]()
        self._due: deque[tuple[WaitingRequest, Exception | None]] = deque()

    @property
    def waiting_groups(self) -> int:
        return len(self._waiting)

    @property
    def awake_groups(self) -> int:
        return len(self._groups) - len(self._waiting)

    @property
    def are_due(self) -> bool:
        return bool(self._due)

    @contextmanager
    def running(self, group_id: str, group: OpenGroup) -> Iterator[None]:
        self._groups[group_id] = group
        try:
            yield
        finally:
            del self._groups[group_id]
            self.quiet_ticks = 0
            self.wake()

    def group(self, group_id: str) -> OpenGroup:
        """An empty one for a request that no group makes, as in `calibrate`."""
        return self._groups.get(group_id) or OpenGroup()

    async def wait(self, waiter: WaitingRequest) -> None:
        self._waiting[waiter.group_id] += 1
        self.quiet_ticks = 0
        self.group(waiter.group_id).on_waiting()
        self.wake()
        try:
            error = await waiter.future
        finally:
            if waiter.future.cancelled():
                self._stop_waiting(waiter)
        if error is not None:  # a stop reaches every group, and one traceback would hold them all
            raise copy.copy(error) if isinstance(error, StoppedShortError) else error

    async def wait_for_turn(self, group_id: str) -> None:
        """A resumed run has thousands of results at hand, which must not all be read at once."""
        if self.awake_groups > _MOST_AWAKE:
            self._due.append((waiter := WaitingRequest.of(group_id), None))
            await self.wait(waiter)

    def release(self, waiters: Iterable[WaitingRequest], error: Exception | None = None) -> None:
        self._due.extend((waiter, error) for waiter in waiters)
        self.wake()

    def wake(self, *, besides: int = 0) -> None:
        """`besides`: so many groups are awake, but stuck."""
        while self._due and self.awake_groups - besides < _MOST_AWAKE:
            waiter, error = self._due.popleft()
            if not waiter.future.done():
                self._stop_waiting(waiter)
                waiter.future.set_result(error)
                self.quiet_ticks = 0

    def _stop_waiting(self, waiter: WaitingRequest) -> None:
        self._waiting[waiter.group_id] -= 1
        if not self._waiting[waiter.group_id]:
            del self._waiting[waiter.group_id]
