"""How long replies will be, from those seen so far, the unfinished ones included."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_BIN_TOKENS = 256
_PRIOR_TOKENS = 16 * _BIN_TOKENS  # in each bin, as if so many were seen at the rate of all bins
_PRIOR_STOPS = 1.5
_BEYOND_ANY_REPLY = 1 << 24
_REMEMBERED_REPLIES = 2000  # lengths change as the policy learns


@dataclass(eq=False)
class Siblings:
    """The replies to one prompt. Their lengths are alike, so each tells of the others'."""

    stops: int = 0
    expected_stops: float = 0
    """Had they been like all replies."""


class ReplyLengths:
    """A survival model: at each length, the replies that stopped for each token sampled there."""

    def __init__(self) -> None:
        self._stops, self._tokens, self._asked = [0.0], [0.0], [0.0]
        self._stopped = 0.0

    @property
    def mean(self) -> float:
        return sum(self._tokens) / self._stopped if self._stopped else math.inf

    def asked(self, start: int, end: int, count: int) -> None:
        """Tokens in flight count as sampled, or the quick replies alone would set the rate."""
        self._add(self._asked, start, end, count)

    def sampled(self, siblings: Siblings, start: int, end: int, *, has_stopped: bool) -> None:
        self._add(self._tokens, start, end, 1)
        siblings.stops += has_stopped
        siblings.expected_stops += np.diff(np.interp([start, end], *self._hazard())).item()
        if has_stopped:
            self._stops[(end - 1) // _BIN_TOKENS] += 1
            self._stopped += 1
        if self._stopped >= _REMEMBERED_REPLIES:
            self._stopped /= 2
            self._stops = [own / 2 for own in self._stops]
            self._tokens = [own / 2 for own in self._tokens]

    def chances(self, siblings: Sequence[Siblings], lengths: Floats, more: Floats) -> Floats:
        """That a reply of each length goes on for each number of tokens in its row of `more`."""
        edges, hazard = self._hazard()
        so_far = np.interp(lengths, edges, hazard)
        stops, expected = np.array([(own.stops, own.expected_stops) for own in siblings]).T
        # A reply's own tokens are already in its length.
        factors = (stops + _PRIOR_STOPS) / (np.maximum(expected - so_far, 0) + _PRIOR_STOPS)
        to_come = np.interp(lengths[:, None] + more, edges, hazard) - so_far[:, None]
        chances: Floats = np.exp(-factors[:, None] * to_come)
        return chances

    def _hazard(self) -> tuple[Floats, Floats]:
        """Lengths, and the cumulative hazard at each."""
        tokens = np.add(self._tokens, self._asked)
        overall = self._stopped / max(1.0, tokens.sum())
        rates = np.add(self._stops, overall * _PRIOR_TOKENS) / (tokens + _PRIOR_TOKENS)
        edges = np.append(_BIN_TOKENS * np.arange(len(rates) + 1.0), _BEYOND_ANY_REPLY)
        return edges, np.append(0, np.cumsum(np.append(rates, overall) * np.diff(edges)))

    def _add(self, bins: list[float], start: int, end: int, count: int) -> None:
        last = (end - 1) // _BIN_TOKENS
        if (lacking := last + 1 - len(bins)) > 0:
            for own in (self._stops, self._tokens, self._asked):
                own += [0.0] * lacking
        for number in range(start // _BIN_TOKENS, last + 1):
            low = number * _BIN_TOKENS
            bins[number] += count * (min(end, low + _BIN_TOKENS) - max(start, low))
