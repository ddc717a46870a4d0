"""An event loop in a thread of its own.

Connections outlive one stage, and callers stay plain functions: in a Prefect task, in a notebook
whose own loop is running, or in the main thread, where Ctrl-C arrives.
"""

import asyncio
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

_T = TypeVar("_T")


class EventLoop:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="loop", daemon=True)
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

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
