"""What our replies take of one server's KV cache, now and as they grow."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollmill.pipeline.engines.lengths import Floats, ReplyLengths, Siblings

# The numbers of further tokens at which the use is forecast.
_HORIZONS = np.array([0, *(256 * 2 ** (step / 2) for step in range(19))])
_FORECASTS_A_SEGMENT = 8
_SEGMENT_SHARE = 0.8  # not all replies come to the end of a segment at once
_LEAST_ROOM = 0.1  # of a cache that other clients fill
_EMA_WEIGHT = 0.25
_UNCERTAIN_SHARE = 0.1  # of our own tokens: those between two requests count as free there


@dataclass(eq=False)
class Claim:
    """One reply's."""

    siblings: Siblings
    prompt: int
    limit: int
    segment: int
    """The tokens that it samples before we hear of it again, as far as they are allowed for."""
    sampled: int = 0
    has_stopped: bool = False
    """By itself, and not at its limit."""
    server: Any = None
    """The one that it is admitted to, or else that has its tokens."""
    is_held: bool = False
    """Its request waits on our side, as for a sleeping server, a rate limit or a retry."""

    @property
    def length(self) -> float:
        """Half-way through its segment."""
        return min(self.sampled + self.segment / 2, self.limit)


@contextmanager
def held(claims: Sequence[Claim], *, is_held: bool = True) -> Iterator[None]:
    """Afterwards they are the opposite."""
    for claim in claims:
        claim.is_held = is_held
    try:
        yield
    finally:
        for claim in claims:
            claim.is_held = not is_held


class CacheUse:
    def __init__(self, size: float, lengths: ReplyLengths) -> None:
        self.size, self._lengths = size, lengths
        self.requests = Counter[Siblings]()
        self._claims: dict[Claim, None] = {}
        self._at_limits = 0  # what they would take if none stopped
        # In use beyond our replies' tokens. Shared prefixes and sliding windows make it negative.
        self._others = 0.0
        self._forecast: Floats | None = None  # at each horizon, the mean use and its variance
        self._segments_since_forecast = 0

    @property
    def load(self) -> float:
        return self._at_limits / self._room

    def observe(self, used: float, *, has_queue: bool) -> None:
        """The server's own count of the tokens in use."""
        sent = [own for own in self._claims if not own.is_held]
        if self._claims and not sent:
            return
        ours = sum(own.length + self._prompt_share(own) for own in sent)
        others = used - ours
        if others < 0:
            others = min(0, others + _UNCERTAIN_SHARE * ours)
        if has_queue:  # what waits there may be ours, and is not in use yet
            others = max(others, min(0, self._others))
        self._others += _EMA_WEIGHT * (others - self._others)

    def add(self, claim: Claim) -> None:
        self._claims[claim] = None
        self.requests[claim.siblings] += 1
        self._at_limits += claim.prompt + claim.limit
        self._forecast = None

    def remove(self, claim: Claim) -> None:
        del self._claims[claim]
        self.requests[claim.siblings] -= 1
        if not self.requests[claim.siblings]:
            del self.requests[claim.siblings]
        self._at_limits -= claim.prompt + claim.limit
        self._forecast = None

    def note_segment(self) -> bool:
        """Whether the forecast is now out of date."""
        self._segments_since_forecast += 1
        if self._segments_since_forecast * _FORECASTS_A_SEGMENT >= len(self._claims):
            self._forecast = None
        return self._forecast is None

    def is_full(self) -> bool:
        """Whether it would be, before each reply has ended its segment."""
        if len(self._claims) < 2 or self._at_limits <= self._room:
            return False
        return self._after(_SEGMENT_SHARE) > self._room

    def add_if_it_fits_now(self, claim: Claim) -> bool:
        needed = claim.prompt + claim.sampled + 2 * claim.segment
        if fits := not self._claims or self._after(1) + needed <= self._room:
            self.add(claim)
        return fits

    def add_if_it_will_fit(self, claim: Claim, deviations: float) -> bool:
        """Unless the use may then exceed the room, within so many standard deviations."""
        forecast = None
        if self._claims and self._at_limits + claim.prompt + claim.limit > self._room:
            if self._forecast is None:
                claims, self._segments_since_forecast = list(self._claims), 0
                self._forecast = self._use_of(claims, list(map(self._prompt_share, claims)))
            prompt = 0 if claim.siblings in self.requests else claim.prompt
            forecast = self._forecast + self._use_of([claim], [prompt])
            if (forecast[0] + deviations * np.sqrt(forecast[1])).max() > self._room:
                return False
        self.add(claim)
        self._forecast = forecast
        return True

    @property
    def _room(self) -> float:
        return max(self.size - self._others, _LEAST_ROOM * self.size)

    def _prompt_share(self, claim: Claim) -> float:
        return claim.prompt / self.requests[claim.siblings]

    def _after(self, segments: float) -> float:
        return sum(
            min(own.sampled + segments * own.segment, own.limit) + self._prompt_share(own)
            for own in self._claims
        )

    def _use_of(self, claims: list[Claim], prompts: Sequence[float]) -> Floats:
        """All running replies grow by a token a step, so a horizon is one moment for them all."""
        lengths, limits, segments = np.array([(c.length, c.limit, c.segment) for c in claims]).T
        left = (limits - lengths)[:, None]
        more = np.minimum(_HORIZONS, left)
        chances = self._lengths.chances([own.siblings for own in claims], lengths, more)
        # One that reaches its limit between two horizons still counts at the later one.
        chances *= np.append(-1, _HORIZONS[:-1]) < left
        sizes = (lengths + prompts + (_SEGMENT_SHARE - 0.5) * segments)[:, None] + more
        return np.array([(chances * sizes).sum(0), (chances * (1 - chances) * sizes**2).sum(0)])
