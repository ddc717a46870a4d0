"""An event loop in a thread of its own, and the pool of threads for calls that block.

Connections outlive one stage, and callers stay plain functions: in a Prefect task, in a notebook
whose own loop is running, or in the main thread, where Ctrl-C arrives.
"""

import asyncio
import ctypes
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

_T = TypeVar("_T")
_MOST_THREADS = min(32, (os.cpu_count() or 1) + 4)  # asyncio's own choice
_IDLE_S = 5


class EventLoop:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(DaemonThreadPool("scorer"))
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

        future = self.submit(watched())
        try:
            while not ended.wait(0.2):  # a signal that another thread took is only seen on waking
                pass
            return future.result()
        except BaseException:
            future.cancel()
            ended.wait(10)
            raise

    def submit(self, work: Coroutine[Any, Any, _T]) -> Future[_T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def call_soon(self, callback: Callable[[], object], context: Context | None = None) -> None:
        with suppress(RuntimeError):  # it is closed
            self._loop.call_soon_threadsafe(callback, context=context)

    def interrupt(self) -> None:
        """Ends a coroutine that blocks the loop."""
        interrupt(self._thread)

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


class DaemonThreadPool(ThreadPoolExecutor):
    """Python waits for a plain pool's threads at exit, and a user's scorer may never return."""

    def __init__(
        self, name: str, most_threads: int = _MOST_THREADS, idle_s: float | None = _IDLE_S
    ) -> None:
        self._name, self._most_threads, self._idle_s = name, most_threads, idle_s
        self._unfinished: set[Future[Any]] = set()
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._workers: set[threading.Thread] = set()
        self._lock = threading.Lock()

    def submit(self, call: Callable[..., _T], /, *arguments: Any, **options: Any) -> Future[_T]:
        future: Future[_T] = Future()
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        self._calls.put(partial(_settle, future, partial(call, *arguments, **options)))
        self._add_worker()
        return future

    def replace(self, worker: threading.Thread) -> None:
        """Interrupts a thread whose call hangs, and starts another in its place."""
        with self._lock:
            self._workers.remove(worker)
            interrupt(worker)
        self._add_worker()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for _ in range(len(self._workers)):
            self._calls.put(None)

    def _add_worker(self) -> None:
        with self._lock:
            if len(self._workers) < min(self._most_threads, len(self._unfinished)):
                worker = threading.Thread(target=self._work, name=self._name, daemon=True)
                self._workers.add(worker)
                try:
                    worker.start()
                except RuntimeError:
                    self._workers.remove(worker)
                    raise

    def _work(self) -> None:
        with suppress(SystemExit):
            while threading.current_thread() in self._workers and (call := self._next_call()):
                call()
                del call  # and with it the reply that it scored

    def _next_call(self) -> Callable[[], None] | None:
        with suppress(Empty):
            return self._calls.get(timeout=self._idle_s)
        with self._lock:
            try:
                return self._calls.get_nowait()
            except Empty:
                self._workers.remove(threading.current_thread())
                return None


def interrupt(thread: threading.Thread) -> None:
    """A loop without end would keep its share of the interpreter for the rest of the run."""
    assert thread.ident is not None
    ident, error = ctypes.c_ulong(thread.ident), ctypes.py_object(SystemExit)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, error)


def _settle(future: Future[_T], call: Callable[[], _T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
