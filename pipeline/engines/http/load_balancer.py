"""Which server takes the next request, and how many each may have at once."""

import asyncio
import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from rollmill.pipeline.engines.base import RequestError
from rollmill.pipeline.engines.http.client import Server
from rollmill.pipeline.engines.http.errors import (
    OverloadError,
    TransientError,
)
from rollmill.pipeline.errors import RollmillError

log = logging.getLogger(__name__)

# An overload takes one slot away, so the limit falls while over a quarter of requests meet one.
_SLOTS_A_SUCCESS = 1 / 3
_FAILURES_TO_REST = 3
FIRST_REST_S = 0.5
_LONGEST_REST_S = 10


@dataclass(eq=False)
class Endpoint:
    server: Server
    limit: float
    in_flight: int = 0
    failures_in_a_row: int = 0
    rests: int = 0
    """Since its last success."""
    resting: asyncio.Task[None] | None = None


class LoadBalancer:
    def __init__(self, servers: Sequence[Server], most_each: int) -> None:
        self._most = most_each
        self._lanes = [Endpoint(server, most_each) for server in servers]
        self._waiting: deque[tuple[asyncio.Future[Endpoint], Endpoint | None]] = deque()

    async def take(self, avoid: Endpoint | None) -> Endpoint:
        if not self._waiting and (lane := self._claim(avoid)):
            return lane
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append((turn, avoid))
        try:
            claimed: Endpoint = await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.give_back(turn.result())
            raise
        return claimed

    def give_back(self, lane: Endpoint) -> None:
        lane.in_flight -= 1
        self._serve_waiting()

    def resize(self, most_each: int) -> None:
        for lane in self._lanes:
            lane.limit = max(1, lane.limit * most_each / self._most)
        self._most = most_each
        self._serve_waiting()

    def succeeded(self, lane: Endpoint) -> None:
        if lane.rests:
            log.info("%s is in use again.", lane.server.url)
            lane.limit = self._most
        if lane.resting:
            lane.resting.cancel()
            lane.resting = None
        lane.failures_in_a_row = lane.rests = 0
        lane.limit = min(self._most, lane.limit + _SLOTS_A_SUCCESS)

    def failed(self, lane: Endpoint, fault: TransientError) -> None:
        if isinstance(fault, OverloadError):
            lane.limit = max(1, lane.limit - 1)
        lane.failures_in_a_row += 1
        # A dead server fails at once and so looks idle: it would draw all the work.
        is_dead = lane.failures_in_a_row >= _FAILURES_TO_REST
        if is_dead and lane.resting is None and len(self._lanes) > 1:
            if not lane.rests:
                log.warning("Moving work to the other servers: %s", fault)
            lane.resting = asyncio.create_task(self._rest(lane))

    def restore(self) -> None:
        """After an outage, whose failures say nothing of how much a server can take."""
        for lane in self._lanes:
            lane.limit = self._most
        self._serve_waiting()

    def working(self) -> list[Endpoint]:
        """With none left it is all of them, so that requests fail rather than wait for ever."""
        return [lane for lane in self._lanes if lane.resting is None] or self._lanes

    def has_other(self, lane: Endpoint) -> bool:
        """Whether another server is working well."""
        return any(not own.failures_in_a_row for own in self._lanes if own is not lane)

    async def close(self) -> None:
        resting = [lane.resting for lane in self._lanes if lane.resting]
        for task in resting:
            task.cancel()
        await asyncio.gather(*resting, return_exceptions=True)

    def _claim(self, avoid: Endpoint | None) -> Endpoint | None:
        free = [lane for lane in self.working() if lane.in_flight < int(lane.limit)]
        if not free:
            return None
        lane = min(free, key=lambda own: (own is avoid, own.in_flight))
        lane.in_flight += 1
        return lane

    def _serve_waiting(self) -> None:
        while self._waiting:
            turn, avoid = self._waiting[0]
            if not turn.cancelled():
                if (lane := self._claim(avoid)) is None:
                    return
                turn.set_result(lane)
            self._waiting.popleft()

    async def _rest(self, lane: Endpoint) -> None:
        while True:
            await asyncio.sleep(min(FIRST_REST_S * 2 ** min(lane.rests, 16), _LONGEST_REST_S))
            lane.rests += 1
            try:
                await lane.server.call("/models")
            except TransientError:
                continue
            except (RequestError, RollmillError):
                pass  # it is there; many endpoints and keys cannot list models
            break
        lane.resting, lane.limit = None, 1  # one request shows whether it really works
        self._serve_waiting()
