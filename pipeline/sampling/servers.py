"""Sends each request to one of several servers, within their limits, with retries and back-off."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.recipe.engine import EngineSettings
from rollmill.pipeline.sampling.engine import Request, RequestError, Sample, tokens_used
from rollmill.pipeline.sampling.http_faults import PassingError, UnreachableError
from rollmill.pipeline.sampling.pacing import Pace
from rollmill.pipeline.sampling.server import Server
from rollmill.pipeline.sampling.slots import Lane, Slots

_T = TypeVar("_T")

FIRST_BACKOFF_S = 0.5
_LONGEST_BACKOFF_S = 30
_LONGEST_RETRY_AFTER_S = 600
_WEIGHT_OF_NEWEST = 0.1
_SLOW_FAILURE_S = 20
LEAST_PATIENCE_S = 60


class ServerPool:
    def __init__(self, urls: list[str], settings: EngineSettings, key_variable: str) -> None:
        self.servers = [Server(url, settings, key_variable) for url in urls]
        self._retries, self._concurrency = settings.retries, settings.concurrency
        self._slots = Slots(self.servers, settings.concurrency)
        requests, tokens = settings.requests_per_minute, settings.tokens_per_minute
        self._requests = Pace(requests) if requests else None
        self._tokens = Pace(tokens) if tokens else None
        self._turn = asyncio.Lock()
        self._slow_s = min(settings.timeout_s, _SLOW_FAILURE_S)
        self._hung_since: float | None = None
        self._tokens_an_answer: float | None = None

    async def sample(
        self, request: Request, attempt: Callable[[Server], Awaitable[list[Sample]]]
    ) -> list[Sample]:
        failures, last = 0, None
        while True:
            lane = await self._slots.take(avoid=last)
            try:
                reserved = await self._paced(request) if self._requests or self._tokens else 0.0
                started = time.monotonic()
                return await self._try(request, attempt, lane, reserved)
            except PassingError as error:
                fault, last = error, lane
                self._slots.failed(lane, fault)
                self._stop_if_hung(fault, time.monotonic() - started)
            finally:
                self._slots.give_back(lane)
            failures += 1
            at_once = isinstance(fault, UnreachableError) and self._slots.has_other(lane)
            await self._before_retry(fault, failures, at_once=at_once and failures == 1)

    async def send(self, attempt: Callable[[Server], Awaitable[_T]], only: Server) -> _T:
        """For what steers one server, and so does not queue behind requests."""
        failures = 0
        while True:
            try:
                return await attempt(only)
            except PassingError as fault:
                await self._before_retry(fault, failures := failures + 1)

    async def on_those_alive(self, steer: Callable[[Server], Awaitable[None]]) -> None:
        """For what a server that is down can catch up on when it returns."""
        steering = (steer(lane.server) for lane in self._slots.working())
        ends = await asyncio.gather(*steering, return_exceptions=True)
        for end in ends:
            is_down = isinstance(end, RequestError) and isinstance(end.__cause__, UnreachableError)
            if end is not None and (all(ends) or not is_down):
                raise end

    def share_limits(self, place: int, among: int) -> None:
        self._slots.resize(max(1, len(range(place, self._concurrency, among))))
        for pace in filter(None, (self._tokens, self._requests)):
            pace.share(among)

    async def close(self) -> None:
        await self._slots.close()
        await asyncio.gather(*(server.close() for server in self.servers))

    async def _try(
        self,
        request: Request,
        attempt: Callable[[Server], Awaitable[list[Sample]]],
        lane: Lane,
        reserved: float,
    ) -> list[Sample]:
        used = 0
        try:
            request.before_sending()
            samples = await attempt(lane.server)
            if self._tokens:
                used = sum(tokens_used(request, samples))
                mean = self._tokens_an_answer or used / len(samples)
                self._tokens_an_answer = mean + _WEIGHT_OF_NEWEST * (used / len(samples) - mean)
        finally:
            if self._tokens:
                self._tokens.spend(used - reserved)
        self._slots.succeeded(lane)
        self._hung_since = None
        return samples

    def _stop_if_hung(self, fault: PassingError, took_s: float) -> None:
        """Timeouts leave a server one slot, through which all retries would queue for days."""
        if took_s < self._slow_s:
            return
        self._hung_since = self._hung_since or time.monotonic()
        hung_s = time.monotonic() - self._hung_since
        if hung_s > max(LEAST_PATIENCE_S, (self._retries + 1) * took_s):
            raise RollmillError(
                f"Stopped, since no request has ended well in {hung_s:.0f} s: {fault}"
            )

    async def _paced(self, request: Request) -> float:
        """Returns the tokens that it set aside: the usual, or the most until that is known."""
        async with self._turn:
            request.before_sending()
            for pace in filter(None, (self._tokens, self._requests)):
                await pace.wait()
            most = tokens_used(request, [])[0] / request.count + request.sampling.max_tokens
            reserved = (self._tokens_an_answer or most) * request.count
            for own, amount in ((self._tokens, reserved), (self._requests, 1)):
                if own:
                    own.spend(amount)
        return reserved

    async def _before_retry(
        self, fault: PassingError, failures: int, *, at_once: bool = False
    ) -> None:
        if failures > self._retries:
            raise RequestError("request_failed", str(fault)) from fault
        if not at_once:
            backoff = min(FIRST_BACKOFF_S * 2 ** min(failures - 1, 32), _LONGEST_BACKOFF_S)
            asked = min(fault.retry_after_s or 0, _LONGEST_RETRY_AFTER_S)
            await asyncio.sleep(max(asked, backoff * random.uniform(0.5, 1)))


def unreachable(fault: Exception) -> InputError:
    return InputError(f"No server to sample from: {fault}. Is it running, and is --base-url right?")
