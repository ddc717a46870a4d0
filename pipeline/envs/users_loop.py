"""The event loop of users' coroutines: one, so that they may share a client.

It is not the sampler's, since they may block it. It keeps count of who does.
"""

import asyncio
import logging
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Generator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from rollmill.pipeline.event_loop import DaemonThreadPool, EventLoop
from rollmill.pipeline.processes import shutdown

log = logging.getLogger(__name__)

_BLOCKED_S = 1.0
_LONG_STEP_S, _WARN_AFTER_S = 0.2, 3.0
_lock = threading.Lock()
_current: "UsersLoop | None" = None


@dataclass
class LoopUse:
    """That of one call, with the tasks that it starts."""

    name: str
    busy_s: float = 0.0
    given_up_at: float | None = None


current_use: ContextVar[LoopUse | None] = ContextVar("current_use", default=None)


class UsersLoop(EventLoop):
    def __init__(self) -> None:
        super().__init__()
        # A thousand calls of `asyncio.to_thread` must not wait for a few threads.
        self._loop.set_default_executor(DaemonThreadPool("user code", most_threads=sys.maxsize))
        self._loop.set_task_factory(self._timed_task)
        self.is_retired = False
        """New calls go to another loop."""
        self._lock = threading.Lock()
        self._busy_s = 0.0
        self._step: tuple[LoopUse | None, float] | None = None
        """Who runs now, and since when."""
        self._long_steps_s = 0.0

    def clock_of(self, use: LoopUse) -> float:
        """It stands still while other calls have the loop."""
        with self._lock:
            step = self._step
            now = step[1] if step and step[0] is not use else time.monotonic()
            return now - (self._busy_s - use.busy_s)

    def is_running(self, use: LoopUse) -> bool:
        return (step := self._step) is not None and step[0] is use

    def give_up(self, use: LoopUse) -> None:
        """Interrupts the call, if it is blocking the loop."""
        with self._lock:
            use.given_up_at = time.monotonic()
            if self.is_running(use):
                self.interrupt()
                shutdown.abandoned_user_code.set()

    def is_lost(self) -> bool:
        """Whether it is closed, or blocked by a call that even an interrupt did not end."""
        if (step := self._step) is None:
            return self._loop.is_closed()
        use, since = step
        if use is not None and use.given_up_at is not None:
            since = max(since, use.given_up_at)
        elif not self.is_retired:
            return False
        return time.monotonic() - since > _BLOCKED_S

    def timed(self, step: Callable[..., Any], *arguments: Any) -> Any:
        use, began = current_use.get(), time.monotonic()
        try:
            self._step = use, began
            return step(*arguments)
        finally:
            with self._lock:
                self._step, seconds = None, time.monotonic() - began
                self._busy_s += seconds
                if use is not None:
                    use.busy_s += seconds
            if use is not None and seconds > _LONG_STEP_S:
                self._warn_once(use, seconds)

    def _warn_once(self, use: LoopUse, seconds: float) -> None:
        before_s = self._long_steps_s
        self._long_steps_s += seconds
        if before_s < _WARN_AFTER_S <= self._long_steps_s:
            log.warning(
                "%s blocked for %.1f s between two awaits, and all other `async` steps and tools "
                "waited. Make it a plain `def`, or use asyncio.to_thread.",
                *(use.name, seconds),
            )

    def _timed_task(self, loop: Any, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
        return asyncio.Task(_Timed(coroutine, self), loop=loop, **options)


class _Timed(Coroutine[Any, Any, Any]):
    def __init__(self, coroutine: Coroutine[Any, Any, Any], loop: UsersLoop) -> None:
        self._coroutine, self._loop = coroutine, loop

    def send(self, value: Any) -> Any:
        return self._loop.timed(self._coroutine.send, value)

    def throw(self, *error: Any) -> Any:
        return self._loop.timed(self._coroutine.throw, *error)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._coroutine.__await__()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)  # anyio reads the state of a task's coroutine


def users_loop() -> UsersLoop:
    global _current
    with _lock:
        if _current is not None and _current.is_lost():
            _current.is_retired = True
        if _current is None or _current.is_retired:
            _current = UsersLoop()
        return _current
