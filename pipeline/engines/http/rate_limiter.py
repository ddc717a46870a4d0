"""Rate limits on requests and tokens: the user's per minute, and the provider's own."""

import asyncio
import re
import time
from collections.abc import Mapping

_POLL_S = 0.25  # a correction may end the wait early
_DURATION = re.compile(r"([0-9]{1,15}(?:\.[0-9]+)?)(ms|s|m|h|$)")
_SECONDS = {"ms": 0.001, "s": 1, "": 1, "m": 60, "h": 3600}
_MIN_UNIX_TIME = 10**9

MAX_RETRY_AFTER_S = 600


class RateLimiter:
    """A token bucket of one second, as providers enforce a minute's limit over short spans."""

    def __init__(self, per_minute: float) -> None:
        self._per_second = self._total_per_second = per_minute / 60
        self._balance, self._counted_at = 0.0, time.monotonic()
        self._queue = asyncio.Lock()

    async def wait(self) -> None:
        """Returns when the balance is not negative. The caller must spend before any await."""
        async with self._queue:
            while (owed := -self.spend(0)) > 0:
                await asyncio.sleep(min(owed / self._per_second, _POLL_S))

    def share(self, workers: int) -> None:
        self.spend(0)
        self._per_second = self._total_per_second / workers

    def spend(self, amount: float) -> float:
        """A negative amount corrects an estimate. Returns the balance."""
        now = time.monotonic()
        earned, self._counted_at = (now - self._counted_at) * self._per_second, now
        saved = min(self._balance + earned, self._per_second)
        self._balance = min(saved - amount, self._per_second)
        return self._balance


class ProviderQuota:
    """What a provider's `x-ratelimit-*` headers say is left, less what has been sent since."""

    def __init__(self) -> None:
        self._left: dict[str, float] = {}
        self._resets_at: dict[str, float] = {}
        self._as_of = 0.0

    def read(self, headers: Mapping[str, str], as_of: float, *, refused: bool) -> None:
        """The headers tell of the moment at which their request was admitted, or refused."""
        if as_of < self._as_of:
            return
        for unit in ("requests", "tokens"):
            if (reset := headers.get(f"x-ratelimit-reset-{unit}")) is None:
                continue
            left = headers.get(f"x-ratelimit-remaining-{unit}", "0" if refused else "")
            if re.fullmatch(r"[0-9]{1,18}", left):
                wait_s = sum(float(n) * _SECONDS[suffix] for n, suffix in _DURATION.findall(reset))
                if wait_s > _MIN_UNIX_TIME:  # some state the moment, and not the wait
                    wait_s -= time.time() - (time.monotonic() - as_of)
                self._left[unit], self._as_of = int(left), as_of
                self._resets_at[unit] = as_of + min(wait_s, MAX_RETRY_AFTER_S)

    def take(self, tokens: float) -> float:
        """Counts one request and returns 0, or returns the seconds until it can be admitted."""
        if not self._left:
            return 0
        needed = {"requests": 1, "tokens": tokens}
        lacking = [
            self._resets_at[unit] for unit, left in self._left.items() if left < needed[unit]
        ]
        if (wait_s := max(lacking, default=0) - time.monotonic()) > 0:
            return wait_s
        for unit in self._left:
            self._left[unit] -= needed[unit]
        return 0
