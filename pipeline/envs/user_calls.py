"""Calls users' scoring code in threads, each call under a time limit of its own."""

import asyncio
import ctypes
import inspect
import logging
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from rollmill.pipeline.envs.task import Task
from rollmill.pipeline.envs.user_code import describe_failure
from rollmill.pipeline.event_loop import THREADS, EventLoop
from rollmill.pipeline.processes import shutdown

log = logging.getLogger(__name__)

_T = TypeVar("_T")

_IDLE_S = 5
_MOST_HUNG_TASKS_IN_A_ROW = 8
_TIMEOUTS_LOGGED = 3
_loop_lock = threading.Lock()
_in_this_thread = threading.local()


class UserCodeError(Exception):
    """The message is complete, and fit for a row's `error`."""


@dataclass
class _Call:
    function: Callable[[], Any]
    thread: Future[int] = field(default_factory=Future)
    result: Future[Any] = field(default_factory=Future)
    abandoned: bool = False
    returned_before: int = 0
    awaiting: tuple[Coroutine[Any, Any, Any], EventLoop] | None = None


class UserCalls:
    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._waiting: SimpleQueue[_Call] = SimpleQueue()
        self._lock = threading.Lock()
        self._threads = self._timeouts = self._returned = 0
        self._hung_tasks: set[str] = set()
        """Those with a call that was begun, and timed out, since any call last returned."""

    async def run(self, function: Callable[[], _T], task: Task) -> _T:
        """Raises UserCodeError. The clock starts with the call, not while it awaits a thread."""
        while True:
            self._waiting.put(call := _Call(function))
            self._add_thread()
            thread = await asyncio.wrap_future(call.thread)
            try:
                async with asyncio.timeout(self._timeout_s):
                    result: _T = await asyncio.wrap_future(call.result)
                return result
            except TimeoutError:
                was_held_up = self._leave_a_blocked_loop(call)
                self._abandon(call, thread, None if was_held_up else task)
                if not was_held_up:
                    raise self._timed_out() from None

    def _leave_a_blocked_loop(self, call: _Call) -> bool:
        """Whether another call held this one up, as a coroutine that hangs between awaits does."""
        if call.awaiting is None:
            return False
        coroutine, loop = call.awaiting
        state = inspect.getcoroutinestate(coroutine)
        if state == inspect.CORO_RUNNING:
            _interrupt(loop.thread_id)
        with _loop_lock:
            # One that has not begun, or has ended unheard, shows the block too.
            if _users_loop() is loop and state != inspect.CORO_SUSPENDED:
                _users_loop.cache_clear()
                closing = threading.Timer(self._timeout_s, loop.close)  # when its calls are over
                closing.daemon = True
                closing.start()
            return _users_loop() is not loop and state != inspect.CORO_RUNNING

    def _add_thread(self) -> None:
        with self._lock:
            if self._threads < THREADS:
                self._threads += 1
                threading.Thread(target=self._work, name="user code", daemon=True).start()

    def _work(self) -> None:
        with suppress(SystemExit):
            while (call := self._next_call()) and self._settle(call):
                del call  # and with it the reply that it scored

    def _next_call(self) -> _Call | None:
        with suppress(Empty):
            return self._waiting.get(timeout=_IDLE_S)
        with self._lock:
            try:
                return self._waiting.get_nowait()
            except Empty:
                self._threads -= 1
                return None

    def _settle(self, call: _Call) -> bool:
        """Returns whether this thread is still wanted."""
        if not call.thread.set_running_or_notify_cancel():
            return True
        call.result.set_running_or_notify_cancel()
        call.returned_before = self._returned
        call.thread.set_result(threading.get_ident())
        _in_this_thread.call = call
        result = failure = None
        if len(self._hung_tasks) >= _MOST_HUNG_TASKS_IN_A_ROW:
            failure = f"not tried, as for task after task {timeout_message(self._timeout_s)}"
        else:
            try:
                result = awaited(call.function())
            except BaseException as error:  # `sys.exit` too
                failure = describe_failure(error)
        del _in_this_thread.call
        with self._lock:
            if call.abandoned:
                return False
            if failure is None:
                self._returned += 1
                self._hung_tasks.clear()
                call.result.set_result(result)
            else:
                call.result.set_exception(UserCodeError(failure))
        return True

    def _abandon(self, call: _Call, thread: int, hung: Task | None) -> None:
        with self._lock:
            if call.result.done():
                return
            call.abandoned = True
            self._threads -= 1
            if hung is not None and call.returned_before == self._returned:
                self._hung_tasks.add(hung.content_hash)
            _interrupt(thread)
        shutdown.abandoned_user_code.set()
        self._add_thread()

    def _timed_out(self) -> UserCodeError:
        self._timeouts += 1
        cause = timeout_message(self._timeout_s)
        if self._timeouts <= _TIMEOUTS_LOGGED:
            log.warning("A reply is stored without a verdict: %s.", cause)
        return UserCodeError(cause)


def _interrupt(thread: int) -> None:
    """A loop without end would keep its share of the interpreter for the rest of the run."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(SystemExit))


def timeout_message(seconds: float) -> str:
    return f"scoring timed out after {seconds:g} s (env.score_timeout_s)"


def awaited(value: Any) -> Any:
    """What an `async def` gives, for a caller in a thread. Other values pass through."""
    if not inspect.iscoroutine(value):
        return value
    with _loop_lock:
        loop = _users_loop()
    if call := getattr(_in_this_thread, "call", None):
        call.awaiting = value, loop
    return loop.run(value)


@cache
def _users_loop() -> EventLoop:
    """One for all calls, which may share a client; and not the sampler's, which they may block."""
    return EventLoop()
