"""Calls users' scoring code in threads, each call under a time limit of its own."""

import asyncio
import inspect
import logging
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from rollmill.pipeline.envs.task import Task
from rollmill.pipeline.envs.user_code import describe_failure
from rollmill.pipeline.envs.users_loop import UsersLoop, users_loop
from rollmill.pipeline.event_loop import DaemonThreadPool
from rollmill.pipeline.processes import shutdown

log = logging.getLogger(__name__)

_T = TypeVar("_T")

_MOST_HUNG_TASKS_IN_A_ROW = 8
_TIMEOUTS_LOGGED = 3
_in_this_thread = threading.local()


class UserCodeError(Exception):
    """The message is complete, and fit for a row's `error`."""


@dataclass
class _Call:
    function: Callable[[], Any]
    thread: Future[threading.Thread] = field(default_factory=Future)
    """Set when the call begins."""
    is_over: bool = False
    """It has ended, or been abandoned."""
    returned_before: int = 0
    awaiting: tuple[Coroutine[Any, Any, Any], UsersLoop] | None = None


class UserCalls:
    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._pool = DaemonThreadPool("user code")
        self._lock = threading.Lock()
        self._timeouts = self._returned = 0
        self._hung_tasks: set[str] = set()
        """Those with a call that was begun, and timed out, since any call last returned."""

    async def run(self, function: Callable[[], _T], task: Task, replies: int = 1) -> _T:
        """Raises UserCodeError. The clock starts with the call, not while it awaits a thread."""
        limit_s = self._timeout_s * replies
        while True:
            future = self._pool.submit(self._call, call := _Call(function))
            thread = await asyncio.wrap_future(call.thread)
            try:
                async with asyncio.timeout(limit_s):
                    result: _T = await asyncio.wrap_future(future)
                return result
            except TimeoutError:
                was_held_up = self._leave_a_blocked_loop(call)
                self._abandon(call, thread, None if was_held_up else task)
                if not was_held_up:
                    raise self._timed_out(limit_s) from None

    def _leave_a_blocked_loop(self, call: _Call) -> bool:
        """Whether another call held this one up, as a coroutine that hangs between awaits does."""
        if call.awaiting is None:
            return False
        coroutine, loop = call.awaiting
        state = inspect.getcoroutinestate(coroutine)
        if state == inspect.CORO_RUNNING:
            loop.interrupt()
        # One that has not begun, or has ended unheard, shows the block too.
        if not loop.is_retired and state != inspect.CORO_SUSPENDED:
            loop.is_retired = True
            closing = threading.Timer(self._timeout_s, loop.close)  # when its calls are over
            closing.daemon = True
            closing.start()
        return loop.is_retired and state != inspect.CORO_RUNNING

    def _call(self, call: _Call) -> Any:
        """In a thread of the pool."""
        if not call.thread.set_running_or_notify_cancel():
            return None
        call.returned_before = self._returned
        call.thread.set_result(threading.current_thread())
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
            if failure is None and not call.is_over:
                self._returned += 1
                self._hung_tasks.clear()
            call.is_over = True
        if failure is not None:
            raise UserCodeError(failure)
        return result

    def _abandon(self, call: _Call, thread: threading.Thread, hung: Task | None) -> None:
        with self._lock:
            if call.is_over:
                return
            call.is_over = True
            if hung is not None and call.returned_before == self._returned:
                self._hung_tasks.add(hung.content_hash)
            self._pool.replace(thread)
        shutdown.abandoned_user_code.set()

    def _timed_out(self, limit_s: float) -> UserCodeError:
        self._timeouts += 1
        cause = timeout_message(limit_s)
        if self._timeouts <= _TIMEOUTS_LOGGED:
            log.warning("A reply is stored without a verdict: %s.", cause)
        return UserCodeError(cause)


def timeout_message(seconds: float) -> str:
    return f"scoring timed out after {seconds:g} s (env.score_timeout_s)"


def awaited(value: Any) -> Any:
    """What an `async def` gives, for a caller in a thread. Other values pass through."""
    if not inspect.iscoroutine(value):
        return value
    loop = users_loop()
    if call := getattr(_in_this_thread, "call", None):
        call.awaiting = value, loop
    return loop.run(value)
