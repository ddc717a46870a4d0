"""Waits for servers that are down. No request is sent meanwhile, and none uses up its tries."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable

from rollmill.pipeline.engines.http.errors import TransientError
from rollmill.pipeline.engines.http.rate_limiter import LONGEST_ASKED_WAIT_S
from rollmill.pipeline.errors import RollmillError

log = logging.getLogger(__name__)

FIRST_PAUSE_S = 0.25
_LONGEST_PAUSE_S = 10
_REMINDER_S = 300
_NAP_S = 1


class Outage:
    """`on_waking` is called every second of a wait, and may raise: a budget of hours runs on."""

    def __init__(self, limit_s: float) -> None:
        self.limit_s = limit_s
        self._began: float | None = None
        self._told_at = self._ended_at = self._worked_at = -math.inf
        self._checking = asyncio.Lock()

    async def wait_out(
        self,
        fault_now: Callable[[], Awaitable[TransientError | None]],
        on_waking: Callable[[], None],
        since: float,
    ) -> bool:
        """Returns once the servers work, and whether they were down at some time after `since`."""
        asked_at = time.monotonic()
        async with self._checking:  # one request checks for all that wait here
            while self._worked_at < asked_at:
                on_waking()
                if (fault := await fault_now()) is None:
                    self.end()
                else:
                    await self.pause(fault, on_waking)
        return self._ended_at > since

    async def wait_if_on(self, on_waking: Callable[[], None]) -> None:
        while self._began is not None and self._checking.locked():
            await nap(FIRST_PAUSE_S, on_waking)

    async def pause(
        self, fault: TransientError, on_waking: Callable[[], None] = lambda: None
    ) -> None:
        now = time.monotonic()
        if self._began is None:
            self._began, self._told_at = now, -math.inf
        lasted_s = now - self._began
        if (left_s := self.limit_s - lasted_s) <= 0:
            raise RollmillError(
                f"Stopped, since the server was down for {_in_words(lasted_s)}, and max_outage_s "
                f"is {self.limit_s:g}: {fault}"
            )
        if now - self._told_at >= _REMINDER_S:
            self._told_at = now
            log.warning("Paused, waiting up to %s for the server: %s", _in_words(left_s), fault)
        asked_s = min(fault.retry_after_s or 0, LONGEST_ASKED_WAIT_S)
        pause_s = max(min(lasted_s / 4, _LONGEST_PAUSE_S), FIRST_PAUSE_S, asked_s)
        await nap(min(pause_s, left_s), on_waking)

    def end(self) -> None:
        self._worked_at = now = time.monotonic()
        if self._began is not None:
            log.info("The server is back after %s; going on.", _in_words(now - self._began))
            self._began, self._ended_at = None, now


async def nap(seconds: float, on_waking: Callable[[], None]) -> None:
    until = time.monotonic() + seconds
    while (left_s := until - time.monotonic()) > 0:
        await asyncio.sleep(min(left_s, _NAP_S))
        on_waking()


def _in_words(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
