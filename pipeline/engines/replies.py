"""Samples a request's replies segment by segment, each from the policy of that moment."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from rollmill.pipeline.engines.admission import Admission
from rollmill.pipeline.engines.base import RequestError, SampledSegment, SampleRequest
from rollmill.pipeline.engines.cache_use import Claim
from rollmill.pipeline.engines.lengths import Siblings
from rollmill.pipeline.errors import StoppedShortError
from rollmill.pipeline.hashing import stable_hash
from rollmill.pipeline.models.policy import Policy

_OF_A_WHOLE_REPLY = 256  # the server's own count of its cache tells of the rest

Choice = tuple[list[int], list[float], str, list[tuple[int, float]]]
"""Token ids, their log-probabilities, the finish reason, and any likeliest first tokens."""


@dataclass(eq=False)
class PartialReply:
    index: int
    seed: int
    prompt: list[int]
    claim: Claim
    logprobs_mode: str | None = None
    segments: list[SampledSegment] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    top_logprobs: Sequence[tuple[int, float]] = ()
    error: RequestError | StoppedShortError | None = None

    @cached_property
    def source(self) -> str:
        return stable_hash(self.prompt, self.seed, self.logprobs_mode)[:16]

    @property
    def finish_reason(self) -> str | None:
        return self.segments[-1].finish_reason if self.segments else None

    @property
    def goes_on(self) -> bool:
        return self.finish_reason is None and self.error is None

    def add(self, segment: SampledSegment) -> None:
        self.segments.append(segment)
        self.token_ids += segment.token_ids
        self.claim.sampled = len(self.token_ids)


@dataclass(frozen=True)
class Segmenting:
    """Where a reply's segments end."""

    tokens: int
    block_size: int = 1
    stop_within: Callable[[list[int], list[int]], int | None] = lambda before, new: None
    """How many of the new tokens complete a stop string that began before them."""

    def next_size(self, length: int, left: int) -> int:
        """A reply's last token is not in the cache, and only whole blocks are used again."""
        return min(left, self.tokens + (1 - length - self.tokens) % self.block_size)


@dataclass
class ReplySampler:
    request: SampleRequest
    prompt: list[int]
    limit: int
    """The most tokens in a reply."""
    segmenting: Segmenting | None
    admission: Admission
    sample_segment: Callable[[list[PartialReply], int], Awaitable[tuple[Policy, list[Choice]]]]
    """One request for up to so many more tokens: of one reply, or of neighbours that have none."""
    cached_on: object = None
    """The server that has the prompt."""
    logprobs_mode: str | None = None

    async def run(self) -> list[PartialReply]:
        """A reply that failed has an `error`. It is raised if that is all that there is."""
        self._siblings = Siblings()
        self._replies = replies = [self._resumed(index) for index in range(self.request.count)]
        try:
            await self._complete([own for own in replies if own.goes_on])
        except ExceptionGroup as failures:
            first: BaseException = failures
            while isinstance(first, ExceptionGroup):
                first = first.exceptions[0]
            raise first from first.__cause__
        finally:
            self.admission.release([own.claim for own in replies])
        for error in (own.error for own in replies):
            if isinstance(error, StoppedShortError):
                raise error
        if (error := replies[0].error) and not any(own.segments for own in replies):
            raise error
        return replies

    def _resumed(self, index: int) -> PartialReply:
        size = min(self.limit, self.segmenting.tokens if self.segmenting else _OF_A_WHOLE_REPLY)
        claim = Claim(self._siblings, len(self.prompt), self.limit, size, server=self.cached_on)
        reply = PartialReply(
            index, self.request.seed + index, self.prompt, claim, self.logprobs_mode
        )
        for segment in self.request.begun.get(index, ()):
            if segment.source != reply.source or len(reply.token_ids) >= self.limit:
                break
            reply.add(segment)
        if reply.goes_on and len(reply.token_ids) >= self.limit:  # the context has shrunk since
            reply.segments[-1] = reply.segments[-1]._replace(finish_reason="length")
        return reply

    async def _complete(self, waiting: list[PartialReply]) -> None:
        """Those that are admitted together share their first request."""
        self.admission.ask([own.claim for own in waiting])
        async with asyncio.TaskGroup() as running:
            while waiting:
                await self.admission.admitted(waiting[0].claim)
                pairs = itertools.takewhile(self._share_request, itertools.pairwise(waiting))
                count = 1 + len(list(pairs))
                together, waiting = waiting[:count], waiting[count:]
                if waiting:
                    running.create_task(self._sample_to_end(together))
                else:
                    await self._sample_to_end(together)

    async def _sample_to_end(self, replies: list[PartialReply]) -> None:
        await self._extend(replies)
        if going_on := [own for own in replies if own.goes_on]:
            async with asyncio.TaskGroup() as running:
                for reply in going_on:
                    running.create_task(self._go_on(reply))

    async def _go_on(self, reply: PartialReply) -> None:
        while reply.goes_on:
            self.admission.pause_if_full(reply.claim)
            await self.admission.admitted(reply.claim)
            await self._extend([reply])

    async def _extend(self, replies: list[PartialReply]) -> None:
        done = len(replies[0].token_ids)
        size = self.limit - done
        if self.segmenting:
            size = self.segmenting.next_size(len(self.prompt) + done, size)
        try:
            with self.admission.sampling([own.claim for own in replies], size):
                policy, choices = await self.sample_segment(replies, size)
                for reply, choice in zip(replies, choices, strict=False):
                    self._add(reply, policy, choice, size)
        except (RequestError, StoppedShortError) as error:
            # Not raised yet, so that the other replies' segments in flight still arrive.
            for reply in replies:
                reply.error = error
        else:
            is_last = not any(own.finish_reason is None for own in self._replies)
            # The caller takes `begun` for paid, until it hears what has replaced them.
            if self.request.on_segment and (self.request.begun or not is_last):
                for reply in replies[: len(choices)]:
                    reply.segments[-1] = reply.segments[-1]._replace(source=reply.source)
                    self.request.on_segment(reply.index, reply.segments[-1])
        self.admission.release([own.claim for own in replies if not own.goes_on])

    def _add(self, reply: PartialReply, policy: Policy, choice: Choice, size: int) -> None:
        token_ids, logprobs, reason, top_logprobs = choice
        start = len(reply.token_ids)
        stop = start and self.segmenting and self.segmenting.stop_within(reply.token_ids, token_ids)
        if stop:
            token_ids, logprobs, reason = token_ids[:stop], logprobs[:stop], "stop"
        goes_on = reason == "length" and len(token_ids) == size and start + size < self.limit
        reply.top_logprobs = reply.top_logprobs or top_logprobs
        reply.add(
            SampledSegment(
                *(len(self.prompt), start, token_ids, logprobs, policy.policy_id, policy.version),
                finish_reason=None if goes_on else reason,
            )
        )
        reply.claim.has_stopped = reason == "stop"

    def _share_request(self, pair: tuple[PartialReply, PartialReply]) -> bool:
        first, second = pair
        return (
            not (first.segments or second.segments)
            and second.index == first.index + 1
            and self.admission.is_admitted(second.claim)
            and second.claim.server is first.claim.server
        )
