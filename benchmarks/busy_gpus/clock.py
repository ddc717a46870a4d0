"""Compressed time that does not magnify the driver's own work.

The clock is the process's CPU time, plus the waits that were skipped. A wait is skipped only while
no thread has anything to do. So a millisecond of work costs one simulated millisecond at any
speed-up, and other programs on the machine cost nothing.
"""

import asyncio
import selectors
import sys
import threading
import time

_REAL_TIME = time.monotonic
_SHORTEST_WAIT_S = 0.001  # of epoll
_LONGEST_SKIP_S = 0.1
_WAITING = {"wait", "_wait_for_tstate_lock", "select", "_worker", "_next_call"}
_BLOCKED_AFTER_S = 1


class CompressedClock(selectors.DefaultSelector):
    def __init__(self, speedup):
        super().__init__()
        self.speedup, self.loop = speedup, None
        self._skipped, self._owed = _REAL_TIME(), 0.0
        self._since = {}
        self._own_cpu_s = self._latest = 0.0

    def install(self):
        """For the rest of this process. The first event loop to be made moves the clock."""
        plain = asyncio.new_event_loop

        def new_event_loop():
            asyncio.new_event_loop, self.loop = plain, asyncio.SelectorEventLoop(self)
            return self.loop

        asyncio.new_event_loop, time.monotonic = new_event_loop, self.now

    def now(self):
        self._latest = max(self._latest, self.cpu_seconds() + self._skipped)
        return self._latest

    def cpu_seconds(self):
        """Without the clock's own polling, which takes longer on a busy machine."""
        return time.process_time() - self._own_cpu_s

    def run(self, coroutine):
        """From another thread."""
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()

    def select(self, timeout=None):
        if (events := super().select(0)) or timeout == 0:
            return events
        started = time.thread_time()
        events = self._wait_or_skip(timeout)
        self._own_cpu_s += time.thread_time() - started
        return events

    def _wait_or_skip(self, timeout):
        if timeout is None or self._other_threads_work():
            return super().select(_SHORTEST_WAIT_S)
        skip = min(timeout, _LONGEST_SKIP_S)
        # The real wait lets a thread that was just woken begin.
        self._owed += skip / self.speedup
        if self._owed >= _SHORTEST_WAIT_S:
            wait, self._owed = self._owed, 0.0
            if events := super().select(wait):
                return events
        self._skipped += skip
        return []

    def _other_threads_work(self):
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        places = [(id(f), f.f_lasti) for f in frames.values() if f.f_code.co_name not in _WAITING]
        now = _REAL_TIME()
        self._since = {place: self._since.get(place, now) for place in places}
        # One that stays in one place is waiting for a lock or a pipe.
        return any(now - since < _BLOCKED_AFTER_S for since in self._since.values())
