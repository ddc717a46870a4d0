"""The client of one server, on the `openai` SDK. It raises only rollmill's own errors."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

import aiohttp
import httpx2
import openai
import orjson

from rollmill.pipeline import limits
from rollmill.pipeline.engines.base import RequestError
from rollmill.pipeline.engines.http.config import CONNECT_TIMEOUT_S, ClientConfig
from rollmill.pipeline.engines.http.errors import (
    OverloadError,
    TransientError,
    UnreachableError,
    classify,
)
from rollmill.pipeline.engines.http.rate_limiter import ProviderQuota
from rollmill.pipeline.recipe.engine import EngineSettings

_T = TypeVar("_T")
Extension = Callable[[], bool]
"""Asked when a request's time is up: whether it gets as much again."""

# One thread, as the work holds the GIL: the loop then waits for one reply at most.
_THREAD = ThreadPoolExecutor(1, thread_name_prefix="long-replies")
_LONG_BYTES = 1 << 19
PARSE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


class Server:
    def __init__(self, address: str, settings: EngineSettings) -> None:
        self._config = ClientConfig(address, settings)
        self.url = self._config.url
        self.root = self.url.removesuffix("/v1")
        self._client, self._timeout_s = self._config.client(), settings.timeout_s
        self.quota = ProviderQuota()
        self.redact = self._config.redact

    async def fetch(
        self, path: str, body: dict[str, Any] | None = None, extends: Extension | None = None
    ) -> bytes:
        """`path` follows `url`, unless it is a whole address. With a body, it is a POST."""
        seconds = 2 * CONNECT_TIMEOUT_S if body is None else self._timeout_s
        try:
            async with _timeout(seconds, extends) if extends else asyncio.timeout(seconds):
                return await self._content(self._config.target(path), body)
        except openai.APIStatusError as error:
            reply = error.response
            self.quota.read(reply.headers, time.monotonic(), refused=reply.status_code == 429)
            raise classify(reply.status_code, reply.headers, reply.content, self._config) from None
        except openai.APIConnectionError as error:
            raise self._unreachable(error.__cause__ or error) from None
        except (httpx2.RequestError, aiohttp.ClientError, OSError) as error:
            if isinstance(error, TimeoutError):
                raise OverloadError(f"{self.url} did not answer in time") from None
            raise self._unreachable(error) from None  # in mid-reply

    async def fetch_json(
        self,
        path: str,
        body: dict[str, Any] | None,
        read: Callable[[Any], _T],
        extends: Extension | None = None,
    ) -> _T:
        """`read` takes the reply's JSON apart. A reply of another shape is a transient error."""
        content = await self.fetch(path, body, extends)

        def parse() -> _T:
            reply = json.loads(content.decode(errors="replace"))
            if isinstance(reply, dict) and reply.get("error") and not reply.get("choices"):
                raise classify(200, {}, content, self._config)
            return read(reply)

        try:
            return await offload_if(len(content) > _LONG_BYTES, parse)
        except PARSE_ERRORS as error:
            cause = self._config.redact(f"{type(error).__name__}: {error}")
            raise TransientError(f"{self.url} sent an unreadable reply ({cause})") from error

    async def close(self) -> None:
        await self._client.close()

    async def _content(self, target: str, body: dict[str, Any] | None) -> bytes:
        sent_at = time.monotonic()
        # Not the SDK's typed methods: they walk every token of a prompt and of its replies.
        reply: Any  # with this `cast_to`, a streamed call returns the response itself, unread
        if body is None:
            reply = await self._client.get(target, cast_to=httpx2.Response, stream=True)
        else:
            sent: dict[str, Any] = {"body": body}
            if not self._config.routes_by_model:
                with suppress(orjson.JSONEncodeError):  # as for an integer beyond 64 bits
                    sent = {"content": orjson.dumps(body, option=orjson.OPT_NON_STR_KEYS)}
            reply = await self._client.post(target, cast_to=httpx2.Response, stream=True, **sent)
        self.quota.read(reply.headers, sent_at, refused=False)
        content = bytearray()
        try:
            async for chunk in reply.aiter_bytes():
                content += chunk
                if len(content) > limits.RESPONSE_BYTES:
                    most = f"{limits.RESPONSE_BYTES >> 20} MiB"
                    raise RequestError(
                        "reply_too_long", f"{self.url} sent more than {most} at once"
                    )
        finally:
            await reply.aclose()
        return bytes(content)

    def _unreachable(self, error: BaseException) -> UnreachableError:
        if isinstance(error, httpx2.ConnectTimeout):
            cause = "it did not accept a connection in time"
        else:
            cause = self._config.redact(str(error) or type(error).__name__)
        way = " through the proxy" if self._config.is_proxied else ""
        return UnreachableError(f"cannot reach {self.url}{way}: {cause}")


@asynccontextmanager
async def _timeout(seconds: float, extends: Extension) -> AsyncIterator[None]:
    async with asyncio.timeout(None) as limit:

        async def expire() -> None:
            await asyncio.sleep(seconds)
            while extends():
                await asyncio.sleep(seconds)
            limit.reschedule(0)

        timer = asyncio.create_task(expire())
        try:
            yield
        finally:
            timer.cancel()


async def offload_if(is_long: bool, work: Callable[[], _T]) -> _T:
    """Takes the parsing and decoding of a long reply off the event loop."""
    return await asyncio.get_running_loop().run_in_executor(_THREAD, work) if is_long else work()
