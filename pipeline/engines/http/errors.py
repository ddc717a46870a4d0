"""Classifies a server's errors: retry, give up on this request, or stop the run."""

import json
import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import Any

from rollmill.pipeline.engines.base import RequestError
from rollmill.pipeline.engines.http.config import ClientConfig
from rollmill.pipeline.errors import InputError, RollmillError

_READ_BYTES = 1 << 20
_OVERLOADED = (408, 429, 502, 503, 504, 529)
_NO_CREDIT = re.compile(
    r"insufficient_quota|credit_balance_exhausted|spend_limit_exceeded|usage_limit_exceeded"
)
_TOO_LONG = re.compile(
    r"context[ _](length|window|size|limit)|maximum (model|prompt) length"
    r"|(prompt|input) is too long|input token count.{0,40}exceeds",
    re.IGNORECASE,
)
_TOO_LARGE = re.compile(r"request too large", re.IGNORECASE)
_LIMIT_AND_NEED = re.compile(r"Limit:? (\d{1,18}), Requested:? (\d{1,18})")
_MODERATED = re.compile(
    r"moderat|flagged|guardrail|content[ _](filter|policy|management)|usage policy|invalid_prompt",
    re.IGNORECASE,
)
_TEMPLATE = re.compile(r"jinja|chat[ _]template\b|TemplateError|raise_exception", re.IGNORECASE)


class TransientError(Exception):
    """The same request may succeed later, or on another server."""

    def __init__(self, message: str, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class OverloadError(TransientError):
    """The server has more than it can do."""


class RateLimitError(OverloadError):
    """HTTP 429."""


class UnreachableError(TransientError):
    """No whole HTTP answer came."""


class InternalError(TransientError):
    """HTTP 500, which some servers also give for a field that they do not take."""


class NotFoundError(InputError):
    """HTTP 404: a wrong address, or a model that the server does not have."""


class ForbiddenError(InputError):
    """HTTP 403 whose message leaves open whether the key is refused, or only this prompt."""

    def __init__(self, message: str, refusal: str = "") -> None:
        super().__init__(message)
        self.refusal = refusal
        """The message to use if it was the prompt."""


class RefusedError(RequestError):
    """Its message leaves open whether the prompt is refused, or one of the request's fields."""


class TooLargeError(RefusedError):
    """It alone is over a limit on tokens per minute, so no wait would help."""

    @property
    def fraction_that_fits(self) -> float:
        stated = _LIMIT_AND_NEED.search(str(self))
        return int(stated[1]) / max(1, int(stated[2])) if stated else 1


def classify(
    status: int, headers: Mapping[str, str], content: bytes, config: ClientConfig
) -> Exception:
    url, key_variable, key = config.url, config.key_variable, config.key
    text = content[:_READ_BYTES].decode(errors="replace")
    body = _error_in(text)
    said = config.redact(error_message(body) or text)
    message, codes = f"{url} answered {status}: {said}", f"{body.get('type')} {body.get('code')}"
    if status < 300:  # a gateway sends its 200 before the provider behind it has answered
        status = _status_in(body, codes)
    if status == 407:
        return InputError(f"The proxy to {url} wants a password, or refused it (HTTP 407).")
    if status in (400, 403, 451) and _MODERATED.search(f"{codes} {said}"):
        return RequestError("request_refused", message)
    if status in (401, 403):
        # The server's own message is left out, as it often quotes part of the key.
        fault = "refused the key in" if key else "wants a key, and there is none in"
        wrong_key = f"{url} {fault} the environment variable {key_variable} (HTTP {status})."
        return InputError(wrong_key) if status == 401 else ForbiddenError(wrong_key, message)
    if status == 402 or _NO_CREDIT.search(codes):
        return RollmillError(f"The account has no credit left. {message}")
    if status == 404:
        return NotFoundError(f"Check --model and --base-url. {message}")
    if status in (413, 429) and _TOO_LARGE.search(said):
        return TooLargeError("request_refused", message)
    if status == 500 and _TEMPLATE.search(said):
        return RefusedError("request_refused", message)
    is_transient = status in (408, 409, 429) or status >= 500
    if (should_retry := headers.get("x-should-retry")) == "true" or (
        is_transient and should_retry != "false"
    ):
        usual = OverloadError if status in _OVERLOADED else TransientError
        kind = {429: RateLimitError, 500: InternalError}.get(status, usual)
        return kind(message, _retry_after(headers))
    if is_transient:
        return RequestError("request_failed", message)
    if status == 413 or _TOO_LONG.search(f"{codes} {said}"):
        return RequestError("prompt_too_long", message)
    return RefusedError("request_refused", message)


def error_message(error: Any) -> str:
    """Of a reply's `error`. A gateway puts its provider's own message under `metadata`."""
    if not isinstance(error, dict):
        return str(error or "")
    raw = isinstance(more := error.get("metadata"), dict) and more.get("raw")
    return str(error.get("message") or error or "") + (f" ({raw})" if raw else "")


def server_message(error: Exception | str) -> str:
    return str(error).split(" answered ", 1)[-1]


def _error_in(text: str) -> dict[str, Any]:
    try:
        body = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    body = body.get("error", body) if isinstance(body, dict) else None
    return body if isinstance(body, dict) else {"message": body} if body else {}


def _status_in(error: dict[str, Any], codes: str) -> int:
    for name in ("code", "status"):
        if re.fullmatch(r"[45][0-9][0-9]", stated := str(error.get(name))):
            return int(stated)
    if re.search(r"invalid_api_key|authentication", codes):
        return 401
    if "rate_limit" in codes:
        return 429
    is_bad_request = (
        "invalid_request" in codes or _MODERATED.search(codes) or _TOO_LONG.search(codes)
    )
    return 400 if is_bad_request else 502


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, seconds in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value := headers.get(name, "").strip()):
            return float(value) * seconds
    try:
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    except (ValueError, OverflowError):
        return None
