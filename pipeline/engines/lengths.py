"""How long replies will be, from those seen so far, the unfinished ones included."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_BIN_TOKENS = 256
_PRIOR_TOKENS = 16 * _BIN_TOKENS  # in each bin, as if so many were seen at the rate of all bins
_REMEMBERED_REPLIES = 2000  # lengths change as the policy learns


class ReplyLengths:
    """A survival model: at each length, the replies that stopped for each token sampled there."""

    def __init__(self) -> None:
        self._stops, self._tokens, self._asked = [0.0], [0.0], [0.0]
        self._stopped = 0.0

    def asked(self, start: int, end: int, count: int) -> None:
        """Tokens in flight count as sampled, or the quick replies alone would set the rate."""
        self._add(self._asked, start, end, count)

    def sampled(self, start: int, end: int, *, has_stopped: bool) -> None:
        self._add(self._tokens, start, end, 1)
        if has_stopped:
            self._stops[(end - 1) // _BIN_TOKENS] += 1
            self._stopped += 1
        if self._stopped >= _REMEMBERED_REPLIES:
            self._stopped /= 2
            self._stops = [own / 2 for own in self._stops]
            self._tokens = [own / 2 for own in self._tokens]

    def chances(self, lengths: Floats, more: Floats) -> Floats:
        """That a reply of each length goes on for each number of tokens in its row of `more`."""
        tokens = np.add(self._tokens, self._asked)
        overall = self._stopped / max(1.0, tokens.sum())
        rates = np.add(self._stops, overall * _PRIOR_TOKENS) / (tokens + _PRIOR_TOKENS)
        later = lengths[:, None] + more
        edges = _BIN_TOKENS * np.arange(len(rates) + 2.0)
        edges[-1] += later.max()
        hazard = np.cumsum([0, *np.append(rates, overall) * np.diff(edges)])
        so_far = np.interp(lengths, edges, hazard)[:, None]
        chances: Floats = np.exp(so_far - np.interp(later, edges, hazard))
        return chances

    def _add(self, bins: list[float], start: int, end: int, count: int) -> None:
        last = (end - 1) // _BIN_TOKENS
        if (lacking := last + 1 - len(bins)) > 0:
            for own in (self._stops, self._tokens, self._asked):
                own += [0.0] * lacking
        for number in range(start // _BIN_TOKENS, last + 1):
            low = number * _BIN_TOKENS
            bins[number] += count * (min(end, low + _BIN_TOKENS) - max(start, low))
