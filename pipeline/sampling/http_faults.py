"""Sorts a server's failures: try again, give up on this request, or stop the run."""

import json
import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import Any

from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.sampling.endpoint import Endpoint
from rollmill.pipeline.sampling.engine import RequestError

_READ_BYTES = 1 << 20
_OVERLOADED = (408, 429, 503, 504, 529)
_NO_MONEY = re.compile(
    r"insufficient_quota|credit_balance_exhausted|spend_limit_exceeded|usage_limit_exceeded"
)
_TOO_LONG = re.compile(
    r"context[ _](length|window|size)|maximum model length|prompt is too long", re.IGNORECASE
)


class PassingError(Exception):
    """The same request may succeed later, or on another server."""

    def __init__(self, message: str, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class OverloadError(PassingError):
    """The server has more than it can do."""


class UnreachableError(PassingError):
    """No whole HTTP answer came."""


class NotFoundError(InputError):
    """HTTP 404: a wrong address, or a model that the server does not have."""


def classify(
    status: int, headers: Mapping[str, str], content: bytes, endpoint: Endpoint
) -> Exception:
    url, key_variable, key = endpoint.url, endpoint.key_variable, endpoint.key
    text = content[:_READ_BYTES].decode(errors="replace")
    body = _error_in(text)
    said = endpoint.without_secrets(str(body.get("message") or body or text))
    message = f"{url} answered {status}: {said}"
    if status == 407:
        return InputError(f"The proxy to {url} wants a password, or refused it (HTTP 407).")
    if status in (401, 403):
        # The server's own words are left out, as they often quote part of the key.
        fault = "refused the key in" if key else "wants a key, and there is none in"
        return InputError(f"{url} {fault} the environment variable {key_variable} (HTTP {status}).")
    if status == 402 or _NO_MONEY.search(f"{body.get('type')} {body.get('code')}"):
        return RollmillError(f"The account has no credit left. {message}")
    if status == 404:
        return NotFoundError(f"Check --model and --base-url. {message}")
    is_passing = status in (408, 409, 429) or status >= 500
    if (told := headers.get("x-should-retry")) == "true" or (is_passing and told != "false"):
        kind = OverloadError if status in _OVERLOADED else PassingError
        return kind(message, _retry_after(headers))
    if is_passing:
        return RequestError("request_failed", message)
    too_long = status == 413 or _TOO_LONG.search(f"{body.get('code')} {said}")
    return RequestError("prompt_too_long" if too_long else "request_refused", message)


def said_by_server(error: Exception) -> str:
    return str(error).split(" answered ", 1)[-1]


def _error_in(text: str) -> dict[str, Any]:
    try:
        body = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    body = body.get("error", body) if isinstance(body, dict) else None
    return body if isinstance(body, dict) else {"message": body} if body else {}


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, seconds in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value := headers.get(name, "").strip()):
            return float(value) * seconds
    try:
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    except (ValueError, OverflowError):
        return None
