"""Which server takes the next request, and how many each may have at once."""

import asyncio
import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice
from typing import NamedTuple

from rollmill.pipeline.engines.base import RequestError
from rollmill.pipeline.engines.http.client import Server
from rollmill.pipeline.engines.http.errors import OverloadError, TransientError
from rollmill.pipeline.errors import RollmillError

log = logging.getLogger(__name__)

# An overload lowers the limit by 1, so it falls while over a quarter of requests meet one.
_INCREASE_PER_SUCCESS = 1 / 3
_FAILURES_TO_COOL_DOWN = 3
FIRST_COOLDOWN_S = 0.5
_MAX_COOLDOWN_S = 10
_CACHE_WORTH_REQUESTS = 8
_MOST_PASSED = 32

Weight = int | Fraction
"""A request counts as 1. Those that go on with its replies share that."""


@dataclass(eq=False)
class Endpoint:
    """A server, and the load balancer's record of it."""

    server: Server
    limit: float
    """The most requests in flight that it gets at present."""
    in_flight: Weight = 0
    consecutive_failures: int = 0
    cooldowns: int = 0
    """Since its last success."""
    cooldown: asyncio.Task[None] | None = None


class _Waiter(NamedTuple):
    claimed: asyncio.Future[Endpoint]
    avoid: Endpoint | None
    prefer: Endpoint | None
    weight: Weight


class LoadBalancer:
    """The least loaded server gets the request. One that keeps failing cools down first.

    A request may prefer a server that has its prefix cached. No server idles for that.
    """

    def __init__(self, servers: Sequence[Server], concurrency: int) -> None:
        self._concurrency = concurrency
        self._endpoints = [Endpoint(server, concurrency) for server in servers]
        self.endpoint_of = {own.server: own for own in self._endpoints}
        self._waiting: deque[_Waiter] = deque()

    @property
    def queued(self) -> int:
        return len(self._waiting)

    async def acquire(
        self, avoid: Endpoint | None, prefer: Endpoint | None = None, weight: Weight = 1
    ) -> Endpoint:
        if not self._waiting and (endpoint := self._claim(avoid, prefer, weight)):
            return endpoint
        waiter = asyncio.get_running_loop().create_future()
        self._waiting.append(_Waiter(waiter, avoid, prefer, weight))
        try:
            claimed: Endpoint = await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled():
                self.release(waiter.result(), weight)
            raise
        return claimed

    def take(self, endpoint: Endpoint | None, weight: Weight) -> Endpoint | None:
        """Without waiting, for a request that is admitted there. None if it is cooling down."""
        if endpoint is None or endpoint not in self.available():
            return None
        endpoint.in_flight += weight
        return endpoint

    def release(self, endpoint: Endpoint, weight: Weight = 1) -> None:
        endpoint.in_flight -= weight
        self._serve_waiting()

    def resize(self, concurrency: int) -> None:
        for endpoint in self._endpoints:
            endpoint.limit = max(1, endpoint.limit * concurrency / self._concurrency)
        self._concurrency = concurrency
        self._serve_waiting()

    def succeeded(self, endpoint: Endpoint) -> None:
        if endpoint.cooldowns:
            log.info("%s is in use again.", endpoint.server.url)
            endpoint.limit = self._concurrency
        if endpoint.cooldown:
            endpoint.cooldown.cancel()
            endpoint.cooldown = None
        endpoint.consecutive_failures = endpoint.cooldowns = 0
        endpoint.limit = min(self._concurrency, endpoint.limit + _INCREASE_PER_SUCCESS)

    def failed(self, endpoint: Endpoint, error: TransientError) -> None:
        if isinstance(error, OverloadError):
            endpoint.limit = max(1, endpoint.limit - 1)
        endpoint.consecutive_failures += 1
        # A dead server fails at once and so looks idle: it would get all the work.
        is_dead = endpoint.consecutive_failures >= _FAILURES_TO_COOL_DOWN
        if is_dead and endpoint.cooldown is None and len(self._endpoints) > 1:
            if not endpoint.cooldowns:
                log.warning("Moving work to the other servers: %s", error)
            endpoint.cooldown = asyncio.create_task(self._cool_down(endpoint))

    def restore(self) -> None:
        """After an outage, whose failures say nothing of how much a server can take."""
        for endpoint in self._endpoints:
            endpoint.limit = self._concurrency
        self._serve_waiting()

    def available(self) -> list[Endpoint]:
        """With none left it is all of them, so that requests fail rather than wait for ever."""
        return [e for e in self._endpoints if e.cooldown is None] or self._endpoints

    def has_healthy_other(self, endpoint: Endpoint) -> bool:
        """Whether another server is working well."""
        return any(not e.consecutive_failures for e in self._endpoints if e is not endpoint)

    async def close(self) -> None:
        tasks = [endpoint.cooldown for endpoint in self._endpoints if endpoint.cooldown]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _free(self) -> list[Endpoint]:
        return [e for e in self.available() if e.in_flight < int(e.limit)]

    def _claim(
        self, avoid: Endpoint | None, prefer: Endpoint | None, weight: Weight
    ) -> Endpoint | None:
        if not (free := self._free()):
            return None
        endpoint = min(free, key=lambda e: (e is avoid, e.in_flight))
        if prefer in free and prefer.in_flight <= 2 * endpoint.in_flight + _CACHE_WORTH_REQUESTS:
            endpoint = prefer
        endpoint.in_flight += weight
        return endpoint

    def _serve_waiting(self) -> None:
        while self._waiting and (free := self._free()):
            # One whose own server is busy lets another pass, until too many wait so.
            busy = [e for e in self.available() if e not in free and not e.consecutive_failures]
            first = enumerate(islice(self._waiting, _MOST_PASSED))
            place = next((i for i, own in first if own.prefer not in busy), 0)
            waiter = self._waiting[place]
            del self._waiting[place]
            if not waiter.claimed.cancelled():
                endpoint = self._claim(waiter.avoid, waiter.prefer, waiter.weight)
                assert endpoint is not None
                waiter.claimed.set_result(endpoint)

    async def _cool_down(self, endpoint: Endpoint) -> None:
        while True:
            await asyncio.sleep(
                min(FIRST_COOLDOWN_S * 2 ** min(endpoint.cooldowns, 16), _MAX_COOLDOWN_S)
            )
            endpoint.cooldowns += 1
            try:
                await endpoint.server.fetch("/models")
            except TransientError:
                continue
            except (RequestError, RollmillError):
                pass  # it is there; many endpoints and keys cannot list models
            break
        endpoint.cooldown, endpoint.limit = None, 1  # one request shows whether it really works
        self._serve_waiting()
