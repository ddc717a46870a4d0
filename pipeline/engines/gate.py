"""Lets a change wait for the requests in flight, while new ones wait for the change."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Gate:
    def __init__(self) -> None:
        self._inside = self._closers = 0
        self._open, self._empty = asyncio.Event(), asyncio.Event()
        self._open.set()
        self._empty.set()

    @asynccontextmanager
    async def passing(self) -> AsyncIterator[None]:
        """Around a request. It does not yield to the loop if the gate is open."""
        while self._closers:
            await self._open.wait()
        self._inside += 1
        self._empty.clear()
        try:
            yield
        finally:
            self._inside -= 1
            if not self._inside:
                self._empty.set()

    @asynccontextmanager
    async def closed(self) -> AsyncIterator[None]:
        """No request is in flight inside this. It may be nested."""
        self._closers += 1
        self._open.clear()
        try:
            await self._empty.wait()
            yield
        finally:
            self._closers -= 1
            if not self._closers:
                self._open.set()
