"""Keeps requests, or tokens, under so many a minute."""

import asyncio
import time

_LONGEST_NAP_S = 0.25  # a correction may end the wait early


class Pace:
    """Spread evenly, since providers enforce a minute's limit over much shorter spans."""

    def __init__(self, per_minute: float) -> None:
        self._per_second = self._whole_per_second = per_minute / 60
        self._balance, self._counted_at = 0.0, time.monotonic()
        self._queue = asyncio.Lock()

    async def wait(self) -> None:
        """Returns when nothing is owed. The caller then spends before it awaits anything."""
        async with self._queue:
            while (owed := -self.spend(0)) > 0:
                await asyncio.sleep(min(owed / self._per_second, _LONGEST_NAP_S))

    def share(self, among: int) -> None:
        self.spend(0)
        self._per_second = self._whole_per_second / among

    def spend(self, amount: float) -> float:
        """A negative amount corrects an estimate. Returns the balance."""
        now = time.monotonic()
        earned, self._counted_at = (now - self._counted_at) * self._per_second, now
        saved = min(self._balance + earned, self._per_second)
        self._balance = min(saved - amount, self._per_second)
        return self._balance
