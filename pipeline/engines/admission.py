"""Starts a reply only on a server whose KV cache will have room for it as it grows.

vLLM admits by present lengths. When its cache fills, it evicts replies and computes them again.
"""

import asyncio
import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollmill.pipeline.engines.lengths import Floats, ReplyLengths

# The numbers of further tokens at which the cache's use is forecast.
_HORIZONS = np.array([0, *(256 * 2 ** (step / 2) for step in range(19))])
_SEGMENT = 256
_DEVIATIONS_TO_ADMIT = 1.0
_DEVIATIONS_TO_PAUSE = 1.0
_FORECASTS_A_SEGMENT = 8
_LEAST_SHARE = 0.1  # of a cache that other clients fill
_EMA_WEIGHT = 0.25
_UNCERTAIN_SHARE = 0.1  # of our own tokens: those between two requests count as free there


@dataclass(eq=False)
class Ticket:
    """One reply's claim on a cache."""

    request: int
    """Replies of one request share their prompt."""
    prompt: int
    limit: int
    sampled: int = 0
    has_stopped: bool = False
    """By itself, and not at its limit."""
    in_flight: int = 0
    """The most tokens of the segment that is being sampled."""
    server: Any = None
    """The one that it is admitted to, or else that has its tokens."""
    is_admitted: bool = True
    _wake: asyncio.Future[None] | None = None

    async def admitted(self) -> None:
        if not self.is_admitted:
            self._wake = asyncio.get_running_loop().create_future()
            await self._wake

    def admit(self, server: object) -> None:
        self.server, self.is_admitted = server, True
        if self._wake and not self._wake.done():
            self._wake.set_result(None)

    @property
    def length(self) -> float:
        return self.sampled + min(self.in_flight, _SEGMENT) / 2


@dataclass(eq=False)
class _Cache:
    size: float
    others: float = 0
    """In use beyond our replies' tokens. Shared prefixes and sliding windows make it negative."""
    tickets: dict[Ticket, None] = field(default_factory=dict)
    requests: Counter[int] = field(default_factory=Counter)
    at_limits: int = 0
    """What the replies would take if none stopped."""
    forecast: Floats | None = None
    """At each horizon, the mean of the tokens in use, and their variance."""
    changes: int = 0
    """Since the forecast was made."""

    @property
    def room(self) -> float:
        return max(self.size - self.others, _LEAST_SHARE * self.size)

    def add(self, ticket: Ticket) -> None:
        self.tickets[ticket] = None
        self.requests[ticket.request] += 1
        self.at_limits += ticket.prompt + ticket.limit

    def remove(self, ticket: Ticket) -> None:
        del self.tickets[ticket]
        self.requests[ticket.request] -= 1
        if not self.requests[ticket.request]:
            del self.requests[ticket.request]
        self.at_limits -= ticket.prompt + ticket.limit
        self.forecast = None

    def prompt_share(self, ticket: Ticket) -> float:
        return ticket.prompt / self.requests[ticket.request]


class Admission:
    """Until it is told of a cache, it admits everything, and leaves the server open."""

    def __init__(self, request_limits: Callable[[], dict[Any, int]] = dict) -> None:
        """`request_limits` gives the servers that are up, and how many requests each may have."""
        self._request_limits = request_limits
        self._caches: dict[object, _Cache] = {}
        self._cache_of: dict[Ticket, _Cache] = {}
        self._lengths = ReplyLengths()
        self._waiting: deque[Ticket] = deque()
        self._none_waits = asyncio.Event()
        self._none_waits.set()
        self._is_due = False

    @property
    def is_idle(self) -> bool:
        return not (self._cache_of or self._waiting)

    @property
    def queued(self) -> int:
        return len(self._waiting)

    def set_cache(self, server: object, size: float) -> None:
        self._caches.setdefault(server, _Cache(size)).size = size

    def observe(self, server: object, used: float, *, has_queue: bool) -> None:
        """The server's own count of the tokens in its cache."""
        cache = self._caches[server]
        ours = sum(own.length + cache.prompt_share(own) for own in cache.tickets)
        others = used - ours
        if others < 0:  # what waits in its queue is ours, and not in use yet
            others = 0 if has_queue else min(0, others + _UNCERTAIN_SHARE * ours)
        cache.others += _EMA_WEIGHT * (others - cache.others)
        self._admit_soon()

    async def wait_for_room(self) -> None:
        if self._caches:
            await asyncio.sleep(0)  # so that a request that has just been started asks first
            await self._none_waits.wait()

    def ask(self, tickets: Sequence[Ticket]) -> None:
        if self._caches and tickets:
            for ticket in tickets:
                ticket.is_admitted = False
            has_queue = bool(self._waiting)
            self._waiting += tickets
            if not has_queue:
                self._admit()

    def release(self, tickets: Sequence[Ticket]) -> None:
        for ticket in tickets:
            if cache := self._cache_of.pop(ticket, None):
                cache.remove(ticket)
            elif not ticket.is_admitted:
                self._waiting.remove(ticket)
                ticket.is_admitted = True
            else:
                continue
            self._admit_soon()

    @contextmanager
    def sampling(self, tickets: Sequence[Ticket], size: int) -> Iterator[None]:
        """Around a request for a segment, which updates the tickets."""
        if not self._caches:
            yield
            return
        start = tickets[0].sampled
        self._lengths.asked(start, start + size, len(tickets))
        for ticket in tickets:
            ticket.in_flight = size
        try:
            yield
        finally:
            self._lengths.asked(start, start + size, -len(tickets))
            for ticket in tickets:
                ticket.in_flight = 0
                if ticket.sampled > start:
                    self._lengths.sampled(start, ticket.sampled, has_stopped=ticket.has_stopped)
                    self._note_segment(ticket)

    def pause_if_full(self, ticket: Ticket) -> None:
        """Between two segments. The shortest replies give way, as they cost least to compute."""
        cache = self._cache_of.get(ticket)
        if cache is None or len(cache.tickets) == 1 or cache.at_limits <= cache.room:
            return
        mean, variance = self._forecast(cache)[:, 1]
        if (excess := mean + _DEVIATIONS_TO_PAUSE * math.sqrt(variance) - cache.room) <= 0:
            return
        shorter = (own for own in cache.tickets if own.sampled < ticket.sampled)
        if sum(own.length + _SEGMENT + cache.prompt_share(own) for own in shorter) < excess:
            self._cache_of.pop(ticket).remove(ticket)
            ticket.is_admitted = False
            longer = sum(own.sampled >= ticket.sampled for own in self._waiting)
            self._waiting.insert(longer, ticket)
            self._admit_soon()

    def _note_segment(self, ticket: Ticket) -> None:
        cache = self._caches[ticket.server]
        if (before := self._cache_of.get(ticket)) and before is not cache:  # its server failed
            before.remove(ticket)
            cache.add(ticket)
            self._cache_of[ticket], cache.forecast = cache, None
        cache.changes += 1
        if cache.changes * _FORECASTS_A_SEGMENT >= len(cache.tickets):
            cache.forecast = None
            self._admit_soon()

    def _admit_soon(self) -> None:
        """Once for all that happens in this turn of the loop."""
        if not self._is_due and (self._waiting or not self._none_waits.is_set()):
            self._is_due = True
            asyncio.get_running_loop().call_soon(self._admit)

    def _admit(self) -> None:
        self._is_due, limits, last = False, self._request_limits(), None
        while self._waiting:
            ticket = self._waiting[0]
            beside = last.server if last and last.request == ticket.request else None
            for server in self._in_order(ticket, limits, beside):
                if self._add_if_it_fits(ticket, cache := self._caches[server]):
                    self._cache_of[ticket] = cache
                    (last := self._waiting.popleft()).admit(server)
                    break
            else:
                self._none_waits.clear()
                return
        self._none_waits.set()

    def _in_order(self, ticket: Ticket, limits: dict[Any, int], beside: object) -> list[object]:
        """The least loaded first, unless another has its prompt and is not far busier."""
        loads = {
            server: cache.at_limits / cache.room
            for server, limit in limits.items()
            if ticket.request in (cache := self._caches[server]).requests
            or len(cache.requests) < limit
        }
        for cached_on in {ticket.server, beside} & loads.keys():
            loads[cached_on] = loads[cached_on] / 2 - _LEAST_SHARE
        return sorted(loads, key=loads.__getitem__)

    def _add_if_it_fits(self, ticket: Ticket, cache: _Cache) -> bool:
        if not cache.tickets or cache.at_limits + ticket.prompt + ticket.limit <= cache.room:
            cache.forecast = None
        else:
            prompt = 0 if ticket.request in cache.requests else ticket.prompt
            forecast = self._forecast(cache) + self._use_of([ticket], [prompt])
            if (forecast[0] + _DEVIATIONS_TO_ADMIT * np.sqrt(forecast[1])).max() > cache.room:
                return False
            cache.forecast = forecast
        cache.add(ticket)
        return True

    def _forecast(self, cache: _Cache) -> Floats:
        if cache.forecast is None:
            tickets, cache.changes = list(cache.tickets), 0
            cache.forecast = self._use_of(tickets, list(map(cache.prompt_share, tickets)))
        return cache.forecast

    def _use_of(self, tickets: list[Ticket], prompts: Sequence[float]) -> Floats:
        """All running replies grow by a token a step, so a horizon is one moment for them all."""
        lengths = np.array([own.length for own in tickets])
        left = np.array([own.limit for own in tickets]) - lengths
        # One that reaches its limit between two horizons counts at the later one.
        more = np.minimum(_HORIZONS, left[:, None])
        is_possible = np.array([-1, *_HORIZONS[:-1]]) < left[:, None]
        chances = self._lengths.chances(lengths, more) * is_possible
        sizes = (lengths + prompts)[:, None] + more
        return np.array([(chances * sizes).sum(0), (chances * (1 - chances) * sizes**2).sum(0)])
