"""The `openai` engine: any compatible chat endpoint. It gives text, and no token ids."""

import logging
import os
import re
from typing import Any

from rollmill.pipeline import limits
from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.recipe.engine import EngineSettings, SamplingSettings
from rollmill.pipeline.sampling.engine import Engine, Request, RequestError, Sample
from rollmill.pipeline.sampling.http_faults import PassingError, UnreachableError, said_by_server
from rollmill.pipeline.sampling.server import Server
from rollmill.pipeline.sampling.servers import ServerPool, unreachable
from rollmill.pipeline.store.policies import Policy
from rollmill.pipeline.text import storable

log = logging.getLogger(__name__)

_OPENAI_URL = "https://api.openai.com/v1"
_KEY_VARIABLE = "OPENAI_API_KEY"
# Fields that some endpoints refuse, and that a request can do without.
_DISPENSABLE = {
    "n": re.compile(r"""(?<![\w\\'’])n\b|['"`]n['"`]|multiple (choices|candidates)""", re.I),
    "chat_template_kwargs": re.compile(r"\bchat_template_kwargs\b"),
    "seed": re.compile(r"\bseed\b"),
    "max_completion_tokens": re.compile(r"\bmax_completion_tokens\b"),
}


class OpenAIEngine(Engine):
    def __init__(self, settings: EngineSettings) -> None:
        super().__init__(settings)
        self.revision = settings.model
        key_variable = settings.api_key_env or _KEY_VARIABLE
        urls = settings.base_url or [_default_url(key_variable)]
        if urls == [_OPENAI_URL] and not os.environ.get(key_variable):
            raise InputError(
                f"OpenAI's API needs a key in the environment variable {key_variable}. "
                "For another endpoint, give --base-url."
            )
        self._pool = ServerPool(urls, settings, _KEY_VARIABLE)
        self._unsupported: set[str] = set()
        self._told_of_prefill = False

    async def use_policy(self, policy: Policy) -> None:
        self.policy = policy
        for server in self._pool.servers:
            try:
                await server.call("/models")
            except UnreachableError as fault:
                raise unreachable(fault) from None
            except (PassingError, RequestError, RollmillError):
                pass  # it is there; many endpoints and keys cannot list models

    def most_per_request(self, sampling: SamplingSettings) -> int:
        one_only = "n" in self._unsupported or sampling.temperature == 0
        return 1 if one_only else sampling.group_size

    async def sample(self, request: Request) -> list[Sample]:
        prefill = request.sampling.prefill if self.settings.continues_prefill else ""
        if prefill != request.sampling.prefill and not self._told_of_prefill:
            self._told_of_prefill = True
            log.warning(
                "The prefill is not sent, as a chat endpoint would take it for a finished turn. "
                "If yours has continue_final_message, set continues_prefill."
            )

        async def attempt(server: Server) -> list[Sample]:
            while True:
                body = self._body(request, prefill)
                try:
                    return await server.ask(
                        "/chat/completions", body, lambda reply: _samples(reply, prefill)
                    )
                except RequestError as error:
                    if not (refused := _refused_fields(error, body)):
                        raise
                    self._unsupported |= refused

        samples = await self._pool.sample(request, attempt)
        if len(samples) == 1 < request.count:
            self._unsupported.add("n")  # ignored in silence: ask for the rest side by side
        for sample in samples:
            sample.stamp(self.policy)
        return samples[: request.count]

    def share_limits(self, place: int, among: int) -> None:
        self._pool.share_limits(place, among)

    async def close(self) -> None:
        await self._pool.close()

    def _body(self, request: Request, prefill: str) -> dict[str, Any]:
        sampling = request.sampling
        old_limit = "max_completion_tokens" in self._unsupported
        body: dict[str, Any] = {
            "model": self.settings.model,
            "messages": request.messages,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "max_tokens" if old_limit else "max_completion_tokens": sampling.max_tokens,
        }
        if request.count > 1 and "n" not in self._unsupported:
            body["n"] = request.count
        if "seed" not in self._unsupported:
            body["seed"] = request.seed % 2**31  # some endpoints take only 32 bits
        if sampling.top_k is not None:
            body["top_k"] = sampling.top_k
        if self.settings.chat_template_kwargs and "chat_template_kwargs" not in self._unsupported:
            body["chat_template_kwargs"] = self.settings.chat_template_kwargs
        if prefill:
            body["messages"] = [*request.messages, {"role": "assistant", "content": prefill}]
            body |= {"continue_final_message": True, "add_generation_prompt": False}
        return body | self.settings.extra_body


def _default_url(key_variable: str) -> str:
    """Where the SDK's variables describe both OpenAI and Azure, OPENAI_API_TYPE chooses."""
    named, azure = os.environ.get("OPENAI_BASE_URL"), os.environ.get("AZURE_OPENAI_ENDPOINT")
    has_openai = named or (os.environ.get(key_variable) and not key_variable.startswith("AZURE_"))
    kind = os.environ.get("OPENAI_API_TYPE") or ("openai" if has_openai else "azure")
    return azure if azure and kind == "azure" else named or _OPENAI_URL


def _refused_fields(error: RequestError, body: dict[str, Any]) -> set[str]:
    if error.status != "request_refused":
        return set()
    said = said_by_server(error)
    return {name for name, mention in _DISPENSABLE.items() if name in body and mention.search(said)}


def _samples(reply: dict[str, Any], prefill: str) -> list[Sample]:
    samples = [_sample(choice, prefill) for choice in reply["choices"]]
    if not samples:
        raise ValueError("no choices")
    usage = reply.get("usage") or {}
    if (total := _count(usage.get("completion_tokens"))) is not None:
        # The endpoint counts a request's choices together: share the sum out by length.
        lengths = [len(sample.completion or "") + 1 for sample in samples]
        rest = sum(lengths)
        for sample, length in zip(samples, lengths, strict=True):
            sample.completion_tokens = total * length // rest
            total, rest = total - sample.completion_tokens, rest - length
    if (prompt_tokens := _count(usage.get("prompt_tokens"))) is not None:
        for sample in samples:
            sample.prompt_tokens = prompt_tokens
    return samples


def _count(stated: object) -> int | None:
    return stated if type(stated) is int and 0 <= stated < 2**31 else None


def _sample(choice: dict[str, Any], prefill: str) -> Sample:
    message, finish_reason = choice["message"], str(choice.get("finish_reason") or "stop")
    content = message.get("content")
    if isinstance(content, list):
        content = "".join(part.get("text") or "" for part in content)
    if finish_reason == "content_filter" or (content is None and finish_reason != "length"):
        why = storable(str(message.get("refusal") or f"no content; finish_reason {finish_reason}"))
        return Sample(status="no_content", error=why, finish_reason=finish_reason)
    if finish_reason in ("abort", "error"):
        raise ValueError(f"the server gave up on a reply: {finish_reason}")

    text = content or ""
    if reasoning := message.get("reasoning") or message.get("reasoning_content"):
        still_thinking = finish_reason == "length" and not text
        thinks_first = prefill.lower().startswith("<think>")
        start, resume = (prefill, "") if thinks_first else ("<think>", prefill)
        text = start + reasoning + ("" if still_thinking else f"</think>{resume}{text}")
    else:
        text = prefill + text
        lowered = text.lower()
        if "</think>" in lowered and "<think>" not in lowered:  # the template opened it
            text = "<think>" + text
    if fault := limits.reply_fault(text):
        return Sample(status="reply_too_long", error=fault, finish_reason=finish_reason)
    prefill = prefill if text.startswith(prefill) else ""
    return Sample(completion=storable(text), prefill=prefill, finish_reason=finish_reason)
