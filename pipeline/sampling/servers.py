"""Sends each request to the least busy of several servers, with retries and back-off."""

import asyncio
import contextlib
import json
import os
import random
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

import openai
import orjson

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe.engine import EngineSettings
from rollmill.pipeline.sampling.engine import RequestError
from rollmill.pipeline.sampling.http_faults import PassingError, classify

_T = TypeVar("_T")

FIRST_BACKOFF_S = 0.5
_LONGEST_BACKOFF_S = 30
_LONGEST_RETRY_AFTER_S = 600
_CONNECT_TIMEOUT_S = 10
_REST_AFTER_FAILURE_S = 5


class Server:
    def __init__(self, url: str, key_variable: str, timeout_s: float) -> None:
        self.url = url.rstrip("/") if urlsplit(url).path.strip("/") else url.rstrip("/") + "/v1"
        self.root = self.url.removesuffix("/v1")
        self.in_flight = 0
        self.failed_at = float("-inf")
        self._key_variable, self._timeout_s = key_variable, timeout_s
        self._key = os.environ.get(key_variable, "").strip() or None
        if self._key and not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"The key in {key_variable} has characters that no key has.")
        self._client = openai.AsyncOpenAI(
            base_url=self.url,
            api_key=self._key or "none",
            max_retries=0,  # ours may move to another server, and the two must not multiply
            timeout=openai.Timeout(None, connect=_CONNECT_TIMEOUT_S),
        )

    async def call(self, path: str, body: dict[str, Any] | None = None) -> bytes:
        """The SDK's keys, proxies and errors, without the cost of its typed replies."""
        timeout_s = 2 * _CONNECT_TIMEOUT_S if body is None else self._timeout_s
        try:
            async with asyncio.timeout(timeout_s):
                if body is None:
                    return await self._client.get(path, cast_to=bytes)
                return await self._client.post(path, cast_to=bytes, content=orjson.dumps(body))
        except TimeoutError:
            raise PassingError(f"{self.url} did not answer in time") from None
        except openai.APIError as error:
            raise classify(error, self.url, self._key_variable, self._key) from None

    async def ask(self, path: str, body: dict[str, Any] | None, read: Callable[[Any], _T]) -> _T:
        """`read` takes the reply's JSON apart. A reply of another shape is a passing fault."""
        content = await self.call(path, body)
        try:
            return read(_parse_json(content))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            kind = type(error).__name__
            raise PassingError(f"{self.url} sent an unreadable reply ({kind}: {error})") from error

    async def close(self) -> None:
        await self._client.close()


class ServerPool:
    def __init__(self, urls: list[str], settings: EngineSettings, key_variable: str) -> None:
        key_variable = settings.api_key_env or key_variable
        self.servers = [Server(url, key_variable, settings.timeout_s) for url in urls]
        self._retries = settings.retries
        self._slots = asyncio.Semaphore(settings.concurrency * len(urls))

    async def send(
        self, attempt: Callable[[Server], Awaitable[_T]], only: Server | None = None
    ) -> _T:
        """What is for `only` one server steers it, and so does not queue behind requests."""
        failures = 0
        while True:
            async with contextlib.nullcontext() if only else self._slots:
                server = only or self._least_busy()
                server.in_flight += 1
                try:
                    return await attempt(server)
                except PassingError as error:
                    server.failed_at, fault = time.monotonic(), error
                finally:
                    server.in_flight -= 1
            if (failures := failures + 1) > self._retries:
                raise RequestError("request_failed", str(fault))
            backoff = min(FIRST_BACKOFF_S * 2 ** (failures - 1), _LONGEST_BACKOFF_S)
            asked = min(fault.retry_after_s or 0, _LONGEST_RETRY_AFTER_S)
            await asyncio.sleep(max(asked, backoff * random.uniform(0.5, 1)))

    async def close(self) -> None:
        await asyncio.gather(*(server.close() for server in self.servers))

    def _least_busy(self) -> Server:
        # A dead server fails at once and so looks idle: it rests while another works.
        rested_since = time.monotonic() - _REST_AFTER_FAILURE_S
        rested = [server for server in self.servers if server.failed_at < rested_since]
        if rested:
            return min(rested, key=lambda server: server.in_flight)
        return min(self.servers, key=lambda server: server.failed_at)


def unreachable(fault: Exception) -> InputError:
    return InputError(f"No server to sample from: {fault}. Is it running, and is --base-url right?")


def _parse_json(content: bytes) -> Any:
    try:
        return orjson.loads(content)
    except orjson.JSONDecodeError:  # orjson refuses lone surrogates and -Infinity
        return json.loads(content.decode(errors="replace"))
