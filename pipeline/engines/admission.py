"""Starts a reply only on a server whose KV cache will have room for it as it grows.

vLLM admits by present lengths. When its cache fills, it evicts replies and computes them again.
"""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rollmill.pipeline.engines.cache_use import CacheUse, Claim
from rollmill.pipeline.engines.lengths import ReplyLengths, Siblings

# The margin for a forecast's error, in standard deviations. In a small cache, a wider one costs
# more in idle memory than it saves in tokens computed again.
_DEVIATIONS = 1.7
# Siblings are of like length, so a cache is steadier with few of each. Long prompts need more.
_CACHE_SHARE_OF_A_REQUEST = 1 / 16
_REPLY_TOKENS_A_PROMPT_TOKEN = 4
_PREFIX_WORTH_LOAD = 0.1


class Admission:
    """Until it is told of a cache, it admits everything, and leaves the server open."""

    def __init__(self, request_limits: Callable[[], dict[Any, int]] = dict) -> None:
        """`request_limits` gives the servers that are up, and how many requests each may have."""
        self._request_limits = request_limits
        self.caches: dict[object, CacheUse] = {}
        self._cache_of: dict[Claim, CacheUse] = {}
        self._lengths = ReplyLengths()
        self._waiting: dict[Siblings, list[Claim]] = {}
        self._paused: list[Claim] = []
        self._turns: dict[Claim, asyncio.Event] = {}  # of those that wait or are paused
        self._wants_more = asyncio.Event()
        self._wants_more.set()
        self._is_due = False

    @property
    def is_idle(self) -> bool:
        return not (self._cache_of or self._turns)

    @property
    def queued(self) -> int:
        return len(self._turns)

    def set_cache(self, server: object, size: float) -> None:
        self.caches.setdefault(server, CacheUse(size, self._lengths)).size = size

    def observe(self, server: object, used: float, *, has_queue: bool) -> None:
        self.caches[server].observe(used, has_queue=has_queue)
        self._admit_soon()

    async def wait_for_room(self) -> None:
        """Returns when a new request would be the next to be admitted."""
        if self.caches:
            await asyncio.sleep(0)  # so that a request that has just been started asks first
            await self._wants_more.wait()

    def ask(self, claims: Sequence[Claim]) -> None:
        """For siblings, which are admitted in this order."""
        if self.caches and claims:
            self._turns |= {claim: asyncio.Event() for claim in claims}
            self._waiting[claims[0].siblings] = list(claims)
            if self._wants_more.is_set():
                self._admit()

    def is_admitted(self, claim: Claim) -> bool:
        return claim not in self._turns

    async def admitted(self, claim: Claim) -> None:
        if turn := self._turns.get(claim):
            await turn.wait()

    def release(self, claims: Sequence[Claim]) -> None:
        for claim in claims:
            if cache := self._cache_of.pop(claim, None):
                cache.remove(claim)
                self._admit_soon()
            elif claim in self._turns:
                self._dequeue(claim)
                self._admit_soon()

    @contextmanager
    def sampling(self, claims: Sequence[Claim], size: int) -> Iterator[None]:
        """Around a request for a segment, which updates the claims."""
        if not self.caches:
            yield
            return
        start = claims[0].sampled
        self._lengths.asked(start, start + size, len(claims))
        try:
            yield
        finally:
            self._lengths.asked(start, start + size, -len(claims))
            for claim in claims:
                if claim.sampled > start:
                    self._note_segment(claim, start)

    def pause_if_full(self, claim: Claim) -> None:
        """Between two segments.

        A request that waited in vLLM would evict the next reply to end a segment, and so on.
        """
        if (cache := self._cache_of.get(claim)) and cache.is_full():
            self.release([claim])
            self._paused.append(claim)
            self._turns[claim] = asyncio.Event()

    def _note_segment(self, claim: Claim, start: int) -> None:
        self._lengths.sampled(claim.siblings, start, claim.sampled, has_stopped=claim.has_stopped)
        cache = self.caches[claim.server]
        if self._cache_of.get(claim, cache) is not cache:  # its server failed
            self.release([claim])
            self._cache_of[claim] = cache
            cache.add(claim)
        if cache.note_segment():
            self._admit_soon()

    def _admit_soon(self) -> None:
        """Once for all that happens in this turn of the loop."""
        if not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_soon(self._admit)

    def _admit(self) -> None:
        self._is_due, limits = False, self._request_limits()
        while queue := (due := self._due_queue()) or next(iter(self._waiting.values()), None):
            if not self._place(queue[0], limits):
                break
            self._dequeue(queue[0])
        if due:
            self._wants_more.clear()
        else:
            self._wants_more.set()

    def _due_queue(self) -> list[Claim] | None:
        """None if every request that waits has its share of the cache already."""
        if self._paused or not self._waiting:
            return self._paused or None
        caches, mean = self.caches.values(), self._lengths.mean
        share = _CACHE_SHARE_OF_A_REQUEST * min(own.size for own in caches)
        for siblings, queue in self._waiting.items():
            tokens = sum(own.requests[siblings] for own in caches) * min(mean, queue[0].limit)
            if tokens < max(share, _REPLY_TOKENS_A_PROMPT_TOKEN * queue[0].prompt):
                return queue
        return None

    def _place(self, claim: Claim, limits: dict[Any, int]) -> bool:
        """On the least loaded server, unless another has its prompt and is not far busier."""
        loads = {}
        for server, limit in limits.items():
            cache = self.caches[server]
            has_sibling = claim.siblings in cache.requests
            if has_sibling or len(cache.requests) < limit:
                has_prompt = has_sibling or server is claim.server
                loads[server] = cache.load / 2 - _PREFIX_WORTH_LOAD if has_prompt else cache.load
        for server in sorted(loads, key=loads.__getitem__):
            cache = self.caches[server]
            # A paused reply goes on as soon as it can, while most of it is still cached.
            if (
                cache.add_if_it_fits_now(claim)
                if claim in self._paused
                else cache.add_if_it_will_fit(claim, _DEVIATIONS)
            ):
                claim.server, self._cache_of[claim] = server, cache
                return True
        return False

    def _dequeue(self, claim: Claim) -> None:
        self._turns.pop(claim).set()
        if claim in self._paused:
            self._paused.remove(claim)
            return
        self._waiting[claim.siblings].remove(claim)
        if not self._waiting[claim.siblings]:
            del self._waiting[claim.siblings]
