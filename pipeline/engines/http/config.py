"""A server's address, key, headers and proxy, and the `openai` SDK's client for them."""

import os
import socket
import ssl
import urllib.request
from functools import cache
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import aiohttp
import httpx2
import openai
from httpx_aiohttp.httpx2 import AiohttpTransport

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.proxies import is_loopback
from rollmill.pipeline.recipe.engine import EngineSettings
from rollmill.pipeline.recipe.secrets import values_of_variables
from rollmill.pipeline.text import shortened, storable

CONNECT_TIMEOUT_S = 10

_UNIX, _UNIX_ROOT = "unix:", "http://localhost"
_AZURE_HOSTS = tuple(
    f".{service}.azure.{domain}"
    for service in ("openai", "cognitiveservices", "services.ai")
    for domain in ("com", "us", "cn")
)
_AZURE_KEY, _AZURE_TOKEN = "AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN"
_MIN_SECRET_CHARS = 8  # a shorter value is a mere placeholder
_IDLE_S = 4  # uvicorn, and so vLLM, closes idle connections after 5 s
# A machine that is switched off sends no reset. These notice it in a minute, however long a reply.
_KEEP_ALIVE = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), value)
    for name, value in {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}.items()
    if hasattr(socket, name)
]


class ClientConfig:
    """`address` is a `base_url`, or `unix:PATH` for a managed server on a Unix socket."""

    def __init__(self, address: str, settings: EngineSettings) -> None:
        key_variable = settings.traits.key_variable
        self._socket = address.removeprefix(_UNIX) if address.startswith(_UNIX) else None
        parts = urlsplit(_UNIX_ROOT if self._socket else address)
        self._host, self._scheme = parts.hostname or "", parts.scheme
        self._host_and_port = parts.netloc.rpartition("@")[2]
        self._query = dict(parse_qsl(parts.query))
        path = parts.path.rstrip("/").removesuffix("/chat/completions")
        azure_host = urlsplit(os.environ.get("AZURE_OPENAI_ENDPOINT", "")).netloc
        is_azure = settings.traits.is_api and (
            "api-version" in self._query
            or self._host.endswith(_AZURE_HOSTS)
            or parts.netloc == azure_host
        )
        # Azure's older API has a version, and the model in its path. Its newer is OpenAI's.
        self._azure_version = None
        if is_azure:
            version = self._query.get("api-version") or os.environ.get("OPENAI_API_VERSION")
            path = path or ("/openai" if version else "/openai/v1")
            if path.endswith("/openai") or "/deployments/" in path:
                self._azure_version = version
            names = (_AZURE_TOKEN, _AZURE_KEY, key_variable)
            key_variable = next(filter(os.environ.get, names), _AZURE_KEY)
        # Errors name it and are stored, and one from the environment may hold a password.
        self._base_url = f"{parts.scheme}://{self._host_and_port}{path or '/v1'}"
        self.url = f"{address}/v1" if self._socket else self._base_url
        self._login = (unquote(parts.username or ""), unquote(parts.password or ""))
        self.key_variable = settings.api_key_env or key_variable
        self.key = _header_value(self.key_variable)
        self._headers = {name: _header_value(var) for name, var in settings.headers.items()}
        if unset := [settings.headers[name] for name, value in self._headers.items() if not value]:
            raise InputError(
                f"`headers` names the environment variable {unset[0]}, which is unset."
            )
        self._other_secrets = [*values_of_variables(settings.extra_body), parts.password or ""]

    @property
    def is_proxied(self) -> bool:
        return self._proxy() is not None

    @property
    def routes_by_model(self) -> bool:
        """The SDK then reads the model from each request's body, and puts it in the path."""
        return self._azure_version is not None

    def target(self, path: str) -> str:
        """A path after `url`, or a whole address, as the client takes it."""
        if path.startswith("/") and not self.routes_by_model:
            return self._base_url + path  # the SDK is slow to join them
        return path.replace(_UNIX + self._socket, _UNIX_ROOT, 1) if self._socket else path

    def redact(self, text: str) -> str:
        """A server's message without our secrets, fit to be shown and stored."""
        for value in (self.key, *self._headers.values(), *self._other_secrets):
            if len(secret := value.rpartition(" ")[2]) >= _MIN_SECRET_CHARS:  # after any `Bearer`
                text = text.replace(secret, "[key]")
        return shortened(storable(" ".join(text.split())), 400)

    def client(self) -> openai.AsyncOpenAI:
        options: dict[str, Any] = {
            "base_url": self._base_url,
            "default_query": self._query,
            "default_headers": self._headers,
            "http_client": self._http_client(),
            "timeout": openai.Timeout(None, connect=CONNECT_TIMEOUT_S),
            "max_retries": 0,  # the pool's retries keep to the limits, and go to another server
        }
        key = self.key or "none"
        if self._azure_version is None:
            return openai.AsyncOpenAI(api_key=key, **options)
        options["azure_ad_token" if self.key_variable == _AZURE_TOKEN else "api_key"] = key
        return openai.AsyncAzureOpenAI(api_version=self._azure_version, **options)

    def _http_client(self) -> httpx2.AsyncClient:
        """Given its transport, a client reads no proxy itself, and so fails on no unused one."""
        tls = _tls_context(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
        try:
            transport = self._transport(tls)
        except (ImportError, ValueError, httpx2.InvalidURL) as error:
            cause = error if isinstance(error, ImportError) else "its address is not understood"
            raise InputError(
                f"The environment's proxy cannot be used for {self.url}: {cause}"
            ) from None  # the address may hold a password
        login = self._login if any(self._login) else None
        return openai.DefaultAsyncHttpxClient(transport=transport, auth=login)

    def _transport(self, tls: ssl.SSLContext) -> httpx2.AsyncBaseTransport:
        """On aiohttp, as httpx's own pool goes over all its connections for each request.

        Neither has a limit on connections: the load balancer bounds them.
        """
        proxy = httpx2.Proxy(address) if (address := self._proxy()) else None
        if proxy and proxy.url.scheme.startswith("socks"):  # which aiohttp does not speak
            limits = httpx2.Limits(keepalive_expiry=_IDLE_S)
            return httpx2.AsyncHTTPTransport(
                tls, limits=limits, proxy=proxy, socket_options=_KEEP_ALIVE
            )

        def session() -> aiohttp.ClientSession:
            pool: dict[str, Any] = {"limit": 0, "keepalive_timeout": _IDLE_S}
            connector = (
                aiohttp.UnixConnector(self._socket, **pool)
                if self._socket
                else aiohttp.TCPConnector(ssl=tls, socket_factory=_kept_alive_socket, **pool)
            )
            return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())

        return AiohttpTransport(verify=tls, proxy=proxy, client=session)

    def _proxy(self) -> str | None:
        proxies = urllib.request.getproxies()
        if not (proxy := proxies.get(self._scheme) or proxies.get("all")):
            return None
        names = (self._host, self._host_and_port)
        if is_loopback(self._host) or any(map(urllib.request.proxy_bypass, names)):
            return None
        return proxy if "://" in proxy else f"http://{proxy}"


def _kept_alive_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    made = socket.socket(*address[:3])
    for option in _KEEP_ALIVE:
        made.setsockopt(*option)
    return made


def _header_value(variable: str) -> str:
    value = os.environ.get(variable, "").strip()
    if not (value.isascii() and value.isprintable()):
        raise InputError(f"The key in {variable} has characters that no key has.")
    return value


@cache
def _tls_context(*named_certificates: str | None) -> ssl.SSLContext:
    """One for all servers, as reading the certificates takes longer than the rest of a client."""
    # httpx alone would read only one of the two, and fail on a missing file even without TLS.
    is_named = any(name is not None for name in named_certificates)
    return (ssl.create_default_context if is_named else httpx2.create_ssl_context)()
