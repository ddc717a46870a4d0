"""Sends each request to one of several servers, within their limits, with retries and back-off."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TypeVar

from rollmill.pipeline.engines.base import RequestError, Sample, SampleRequest, tokens_used
from rollmill.pipeline.engines.http.client import Server
from rollmill.pipeline.engines.http.errors import (
    OverloadError,
    RateLimitError,
    TransientError,
    UnreachableError,
)
from rollmill.pipeline.engines.http.load_balancer import Endpoint, LoadBalancer
from rollmill.pipeline.engines.http.outage import Outage, nap
from rollmill.pipeline.engines.http.rate_limiter import LONGEST_ASKED_WAIT_S, RateLimiter
from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.recipe.engine import EngineSettings

_T = TypeVar("_T")
Attempt = Callable[[SampleRequest, Server], Awaitable[list[Sample]]]

FIRST_BACKOFF_S = 0.5
_LONGEST_BACKOFF_S = 30
_WEIGHT_OF_NEWEST = 0.1
_SLOW_FAILURE_S = 20
LEAST_PATIENCE_S = 60
_FAILURES_TO_CHECK = 3
_CHECK_TOKENS = 16
_MOST_OUTAGES_A_REQUEST = 8  # it may be what brings the server down


class ServerPool:
    def __init__(self, urls: list[str], settings: EngineSettings, key_variable: str) -> None:
        self.servers = [Server(url, settings, key_variable) for url in urls]
        self._retries, self._concurrency = settings.retries, settings.concurrency
        self._slots = LoadBalancer(self.servers, settings.concurrency)
        requests, tokens = settings.requests_per_minute, settings.tokens_per_minute
        self._requests = RateLimiter(requests) if requests else None
        self._tokens = RateLimiter(tokens) if tokens else None
        self._turn = asyncio.Lock()
        self._slow_s = min(settings.timeout_s, _SLOW_FAILURE_S)
        self._hung_since: float | None = None
        # A provider counts the longest replies when it admits a request, and gives nothing back.
        self._counts_use = settings.engine != "openai"
        self._tokens_an_answer: float | None = None
        self._outage = Outage(settings.max_outage_s)
        self._are_ours = settings.engine == "vllm" and not settings.base_url
        self._last_good: tuple[SampleRequest, Attempt] | None = None
        self._succeeded_at = 0.0

    @property
    def has_answered(self) -> bool:
        return self._last_good is not None

    async def sample(self, request: SampleRequest, attempt: Attempt) -> list[Sample]:
        failures = outages = 0
        last, first_failed_at = None, 0.0
        while True:
            lane = await self._slots.take(avoid=last)
            try:
                await self._outage.wait_if_on(request.before_sending)
                reserved = await self._paced(request) if self._requests or self._tokens else 0.0
                while wait_s := lane.server.quota.take(_most_tokens(request)):
                    await nap(wait_s, request.before_sending)
                started = time.monotonic()
                return await self._try(request, attempt, lane, reserved)
            except TransientError as error:
                fault, last = error, lane
                self._slots.failed(lane, fault)
            finally:
                self._slots.give_back(lane)
            failures, took_s = failures + 1, time.monotonic() - started
            if failures == 1:
                first_failed_at = time.monotonic()
            is_slow = took_s >= self._slow_s
            is_alarming = failures == _FAILURES_TO_CHECK and self._succeeded_at < first_failed_at
            is_in_doubt = self._retries and (is_alarming or is_slow or failures > self._retries)
            if is_in_doubt and await self._waited_out_outage(request, fault, started):
                if (outages := outages + 1) > _MOST_OUTAGES_A_REQUEST:
                    raise RequestError("request_failed", str(fault)) from fault
                failures = 0
                continue
            if is_slow:
                self._stop_if_hung(fault, took_s)
            at_once = isinstance(fault, UnreachableError) and self._slots.has_other(lane)
            wait_s = self._backoff_s(fault, failures)
            await nap(0 if at_once and failures == 1 else wait_s, request.before_sending)

    async def send(self, attempt: Callable[[Server], Awaitable[_T]], only: Server) -> _T:
        """For what steers one server, and so does not queue behind requests."""
        failures = 0
        while True:
            try:
                return await attempt(only)
            except TransientError as fault:
                await asyncio.sleep(self._backoff_s(fault, failures := failures + 1))

    async def on_those_alive(self, steer: Callable[[Server], Awaitable[None]]) -> None:
        """For what a server that is down can catch up on when it returns."""
        outage = Outage(self._outage.limit_s)  # apart, since requests may be waiting for this
        while True:
            steering = (steer(lane.server) for lane in self._slots.working())
            ends = await asyncio.gather(*steering, return_exceptions=True)
            faults = list(filter(None, map(_sign_of_outage, ends)))
            if self._are_ours or not ends or len(faults) < len(ends):  # ours is never restarted
                break
            await outage.pause(faults[0])
        outage.end()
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
        self, request: SampleRequest, attempt: Attempt, lane: Endpoint, reserved: float
    ) -> list[Sample]:
        used, tokens = 0, self._tokens if self._counts_use else None
        try:
            request.before_sending()
            samples = await attempt(request, lane.server)
            if tokens:
                used = sum(tokens_used(request, samples))
                mean = self._tokens_an_answer or used / len(samples)
                self._tokens_an_answer = mean + _WEIGHT_OF_NEWEST * (used / len(samples) - mean)
        finally:
            if tokens:
                tokens.spend(used - reserved)
        self._slots.succeeded(lane)
        self._hung_since = None
        self._last_good, self._succeeded_at = (request, attempt), time.monotonic()
        return samples

    async def _waited_out_outage(
        self, failed: SampleRequest, fault: TransientError, since: float
    ) -> bool:
        """False if the servers work, so that the failure is this request's own."""
        if not await self._outage.wait_out(
            lambda: self._fault_of_all(failed), failed.before_sending, since
        ):
            return False
        self._hung_since = None
        if not isinstance(fault, RateLimitError):
            self._slots.restore()
        return True

    async def _fault_of_all(self, payer: SampleRequest) -> TransientError | None:
        checks = [asyncio.create_task(self._check(server, payer)) for server in self.servers]
        try:
            for check in asyncio.as_completed(checks):
                if (fault := await check) is None:
                    break
            return fault
        finally:
            for task in checks:
                task.cancel()
            await asyncio.gather(*checks, return_exceptions=True)

    async def _check(self, server: Server, payer: SampleRequest) -> TransientError | None:
        """Asks for a few tokens on a prompt that has worked: a gateway lists models when down."""
        try:
            if self._last_good is None:
                await reach(server)
            else:
                good, attempt = self._last_good
                most = min(good.sampling.max_tokens, _CHECK_TOKENS)
                brief = good.sampling.model_copy(update={"max_tokens": most})
                request = replace(good, sampling=brief, count=1, discarded=payer.discarded)
                payer.discarded.append(await attempt(request, server))
        except TransientError as fault:
            return fault
        except RequestError:
            pass  # it is there
        return None

    def _stop_if_hung(self, fault: TransientError, took_s: float) -> None:
        """Timeouts leave a server one slot, through which all retries would queue for days."""
        self._hung_since = self._hung_since or time.monotonic()
        hung_s = time.monotonic() - self._hung_since
        if hung_s > max(LEAST_PATIENCE_S, (self._retries + 1) * took_s):
            raise RollmillError(
                f"Stopped, since no request has ended well in {hung_s:.0f} s: {fault}"
            )

    async def _paced(self, request: SampleRequest) -> float:
        """Returns the tokens that it set aside: the most, or the usual where use counts."""
        async with self._turn:
            request.before_sending()
            for pace in filter(None, (self._tokens, self._requests)):
                await pace.wait()
            usual = self._tokens_an_answer
            reserved = usual * request.count if usual else _most_tokens(request)
            for own, amount in ((self._tokens, reserved), (self._requests, 1)):
                if own:
                    own.spend(amount)
        return reserved

    def _backoff_s(self, fault: TransientError, failures: int) -> float:
        if failures > self._retries:
            raise RequestError("request_failed", str(fault)) from fault
        backoff: float = min(FIRST_BACKOFF_S * 2 ** min(failures - 1, 32), _LONGEST_BACKOFF_S)
        asked = min(fault.retry_after_s or 0, LONGEST_ASKED_WAIT_S)
        return max(asked, backoff * random.uniform(0.5, 1))


async def reach(server: Server) -> None:
    """Raises TransientError if it is away or not ready. Many endpoints cannot list their models."""
    try:
        await server.call("/models")
    except (UnreachableError, OverloadError):
        raise
    except (TransientError, RequestError, RollmillError):
        pass


def _sign_of_outage(end: BaseException | None) -> TransientError | None:
    cause = end.__cause__ if isinstance(end, RequestError) else None
    return cause if isinstance(cause, UnreachableError | OverloadError) else None


def _most_tokens(request: SampleRequest) -> int:
    return tokens_used(request, [])[0] + request.count * request.sampling.max_tokens


def unreachable(fault: Exception) -> InputError:
    return InputError(f"No server to sample from: {fault}. Is it running, and is --base-url right?")
