"""Starts a reply only on a server whose KV cache will have room for it as it grows.

vLLM admits by present lengths. When its cache fills, it evicts replies and computes them again.
"""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollmill.pipeline.engines.lengths import Floats, ReplyLengths, Siblings

# The numbers of further tokens at which the cache's use is forecast.
_HORIZONS = np.array([0, *(256 * 2 ** (step / 2) for step in range(19))])
_SEGMENT = 256
_DEVIATIONS_TO_ADMIT = 1.0
_DEVIATIONS_TO_PAUSE = 1.0
_MARGIN_GAIN = 10
_LEAST = 1.0
_RESUME = 2
_SLACK = 50
_SHARE_OF_A_REQUEST = 1 / 16
_REPLY_TOKENS_A_PROMPT_TOKEN = 4
_PAUSED_SHARE = 0.01
_FORECASTS_A_SEGMENT = 8
_LEAST_SHARE = 0.1  # of a cache that other clients fill
_EMA_WEIGHT = 0.25
_UNCERTAIN_SHARE = 0.1  # of our own tokens: those between two requests count as free there


@dataclass(eq=False)
class Ticket:
    """One reply's claim on a cache."""

    request: Siblings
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
    requests: Counter[Siblings] = field(default_factory=Counter)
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

    def at_segment_ends(self) -> float:
        """The most that the replies can take before each has been asked again."""
        return sum(
            min(own.sampled + _SEGMENT, own.limit) + self.prompt_share(own) for own in self.tickets
        )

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
        self._waiting: dict[Siblings, list[Ticket]] = {}
        self._paused: list[Ticket] = []
        self._wants_more = asyncio.Event()
        self._wants_more.set()
        self._is_due = False
        self._deviations = _DEVIATIONS_TO_ADMIT

    @property
    def is_idle(self) -> bool:
        return not (self._cache_of or self._waiting or self._paused)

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
            await self._wants_more.wait()

    def ask(self, tickets: Sequence[Ticket]) -> None:
        if self._caches and tickets:
            for ticket in tickets:
                ticket.is_admitted = False
            self._waiting[tickets[0].request] = list(tickets)
            if self._wants_more.is_set():
                self._admit()

    def release(self, tickets: Sequence[Ticket]) -> None:
        for ticket in tickets:
            if cache := self._cache_of.pop(ticket, None):
                cache.remove(ticket)
            elif not ticket.is_admitted:
                self._dequeue(ticket)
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
                    self._lengths.sampled(ticket.request, start, ticket.sampled, has_stopped=ticket.has_stopped)
                    self._note_segment(ticket)

    def pause_if_full(self, ticket: Ticket) -> None:
        """Between two segments."""
        cache = self._cache_of.get(ticket)
        if cache is None or len(cache.tickets) == 1 or cache.at_limits <= cache.room:
            return
        # Once one request waits in vLLM, it evicts the next reply whose segment ends, and so on.
        if cache.at_segment_ends() - _SLACK * len(cache.tickets) > cache.room:
            self._cache_of.pop(ticket).remove(ticket)
            self._adjust_margin(ticket.sampled / cache.size)
            ticket.is_admitted = False
            self._paused.append(ticket)
            self._admit_soon()

    def _adjust_margin(self, paused: float) -> None:
        self._deviations = min(max(self._deviations + _MARGIN_GAIN * paused, _LEAST), 6)

    def _note_segment(self, ticket: Ticket) -> None:
        cache = self._caches[ticket.server]
        if (before := self._cache_of.get(ticket)) and before is not cache:  # its server failed
            before.remove(ticket)
            cache.add(ticket)
            self._cache_of[ticket], cache.forecast = cache, None
        self._adjust_margin(-_PAUSED_SHARE * _SEGMENT / cache.size)
        cache.changes += 1
        if cache.changes * _FORECASTS_A_SEGMENT >= len(cache.tickets):
            cache.forecast = None
            self._admit_soon()

    def _admit_soon(self) -> None:
        """Once for all that happens in this turn of the loop."""
        if not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_soon(self._admit)

    def _admit(self) -> None:
        self._is_due, limits = False, self._request_limits()
        while queue := self._due_queue() or next(iter(self._waiting.values()), None):
            ticket = queue[0]
            fits = (own for own in self._in_order(ticket, limits) if self._add_if_it_fits(ticket, own))
            if (server := next(fits, None)) is None:
                break
            self._cache_of[ticket] = self._caches[server]
            self._dequeue(ticket)
            ticket.admit(server)
        if self._due_queue():
            self._wants_more.clear()
        else:
            self._wants_more.set()

    def _due_queue(self) -> list[Ticket] | None:
        """Replies to one prompt are of like length, so a cache is steadier with many prompts."""
        if self._paused:
            return self._paused
        for request, queue in self._waiting.items():
            length = min(self._lengths.mean, queue[0].limit)
            running = sum(cache.requests[request] for cache in self._caches.values())
            share = next(iter(self._caches.values())).size * _SHARE_OF_A_REQUEST
            if running * length < max(share, _REPLY_TOKENS_A_PROMPT_TOKEN * queue[0].prompt):
                return queue
        return None

    def _dequeue(self, ticket: Ticket) -> None:
        if ticket in self._paused:
            self._paused.remove(ticket)
            return
        self._waiting[ticket.request].remove(ticket)
        if not self._waiting[ticket.request]:
            del self._waiting[ticket.request]

    def _in_order(self, ticket: Ticket, limits: dict[Any, int]) -> list[object]:
        """The least loaded first, unless another has its prompt and is not far busier."""
        loads = {
            server: cache.at_limits / cache.room
            for server, limit in limits.items()
            if ticket.request in (cache := self._caches[server]).requests
            or len(cache.requests) < limit
        }
        for server in loads:
            if server is ticket.server or ticket.request in self._caches[server].requests:
                loads[server] = loads[server] / 2 - _LEAST_SHARE
        return sorted(loads, key=loads.__getitem__)

    def _add_if_it_fits(self, ticket: Ticket, server: object) -> bool:
        cache = self._caches[server]
        if not cache.tickets or cache.at_limits + ticket.prompt + ticket.limit <= cache.room:
            cache.forecast = None
        elif ticket in self._paused:  # as soon as it can, while most of it is still cached
            if cache.at_segment_ends() + ticket.prompt + ticket.sampled + _SEGMENT * _RESUME > cache.room:
                return False
            cache.forecast = None
        else:
            prompt = 0 if ticket.request in cache.requests else ticket.prompt
            forecast = self._forecast(cache) + self._use_of([ticket], [prompt])
            if (forecast[0] + self._deviations * np.sqrt(forecast[1])).max() + len(cache.tickets) * _SEGMENT / 2 > cache.room:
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
        chances = self._lengths.chances([own.request for own in tickets], lengths, more) * is_possible
        sizes = (lengths + prompts)[:, None] + more
        return np.array([(chances * sizes).sum(0), (chances * (1 - chances) * sizes**2).sum(0)])
