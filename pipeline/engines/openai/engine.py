"""The `openai` engine: any compatible chat endpoint. It gives text, and no token ids."""

import asyncio
import logging
import os
import re
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any

from rollmill.pipeline.engines.base import (
    Engine,
    EngineLoad,
    RequestError,
    Sample,
    SampleRequest,
    with_ids,
)
from rollmill.pipeline.engines.http.client import Server
from rollmill.pipeline.engines.http.errors import (
    ForbiddenError,
    InternalError,
    NotFoundError,
    RefusedError,
    TransientError,
    UnreachableError,
    server_message,
)
from rollmill.pipeline.engines.http.pool import ServerPool, no_server_error, ping
from rollmill.pipeline.engines.openai.request import (
    SAMPLING_FIELDS,
    USE_TEXT_VERDICTS,
    Fallback,
    RequestBuilder,
)
from rollmill.pipeline.engines.openai.response import read_samples
from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.models.policy import Policy
from rollmill.pipeline.recipe.engine import EngineSettings, SamplingSettings
from rollmill.schemas.records import Message

log = logging.getLogger(__name__)

_OPENAI_URL = "https://api.openai.com/v1"
HARMLESS_PROMPT: list[Message] = [{"role": "user", "content": "Say OK."}]
_REFUSED_WITHIN_S = 10


class OpenAIEngine(Engine):
    def __init__(self, settings: EngineSettings) -> None:
        super().__init__(settings)
        self.revision = settings.model
        key_variable = settings.api_key_env or settings.traits.key_variable
        urls = addresses_of(settings)
        if urls == [_OPENAI_URL] and not os.environ.get(key_variable):
            raise InputError(
                f"OpenAI's API needs a key in the environment variable {key_variable}. "
                "For another endpoint, give --base-url."
            )
        self._pool = ServerPool(urls, settings)
        self._builder = RequestBuilder(settings, is_openai=urls == [_OPENAI_URL])
        self._was_reached = self._warned_of_prefill = self._gives_top_tokens = False
        self._checking = asyncio.Lock()
        self._prompt_refusals: set[str] = set()

    async def use_policy(self, policy: Policy) -> None:
        self.policy = policy
        if self._was_reached:  # so the address is right, and an outage is waited out
            return
        for server in self._pool.servers:
            try:
                await ping(server)
            except UnreachableError as fault:
                raise no_server_error(fault) from None
            except TransientError:
                pass  # it is there, and may be loading its model
        self._was_reached = True

    def max_samples_per_request(self, sampling: SamplingSettings) -> int:
        return self._builder.max_choices(sampling)

    async def sample(self, request: SampleRequest) -> list[Sample]:
        request, fallback = self._sendable(request), Fallback()

        def attempt(sent: SampleRequest, server: Server) -> Coroutine[Any, Any, list[Sample]]:
            return self._attempt(sent, server, fallback if sent is request else Fallback())

        samples = await self._pool.sample(request, attempt)
        for sample in samples:
            sample.stamp(self.policy)
        return samples[: request.count]

    def load(self) -> EngineLoad | None:
        return self._pool.load()

    def share_limits(self, index: int, among: int) -> None:
        self._pool.share_limits(index, among)

    async def close(self) -> None:
        await self._pool.close()

    def _sendable(self, request: SampleRequest) -> SampleRequest:
        if request.sampling.prefill and not self.settings.continues_prefill:
            if not self._warned_of_prefill:
                self._warned_of_prefill = True
                log.warning(
                    "The prefill is not sent, as a chat endpoint would take it for a finished "
                    "turn. If yours has continue_final_message, set continues_prefill."
                )
            request = replace(request, sampling=request.sampling.model_copy(update={"prefill": ""}))
        return request

    async def _attempt(
        self, request: SampleRequest, server: Server, fallback: Fallback
    ) -> list[Sample]:
        while True:
            body = self._builder.body(request, fallback)
            try:
                samples = await complete(server, body, request)
                break
            except (RefusedError, InternalError) as error:
                if self._builder.try_fallback(fallback, body, error):
                    continue
                if isinstance(error, RefusedError):
                    await self._stop_if_all_are_refused(request, server, body, str(error))
                raise
            except ForbiddenError as error:
                await self._stop_if_all_are_refused(request, server, body, error.refusal)
                raise RequestError("request_refused", error.refusal) from None
            except NotFoundError as error:
                if self._pool.has_answered:  # as a proxy answers while its server restarts
                    raise TransientError(f"{server.url} answered {server_message(error)}") from None
                raise
        self._builder.learn(fallback, body, request.count, len(samples))
        if all(sample.status == "request_failed" for sample in samples):
            request.discarded.append(samples)
            raise TransientError(f"{server.url} answered 200: {samples[0].error}")
        self._require_top_tokens(request, samples)
        unsent = [name for name in SAMPLING_FIELDS if name not in body]
        for sample in samples:
            sample.unsent = unsent
            sample.tool_calls = with_ids(sample.tool_calls, request.messages) or ()
        return samples

    def _require_top_tokens(self, request: SampleRequest, samples: list[Sample]) -> None:
        """An endpoint that ignores `logprobs` would be paid for a whole run without a verdict."""
        if not request.top_tokens or samples[0].status != "ok":
            return
        self._gives_top_tokens |= bool(samples[0].top_logprobs)
        if not self._gives_top_tokens:
            request.discarded.append(samples)
            raise InputError(
                f"{self.settings.model} replies without top_logprobs, so no verdict can be read "
                f"from probabilities. {USE_TEXT_VERDICTS}."
            )

    async def _stop_if_all_are_refused(
        self, request: SampleRequest, server: Server, body: dict[str, Any], refusal: str
    ) -> None:
        """The same request with a harmless prompt shows if the account or a field is at fault."""
        async with self._checking:
            if (kind := _kind_of(refusal)) in self._prompt_refusals:
                return
            ending = body["messages"][len(request.messages) :]
            harmless = body | {"messages": [*HARMLESS_PROMPT, *ending]}
            harmless.pop("n", None)
            request.before_sending()
            try:
                async with asyncio.timeout(_REFUSED_WITHIN_S):
                    request.discarded.append(await complete(server, harmless, request))
            except RefusedError as error:
                if not self._pool.has_answered:
                    raise self._builder.explain(error, harmless) from None
                if _kind_of(str(error)) == kind:  # some answer 400 once the credit or key has ended
                    raise RollmillError(
                        f"Stopped, since requests are now refused whatever the prompt. {error}"
                    ) from None
            except (TimeoutError, RequestError):
                pass
            except TransientError:
                return
            self._prompt_refusals.add(kind)


def addresses_of(settings: EngineSettings) -> list[str]:
    return settings.base_url or [_default_url(settings.api_key_env or settings.traits.key_variable)]


async def complete(server: Server, body: dict[str, Any], request: SampleRequest) -> list[Sample]:
    sampling, has_tools = request.sampling, bool(request.tools)
    return await server.fetch_json(
        "/chat/completions",
        body,
        lambda reply: read_samples(
            reply, sampling.prefill, server.redact, sampling.max_tokens, has_tools=has_tools
        ),
    )


def _kind_of(refusal: str) -> str:
    """Its message, without counts and request ids."""
    return " ".join(word for word in server_message(refusal).split() if not re.search(r"\d", word))


def _default_url(key_variable: str) -> str:
    """Where the SDK's variables describe both OpenAI and Azure, OPENAI_API_TYPE chooses."""
    named, azure = os.environ.get("OPENAI_BASE_URL"), os.environ.get("AZURE_OPENAI_ENDPOINT")
    has_openai = named or (os.environ.get(key_variable) and not key_variable.startswith("AZURE_"))
    kind = os.environ.get("OPENAI_API_TYPE") or ("openai" if has_openai else "azure")
    return azure if azure and kind == "azure" else named or _OPENAI_URL
