"""Sorts a server's failures: try again, give up on this request, or stop the run."""

import re
import time
from email.utils import parsedate_to_datetime

import openai

from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.sampling.engine import RequestError
from rollmill.pipeline.text import shortened, storable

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


class UnreachableError(PassingError):
    """No HTTP answer came at all."""


class NotFoundError(InputError):
    """HTTP 404: a wrong address, or a model that the server does not have."""


def classify(error: openai.APIError, url: str, key_variable: str, key: str | None) -> Exception:
    if not isinstance(error, openai.APIStatusError):
        if isinstance(error, openai.APITimeoutError):
            return UnreachableError(f"{url} did not accept a connection in time")
        cause = _without_key(str(error.__cause__ or "") or error.message, key)
        return UnreachableError(f"cannot reach {url}: {cause}")

    status = error.status_code
    body = error.body if isinstance(error.body, dict) else {}
    said = _without_key(str(body.get("message") or error.body or error.message), key)
    message = f"{url} answered {status}: {said}"
    if status in (401, 403):
        # The server's own words are left out, as they often quote part of the key.
        fault = "refused the key in" if key else "wants a key, and there is none in"
        return InputError(f"{url} {fault} the environment variable {key_variable} (HTTP {status}).")
    if status == 402 or _NO_MONEY.search(f"{error.type} {error.code}"):
        return RollmillError(f"The account has no credit left. {message}")
    if status == 404:
        return NotFoundError(f"Check --model and --base-url. {message}")
    if status in (408, 409, 429) or status >= 500:
        return PassingError(message, _retry_after(error.response.headers.get("retry-after")))
    too_long = status == 413 or _TOO_LONG.search(f"{error.code} {said}")
    return RequestError("prompt_too_long" if too_long else "request_refused", message)


def said_by_server(error: Exception) -> str:
    return str(error).split(" answered ", 1)[-1]


def _without_key(text: str, key: str | None) -> str:
    text = text.replace(key, "[key]") if key and len(key) >= 8 else text  # not a mere placeholder
    return shortened(storable(" ".join(text.split())), 400)


def _retry_after(header: str | None) -> float | None:
    if not header:
        return None
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", header.strip()):
        return float(header)
    try:
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    except ValueError:
        return None
