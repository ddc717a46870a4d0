"""Calls an episode's steps and tools, so that one which blocks holds up no other.

A plain function runs in a thread. A coroutine runs on the loop that all users' code shares.
"""

import asyncio
import dis
import inspect
import math
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context, ContextVar
from functools import lru_cache, partial
from types import CodeType
from typing import Any

from rollmill.pipeline.envs.users_loop import LoopUse, UsersLoop, current_use, users_loop
from rollmill.pipeline.event_loop import DaemonThreadPool, interrupt
from rollmill.pipeline.processes import shutdown

_GRACE_S = 1.0
"""For a call to end once it is stopped."""
# Code that names one of these may need the loop, though it never awaits.
_LOOP_NAMES = {
    *("asyncio", "create_task", "ensure_future", "get_event_loop", "get_running_loop"),
    *("cancel", "put_nowait", "set_result", "set_exception", "ClientSession"),
}
_any_thread = DaemonThreadPool("episode", most_threads=sys.maxsize)


class CallTimeoutError(Exception):
    """Unlike TimeoutError, never the called code's own."""


class HeldUpError(Exception):
    """Another call's fault, which says nothing about this one."""


async def call_user_code(function: Callable[..., Any], *args: Any, timeout_s: float | None) -> Any:
    """What it returns, awaited, or what it raises. Raises CallTimeoutError after `timeout_s`.

    What is no Exception, as from `sys.exit`, arrives as a RuntimeError.
    """
    return await UserCall(partial(function, *args), timeout_s).run()


class ModelWaits:
    """The time in which an episode waits for another model, which counts against no limit."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open, self._since, self._seconds = 0, 0.0, 0.0

    def seconds(self, change: int = 0) -> float:
        with self._lock:
            now = time.monotonic()
            self._seconds += (now - self._since) * (self._open > 0)
            self._open, self._since = self._open + change, now
            return self._seconds

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self.seconds(+1)
        try:
            yield
        finally:
            self.seconds(-1)


class _EpisodeThread:
    def __init__(self) -> None:
        self.waits = ModelWaits()
        self.turn = asyncio.Lock()
        self.pool = self.new_pool()
        self.last: _Attempt | None = None

    @staticmethod
    def new_pool() -> DaemonThreadPool:
        return DaemonThreadPool("episode", most_threads=1, idle_s=None)


_episode_thread: ContextVar[_EpisodeThread | None] = ContextVar("episode_thread", default=None)


@contextmanager
def episode_thread() -> Iterator[ModelWaits]:
    """The calls within share one thread, since an object may be bound to it, as sqlite3's are."""
    token = _episode_thread.set(thread := _EpisodeThread())
    try:
        yield thread.waits
    finally:
        thread.pool.shutdown()
        _episode_thread.reset(token)


class UserCall:
    def __init__(
        self, function: Callable[[], Any], timeout_s: float | None, *, on_any_thread: bool = False
    ) -> None:
        self._function = function
        self._timeout_s = math.inf if timeout_s is None else timeout_s
        thread = _episode_thread.get()
        self._thread = None if on_any_thread else thread
        self._waits = thread.waits if thread else ModelWaits()
        self.seconds = 0.0
        """That it ran, without the time in which other calls or a model kept it waiting."""

    async def run(self) -> Any:
        if inspect.iscoroutinefunction(self._function):
            value = self._function()
        else:
            value = await self._in_thread(self._function)
        if not inspect.iscoroutine(value):
            return value
        if value.cr_frame and value.cr_frame.f_globals.get("__name__", "").startswith("rollmill."):
            return await self._here(value)
        if _needs_a_loop(value.cr_code):
            return await self._on_users_loop(value)
        return await self._in_thread(partial(_run_through, value))

    async def _here(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """Our own coroutines never block, and keep their own limits."""
        began = time.monotonic() - self._waits.seconds()
        try:
            return await coroutine
        finally:
            self.seconds += max(0.0, time.monotonic() - self._waits.seconds() - began)

    async def _in_thread(self, function: Callable[[], Any]) -> Any:
        attempt = _InThread(function)
        if (own := self._thread) is None:
            attempt.start_in(_any_thread)
            return await self._result(attempt)
        async with own.turn:
            if own.last is not None and not await own.last.wait(_GRACE_S):
                own.pool.shutdown()  # a call that was stopped still hangs in its thread
                own.pool = own.new_pool()
            own.last = attempt
            attempt.start_in(own.pool)
            return await self._result(attempt)

    async def _on_users_loop(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        while True:
            attempt = _OnLoop(coroutine, users_loop())
            try:
                return await self._result(attempt)
            except HeldUpError:
                if attempt.has_begun:  # to run it again might do its work twice
                    raise

    async def _result(self, attempt: "_Attempt") -> Any:
        left_s, waited_s = self._timeout_s - self.seconds, self._waits.seconds()

        def ran_s() -> float:
            return max(0.0, attempt.seconds() - (self._waits.seconds() - waited_s))

        try:
            while not await attempt.wait(min(left_s - ran_s(), _GRACE_S)):
                attempt.check()
                if ran_s() >= left_s:
                    raise CallTimeoutError
        except BaseException:
            attempt.stop()
            raise
        finally:
            self.seconds += ran_s()
        return attempt.result()


class _Wakeups:
    """Wakes a loop once for all calls that end together, since each waking gives up the GIL."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._callbacks: deque[Callable[[], None]] = deque()
        self._is_due = False

    def add(self, callback: Callable[[], None]) -> None:
        self._callbacks.append(callback)
        if not self._is_due:
            self._is_due = True
            with suppress(RuntimeError):  # the run is over, and its loop closed
                self._loop.call_soon_threadsafe(self._run)

    def _run(self) -> None:
        self._is_due = False
        while self._callbacks:
            self._callbacks.popleft()()


_wakeups_of = lru_cache(4)(_Wakeups)


class _Attempt:
    """A call in another thread, as the caller's loop sees it."""

    def __init__(self) -> None:
        self._callers_loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None
        self._lock = threading.Lock()
        self._began: float | None = None
        self._outcome: tuple[Any, BaseException | None, float] | None = None
        self._is_stopped = False

    @property
    def has_begun(self) -> bool:
        return self._began is not None

    def seconds(self) -> float:
        if self._outcome is not None:
            return self._outcome[2]
        return 0.0 if self._began is None else max(0.0, self._clock() - self._began)

    async def wait(self, seconds: float) -> bool:
        """Whether it has ended."""
        if self._outcome is None:
            self._waiter = self._callers_loop.create_future()
            timer = self._callers_loop.call_later(max(seconds, 0.01), self._wake)
            try:
                await self._waiter
            finally:
                timer.cancel()
        return self._outcome is not None

    def result(self) -> Any:
        assert self._outcome is not None
        value, error, _ = self._outcome
        if error is None:
            return value
        if isinstance(error, Exception) and not isinstance(error, StopIteration):
            raise error
        # These would end the caller's loop, or pass for its own cancellation.
        raise RuntimeError(f"it raised {error!r}").with_traceback(error.__traceback__)

    def check(self) -> None:
        """Raises HeldUpError if it can never go on."""

    def stop(self) -> None:
        raise NotImplementedError

    def _clock(self) -> float:
        return time.monotonic()

    def _begin(self) -> bool:
        with self._lock:
            if not self._is_stopped:
                self._began = self._clock()
            return self.has_begun

    def _end(self, value: Any, error: BaseException | None) -> None:
        self._outcome = value, error, self.seconds()
        _wakeups_of(self._callers_loop).add(self._wake)

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


class _InThread(_Attempt):
    def __init__(self, function: Callable[[], Any]) -> None:
        super().__init__()
        self._function = function
        self._running_in: threading.Thread | None = None

    def start_in(self, pool: DaemonThreadPool) -> None:
        try:
            pool.submit(self._work)
        except RuntimeError as error:  # the system's limit on threads
            self.stop()
            raise HeldUpError(str(error)) from None

    def _work(self) -> None:
        value = error = None
        try:
            try:
                self._running_in = threading.current_thread()
                value = self._function() if self._begin() else None
            finally:
                with self._lock:  # so that an interrupt arrives here at the latest
                    self._running_in = None
        except BaseException as raised:
            error = raised
        self._end(value, error)

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
            if self.has_begun and self._running_in is not None:
                interrupt(self._running_in)
                shutdown.abandoned_user_code.set()


class _OnLoop(_Attempt):
    def __init__(self, coroutine: Coroutine[Any, Any, Any], loop: UsersLoop) -> None:
        super().__init__()
        self._coroutine, self._loop = coroutine, loop
        self._use = LoopUse(getattr(coroutine, "__qualname__", "A coroutine"))
        self._task: asyncio.Task[None] | None = None
        context = Context()
        context.run(current_use.set, self._use)
        loop.call_soon(self._start, context)

    def check(self) -> None:
        if self._loop.is_lost() and not self._loop.is_running(self._use):
            raise HeldUpError(
                "another `async def` blocked the loop that they share, and never returned: "
                "make it a plain `def`"
            )

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
        if self._task is not None:
            self._loop.call_soon(self._task.cancel)
            self._loop.give_up(self._use)

    def _clock(self) -> float:
        return self._loop.clock_of(self._use)

    def _start(self) -> None:
        self._task = asyncio.get_running_loop().create_task(self._work())

    async def _work(self) -> None:
        try:
            if self._begin():
                self._end(await self._coroutine, None)
        except BaseException as error:
            self._end(None, error)


@lru_cache(1024)
def _needs_a_loop(code: CodeType) -> bool:
    """An `async def` that never awaits is a plain function, and likely one that blocks."""
    awaits = any(step.opname == "YIELD_VALUE" for step in dis.get_instructions(code))
    return awaits or not _LOOP_NAMES.isdisjoint(code.co_names)


def _run_through(coroutine: Coroutine[Any, Any, Any]) -> Any:
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
