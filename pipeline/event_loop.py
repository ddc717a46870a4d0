"""An event loop in a thread of its own.

Connections outlive one stage, and callers stay plain functions: in a Prefect task, in a notebook
whose own loop is running, or in the main thread, where Ctrl-C arrives.
"""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

_T = TypeVar("_T")
THREADS = min(32, (os.cpu_count() or 1) + 4)  # asyncio's own choice


class _DaemonThreads(ThreadPoolExecutor):
    """Python waits for a plain pool's threads at exit, and a user's scorer may never return."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._started = 0

    def submit(self, call: Callable[..., _T], /, *arguments: Any, **options: Any) -> Future[_T]:
        future: Future[_T] = Future()
        self._calls.put(partial(_settle, future, partial(call, *arguments, **options)))
        if self._started < THREADS:
            self._started += 1
            threading.Thread(target=self._work, name="scorer", daemon=True).start()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for _ in range(self._started):
            self._calls.put(None)

    def _work(self) -> None:
        while call := self._calls.get():
            call()
            del call  # and with it the reply that it scored


def _settle(future: Future[_T], call: Callable[[], _T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)


class EventLoop:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(_DaemonThreads())
        self._thread = threading.Thread(target=self._run_forever, name="loop", daemon=True)
        self._thread.start()

    def run(self, work: Coroutine[Any, Any, _T]) -> _T:
        """If the caller is interrupted, the work is cancelled and has ended when this raises."""
        ended = threading.Event()

        async def watched() -> _T:
            try:
                return await work
            finally:
                ended.set()

        future = asyncio.run_coroutine_threadsafe(watched(), self._loop)
        try:
            while not ended.wait(0.2):  # a signal that another thread took is only seen on waking
                pass
            return future.result()
        except BaseException:
            future.cancel()
            ended.wait(10)
            raise

    @property
    def thread_id(self) -> int:
        assert self._thread.ident is not None
        return self._thread.ident

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _run_forever(self) -> None:
        """`sys.exit` in a coroutine leaves the loop, and its caller would wait for ever."""
        while True:
            with suppress(SystemExit):
                self._loop.run_forever()
                return
