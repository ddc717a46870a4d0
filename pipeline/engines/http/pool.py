"""Sends each request to one of several servers, within their limits, with retries and back-off."""

import asyncio
import logging
import math
import random
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from rollmill.pipeline.engines.base import (
    EngineLoad,
    RequestError,
    Sample,
    SampleRequest,
    tokens_used,
)
from rollmill.pipeline.engines.http.client import Server
from rollmill.pipeline.engines.http.errors import (
    OverloadError,
    RateLimitError,
    TransientError,
    UnreachableError,
)
from rollmill.pipeline.engines.http.load_balancer import Endpoint, LoadBalancer, Weight
from rollmill.pipeline.engines.http.rate_limiter import MAX_RETRY_AFTER_S, RateLimiter
from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.recipe.engine import EngineSettings

log = logging.getLogger(__name__)

_T = TypeVar("_T")
Attempt = Callable[[SampleRequest, Server], Awaitable[list[Sample]]]

FIRST_BACKOFF_S = 0.5
_MAX_BACKOFF_S = 30
_EMA_WEIGHT = 0.1
_SLOW_FAILURE_S = 20
MIN_HANG_S = 60
_FAILURES_TO_CHECK = 3
_CHECK_TOKENS = 16
_MAX_OUTAGES_PER_REQUEST = 8  # it may be what brings the server down
FIRST_PAUSE_S = 0.25
_MAX_PAUSE_S = 10
_REMINDER_S = 300
_CHECK_INTERVAL_S = 1
_MOST_CACHED = 1 << 16


class ServerPool:
    """An engine's servers. A request is retried on transient errors, and waits out an outage."""

    def __init__(self, urls: list[str], settings: EngineSettings) -> None:
        self.servers = [Server(url, settings) for url in urls]
        self._retries, self._concurrency = settings.retries, settings.concurrency
        self._balancer = LoadBalancer(self.servers, settings.concurrency)
        requests, tokens = settings.requests_per_minute, settings.tokens_per_minute
        self._request_limiter = RateLimiter(requests) if requests else None
        self._token_limiter = RateLimiter(tokens) if tokens else None
        self._limiters = list(filter(None, (self._token_limiter, self._request_limiter)))
        self._rate_lock = asyncio.Lock()
        self._slow_s = min(settings.timeout_s, _SLOW_FAILURE_S)
        self._hung_since: float | None = None
        # A provider counts the longest replies when it admits a request, and gives nothing back.
        self._counts_actual_tokens = not settings.traits.is_api
        self._mean_sample_tokens: float | None = None
        self._outage = Outage(settings.max_outage_s)
        self._are_managed = settings.starts_vllm
        self._last_good: tuple[SampleRequest, Attempt] | None = None
        self._succeeded_at = 0.0
        self._cached_on: OrderedDict[int, Server] = OrderedDict()  # by a hash of the tokens
        self._in_flight, self._held = dict.fromkeys(self.servers, 0), 0

    def load(self, queued: int = 0) -> EngineLoad:
        """`queued` more wait before they come here."""
        in_flight = [self._in_flight[server] for server in self.servers]
        return EngineLoad(in_flight, queued + self._balancer.queued, self._held)

    @property
    def has_answered(self) -> bool:
        return self._last_good is not None

    def request_limits(self) -> dict[Server, int]:
        """Of the servers that are up."""
        return {own.server: int(own.limit) for own in self._balancer.available()}

    def server_with(self, history: Sequence[int]) -> Server | None:
        """The one that sampled an episode's last turn."""
        return self._cached_on.pop(hash(tuple(history)), None)

    async def sample(
        self,
        request: SampleRequest,
        attempt: Attempt,
        *,
        prefer: Server | None = None,
        is_admitted: bool = False,
        weight: Weight = 1,
    ) -> list[Sample]:
        """`attempt` sends the request once, to the server that it is given.

        One that `is_admitted` to the preferred server leaves it only if that fails.
        """
        failures = outages = 0
        last, first_failed_at = None, 0.0
        while True:
            first = self._balancer.endpoint_of[prefer] if prefer and not last else None
            endpoint = self._balancer.take(first if is_admitted else None, weight)
            endpoint = endpoint or await self._balancer.acquire(last, first, weight)
            try:
                reserved = await self._wait_until_allowed(request, endpoint.server)
                started = time.monotonic()
                return await self._try(request, attempt, endpoint, reserved)
            except TransientError as error:
                fault, last = error, endpoint
                self._balancer.failed(endpoint, fault)
            finally:
                self._balancer.release(endpoint, weight)
            failures, took_s = failures + 1, time.monotonic() - started
            if failures == 1:
                first_failed_at = time.monotonic()
            is_slow = took_s >= self._slow_s
            all_fail = failures == _FAILURES_TO_CHECK and self._succeeded_at < first_failed_at
            may_be_outage = self._retries and (all_fail or is_slow or failures > self._retries)
            if may_be_outage and await self._waited_out_outage(request, fault, started):
                if (outages := outages + 1) > _MAX_OUTAGES_PER_REQUEST:
                    raise RequestError("request_failed", str(fault)) from fault
                failures = 0
                continue
            if is_slow:
                self._stop_if_hung(fault, took_s)
            wait_s = self._backoff_s(fault, failures)
            can_move = self._balancer.has_healthy_other(endpoint)
            if failures > 1 or not (can_move and isinstance(fault, UnreachableError)):
                await _sleep_with_checks(wait_s, request.before_sending)

    async def send(self, attempt: Callable[[Server], Awaitable[_T]], only: Server) -> _T:
        """A control request to one server, with retries. It does not queue behind sampling."""
        failures = 0
        while True:
            try:
                return await attempt(only)
            except TransientError as fault:
                await asyncio.sleep(self._backoff_s(fault, failures := failures + 1))

    async def broadcast(self, action: Callable[[Server], Awaitable[None]]) -> None:
        """To all servers that are up. One that is down must catch up when it returns."""
        outage = Outage(self._outage.limit_s)  # its own, as requests may be waiting for this
        while True:
            actions = (action(endpoint.server) for endpoint in self._balancer.available())
            results = await asyncio.gather(*actions, return_exceptions=True)
            failures = list(filter(None, map(_outage_cause, results)))
            # A managed server is never restarted, so there is nothing to wait for.
            if self._are_managed or not results or len(failures) < len(results):
                break
            await outage.pause(failures[0])
        outage.end()
        for result in results:
            cause = result.__cause__ if isinstance(result, RequestError) else None
            is_down = isinstance(cause, UnreachableError)
            if result is not None and (all(results) or not is_down):
                raise result

    def share_limits(self, rank: int, workers: int) -> None:
        self._balancer.resize(max(1, len(range(rank, self._concurrency, workers))))
        for limiter in self._limiters:
            limiter.share(workers)

    async def close(self) -> None:
        await self._balancer.close()
        await asyncio.gather(*(server.close() for server in self.servers))

    async def _try(
        self, request: SampleRequest, attempt: Attempt, endpoint: Endpoint, reserved: float
    ) -> list[Sample]:
        used, tokens = 0, self._token_limiter if self._counts_actual_tokens else None
        self._in_flight[endpoint.server] += request.count
        try:
            request.before_sending()
            samples = await attempt(request, endpoint.server)
            if tokens:
                used = sum(tokens_used(request, samples))
                mean = self._mean_sample_tokens or used / len(samples)
                self._mean_sample_tokens = mean + _EMA_WEIGHT * (used / len(samples) - mean)
        finally:
            self._in_flight[endpoint.server] -= request.count
            if tokens:
                tokens.spend(used - reserved)
        self._balancer.succeeded(endpoint)
        self._hung_since = None
        self._last_good, self._succeeded_at = (request, attempt), time.monotonic()
        if len(self.servers) > 1:
            self._note_cached(samples, endpoint)
        return samples

    def _note_cached(self, samples: list[Sample], endpoint: Endpoint) -> None:
        """A reply's tokens are the history of its episode's next request."""
        for sample in samples:
            if sample.prompt_token_ids and sample.finish_reason == "stop":
                tokens = (*sample.prompt_token_ids, *(sample.completion_token_ids or ()))
                self._cached_on[hash(tokens)] = endpoint.server
        while len(self._cached_on) > _MOST_CACHED:
            self._cached_on.popitem(last=False)

    async def _waited_out_outage(
        self, failed: SampleRequest, fault: TransientError, since: float
    ) -> bool:
        """False if the servers work, so that the failure is this request's own."""
        if not await self._outage.wait_out(
            lambda: self._health_check_all(failed), failed.before_sending, since
        ):
            return False
        self._hung_since = None
        if not isinstance(fault, RateLimitError):
            self._balancer.restore()
        return True

    async def _health_check_all(self, payer: SampleRequest) -> TransientError | None:
        checks = [asyncio.create_task(self._health_check(server, payer)) for server in self.servers]
        try:
            for check in asyncio.as_completed(checks):
                if (fault := await check) is None:
                    break
            return fault
        finally:
            for task in checks:
                task.cancel()
            await asyncio.gather(*checks, return_exceptions=True)

    async def _health_check(self, server: Server, payer: SampleRequest) -> TransientError | None:
        """Asks for a few tokens on a prompt that has worked: a gateway lists models when down."""
        try:
            if self._last_good is None:
                await ping(server)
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
        """Timeouts lower a server's concurrency to 1, so retries would queue for days."""
        self._hung_since = self._hung_since or time.monotonic()
        hung_s = time.monotonic() - self._hung_since
        if hung_s > max(MIN_HANG_S, (self._retries + 1) * took_s):
            raise RollmillError(
                f"Stopped, since no request has ended well in {hung_s:.0f} s: {fault}"
            )

    async def _wait_until_allowed(self, request: SampleRequest, server: Server) -> float:
        """By any outage, the user's limits and the provider's. Returns the tokens reserved."""
        await self._outage.wait_if_down(request.before_sending)
        self._held += request.count
        try:
            reserved = await self._reserve(request) if self._limiters else 0.0
            while wait_s := server.quota.take(_max_request_tokens(request)):
                await _sleep_with_checks(wait_s, request.before_sending)
        finally:
            self._held -= request.count
        return reserved

    async def _reserve(self, request: SampleRequest) -> float:
        """The request's maximum of tokens, or the mean where actual use counts."""
        async with self._rate_lock:
            request.before_sending()
            for limiter in self._limiters:
                await limiter.wait()
            mean = self._mean_sample_tokens
            reserved = mean * request.count if mean else _max_request_tokens(request)
            if self._token_limiter:
                self._token_limiter.spend(reserved)
            if self._request_limiter:
                self._request_limiter.spend(1)
        return reserved

    def _backoff_s(self, fault: TransientError, failures: int) -> float:
        if failures > self._retries:
            raise RequestError("request_failed", str(fault)) from fault
        backoff: float = min(FIRST_BACKOFF_S * 2 ** min(failures - 1, 32), _MAX_BACKOFF_S)
        asked = min(fault.retry_after_s or 0, MAX_RETRY_AFTER_S)
        return max(asked, backoff * random.uniform(0.5, 1))


class Outage:
    """Waits for servers that are down. No request is sent meanwhile, and none uses up its retries.

    `check` is called every second of a wait, and may raise: a budget of hours runs on.
    """

    def __init__(self, limit_s: float) -> None:
        self.limit_s = limit_s
        self._began: float | None = None
        self._logged_at = self._ended_at = self._worked_at = -math.inf
        self._checking = asyncio.Lock()

    async def wait_out(
        self,
        health_check: Callable[[], Awaitable[TransientError | None]],
        check: Callable[[], None],
        since: float,
    ) -> bool:
        """Returns once the servers work, and whether they were down at some time after `since`."""
        asked_at = time.monotonic()
        async with self._checking:  # one request checks for all that wait here
            while self._worked_at < asked_at:
                check()
                if (fault := await health_check()) is None:
                    self.end()
                else:
                    await self.pause(fault, check)
        return self._ended_at > since

    async def wait_if_down(self, check: Callable[[], None]) -> None:
        while self._began is not None and self._checking.locked():
            await _sleep_with_checks(FIRST_PAUSE_S, check)

    async def pause(self, fault: TransientError, check: Callable[[], None] = lambda: None) -> None:
        now = time.monotonic()
        if self._began is None:
            self._began, self._logged_at = now, -math.inf
        lasted_s = now - self._began
        if (left_s := self.limit_s - lasted_s) <= 0:
            raise RollmillError(
                f"Stopped, since the server was down for {_duration(lasted_s)}, and max_outage_s "
                f"is {self.limit_s:g}: {fault}"
            )
        if now - self._logged_at >= _REMINDER_S:
            self._logged_at = now
            log.warning("Paused, waiting up to %s for the server: %s", _duration(left_s), fault)
        asked_s = min(fault.retry_after_s or 0, MAX_RETRY_AFTER_S)
        pause_s = max(min(lasted_s / 4, _MAX_PAUSE_S), FIRST_PAUSE_S, asked_s)
        await _sleep_with_checks(min(pause_s, left_s), check)

    def end(self) -> None:
        self._worked_at = now = time.monotonic()
        if self._began is not None:
            log.info("The server is back after %s; going on.", _duration(now - self._began))
            self._began, self._ended_at = None, now


async def _sleep_with_checks(seconds: float, check: Callable[[], None]) -> None:
    until = time.monotonic() + seconds
    while (left_s := until - time.monotonic()) > 0:
        await asyncio.sleep(min(left_s, _CHECK_INTERVAL_S))
        check()


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


async def ping(server: Server) -> None:
    """Raises TransientError if it is away or not ready. Many endpoints cannot list their models."""
    try:
        await server.fetch("/models")
    except (UnreachableError, OverloadError):
        raise
    except (TransientError, RequestError, RollmillError):
        pass


def _outage_cause(result: BaseException | None) -> TransientError | None:
    cause = result.__cause__ if isinstance(result, RequestError) else None
    return cause if isinstance(cause, UnreachableError | OverloadError) else None


def _max_request_tokens(request: SampleRequest) -> int:
    return tokens_used(request, [])[0] + request.count * request.sampling.max_tokens


def no_server_error(fault: Exception) -> InputError:
    return InputError(f"No server to sample from: {fault}. Is it running, and is --base-url right?")
