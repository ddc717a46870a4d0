"""One server's HTTP. It reads the environment as OpenAI's SDK does, at a fraction of its cost."""

import json
import os
import socket
import urllib.request
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar
from urllib.parse import urlsplit

import aiohttp
import msgspec
import orjson

from rollmill import __version__
from rollmill.pipeline import limits
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.lockstep import let_others_catch_up
from rollmill.pipeline.sampling.aside import aside_if
from rollmill.pipeline.sampling.engine import RequestError
from rollmill.pipeline.sampling.http_faults import (
    OverloadError,
    PassingError,
    UnreachableError,
    classify,
    without_key,
)

_T = TypeVar("_T")

_CONNECT_TIMEOUT_S = 10
_LONG_BYTES = 1 << 19
_IDLE_CONNECTION_S = 4  # uvicorn, and so vLLM, closes one after 5
_HEADERS = {
    "Accept": "application/json",
    "Content-Type": "application/json",
    "User-Agent": f"rollmill/{__version__}",
}
_ACCOUNT_HEADERS = {"OpenAI-Organization": "OPENAI_ORG_ID", "OpenAI-Project": "OPENAI_PROJECT_ID"}
# A machine that is switched off sends no reset. These notice it in a minute, however long a reply.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}


class Server:
    def __init__(self, url: str, key_variable: str, timeout_s: float) -> None:
        self.url = url.rstrip("/") if urlsplit(url).path.strip("/") else url.rstrip("/") + "/v1"
        self.root = self.url.removesuffix("/v1")
        self._key_variable, self._timeout = key_variable, _within(timeout_s)
        self._key = os.environ.get(key_variable, "").strip() or None
        if self._key and not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"The key in {key_variable} has characters that no key has.")
        self._proxy = _proxy_for(self.url)
        # Not on the session, whose headers aiohttp also sends to a proxy, before TLS begins.
        self._secrets = {
            name: os.environ[v] for name, v in _ACCOUNT_HEADERS.items() if v in os.environ
        }
        self._secrets["Authorization"] = f"Bearer {self._key or 'none'}"

    async def call(self, path: str, body: dict[str, Any] | None = None) -> bytes:
        """`path` follows `url`, unless it is a whole address. With a body, it is a POST."""
        address = self.url + path if path.startswith("/") else path
        if body is None:
            method, data, timeout = "GET", None, _within(2 * _CONNECT_TIMEOUT_S)
        else:
            method, data, timeout = "POST", aiohttp.BytesPayload(orjson.dumps(body)), self._timeout
        try:
            reply = await self._session.request(
                method,
                address,
                data=data,
                headers=self._secrets,
                proxy=self._proxy,
                timeout=timeout,
            )
            content = await self._read(reply)
        except aiohttp.ConnectionTimeoutError:
            raise UnreachableError(f"{self.url} did not accept a connection in time") from None
        except aiohttp.ClientHttpProxyError as error:  # its own text holds the proxy's address
            raise UnreachableError(f"the proxy to {self.url} answered {error.status}") from None
        except aiohttp.ClientResponseError as error:  # and this one's the request's headers
            cause = without_key(error.message or type(error).__name__, self._key)
            raise UnreachableError(f"{self.url} does not speak HTTP: {cause}") from None
        except aiohttp.ClientError as error:
            cause = without_key(str(error) or type(error).__name__, self._key)
            raise UnreachableError(f"cannot reach {self.url}: {cause}") from None
        except TimeoutError:
            raise OverloadError(f"{self.url} did not answer in time") from None
        if reply.status >= 300:
            key = (self._key_variable, self._key)
            raise classify(reply.status, reply.headers, content, self.url, *key)
        return content

    async def ask(
        self, path: str, body: dict[str, Any] | None, read: Callable[[Any], _T], shape: Any = Any
    ) -> _T:
        """`read` takes the reply's JSON apart. A reply of another shape is a passing fault."""
        content = await self.call(path, body)
        await let_others_catch_up()
        try:
            return await aside_if(
                len(content) > _LONG_BYTES, lambda: read(_parse_json(content, shape))
            )
        except (
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            OverflowError,
            RecursionError,
        ) as error:
            kind = type(error).__name__
            raise PassingError(f"{self.url} sent an unreadable reply ({kind}: {error})") from error

    async def close(self) -> None:
        if "_session" in vars(self):
            await self._session.close()

    async def _read(self, reply: aiohttp.ClientResponse) -> bytes:
        """The connection goes back to its pool at the reply's end, and is closed short of it."""
        chunks, size = [], 0
        try:
            while not reply.content.at_eof():
                chunks.append(await reply.content.readany())
                size += len(chunks[-1])
                if max(size, reply.content_length or 0) > limits.RESPONSE_BYTES:
                    most = f"{limits.RESPONSE_BYTES >> 20} MiB"
                    raise RequestError(
                        "reply_too_long", f"{self.url} sent more than {most} at once"
                    )
        except BaseException:
            reply.close()
            raise
        return b"".join(chunks)

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        connector = aiohttp.TCPConnector(
            limit=0, keepalive_timeout=_IDLE_CONNECTION_S, socket_factory=_watched_socket
        )
        return aiohttp.ClientSession(
            connector=connector,
            cookie_jar=aiohttp.DummyCookieJar(),
            headers=_HEADERS,
        )


def _within(seconds: float) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(total=seconds, sock_connect=_CONNECT_TIMEOUT_S)


def _proxy_for(url: str) -> str | None:
    """Looked up once: aiohttp's own `trust_env` does it in a thread for every request."""
    parts, proxies = urlsplit(url), urllib.request.getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or any(
        urllib.request.proxy_bypass(h) for h in (parts.netloc, parts.hostname) if h
    ):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    if (scheme := urlsplit(proxy).scheme) not in ("http", "https"):
        raise InputError(
            f"The environment names a {scheme} proxy for {url}, and only HTTP proxies work. "
            "Set HTTPS_PROXY to one, or add the server to NO_PROXY."
        )
    return proxy


def _watched_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    own = socket.socket(*address[:3])
    own.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEP_ALIVE.items():
        if hasattr(socket, name):
            own.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return own


def _parse_json(content: bytes, shape: Any = Any) -> Any:
    try:
        return msgspec.json.decode(content, type=shape)
    except ValueError:  # it refuses lone surrogates and -Infinity
        return msgspec.convert(json.loads(content.decode(errors="replace")), shape)
