"""The base class of engines that work on token ids and load policies: vllm and embedded."""

import asyncio
import math
from abc import abstractmethod
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

from rollmill.pipeline.engines.base import Engine, RequestError, Sample, SampleRequest, with_ids
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.models.chat_format import ChatFormat, EncodedPrompt
from rollmill.pipeline.models.identity import resolve_model
from rollmill.pipeline.models.policy import Policy
from rollmill.pipeline.recipe.engine import EngineSettings
from rollmill.pipeline.text import storable


class RequestGate:
    """Lets a change wait for the requests in flight, while new ones wait for the change."""

    def __init__(self) -> None:
        self._in_flight = self._drainers = 0
        self._open, self._empty = asyncio.Event(), asyncio.Event()
        self._open.set()
        self._empty.set()

    @asynccontextmanager
    async def admit(self) -> AsyncIterator[None]:
        """Around a request. It does not yield to the loop if the gate is open."""
        while self._drainers:
            await self._open.wait()
        self._in_flight += 1
        self._empty.clear()
        try:
            yield
        finally:
            self._in_flight -= 1
            if not self._in_flight:
                self._empty.set()

    @asynccontextmanager
    async def drained(self) -> AsyncIterator[None]:
        """Closes the gate: no request is in flight inside this. It may be nested."""
        self._drainers += 1
        self._open.clear()
        try:
            await self._empty.wait()
            yield
        finally:
            self._drainers -= 1
            if not self._drainers:
                self._open.set()


class TokenEngine(Engine):
    """Applies the chat template and decodes replies itself, so that all give the same rows."""

    def __init__(self, settings: EngineSettings) -> None:
        super().__init__(settings)
        self.base = resolve_model(settings.model, settings.revision)
        self.format = ChatFormat(self.base, settings)
        self.revision = self.base.revision
        self.tokenizer_hash = self.format.tokenizer_hash
        self.template_hash = self.format.template_hash
        self.context_length: int | None = None
        self._requests = RequestGate()
        self._policy_lock = asyncio.Lock()
        self._asleep: AsyncExitStack | None = None  # holds the gate closed

    async def use_policy(self, policy: Policy) -> None:
        async with self._policy_lock:
            await self._change_to(policy)

    async def sleep(self) -> None:
        async with self._policy_lock, AsyncExitStack() as held:
            if self._asleep is None:
                await held.enter_async_context(self._requests.drained())
                await self._free_memory()
                self._asleep = held.pop_all()

    async def wake(self) -> None:
        async with self._policy_lock:
            if self._asleep is not None:
                await self._change_to(self.policy)

    async def _change_to(self, policy: Policy) -> None:
        await self._load_policy(policy)
        if (held := self._asleep) is not None:
            self._asleep = None
            await held.aclose()

    @abstractmethod
    async def _load_policy(self, policy: Policy) -> None:
        """Sets `policy` once it can be sampled from. The engine may be asleep."""

    @abstractmethod
    async def _free_memory(self) -> None: ...

    @property
    def longest_given(self) -> int | None:
        """The most tokens in a sequence that a request gives to be scored."""
        return self.context_length

    def scored_samples(self, request: SampleRequest, logprobs: list[list[float]]) -> list[Sample]:
        """All that was given counts as the request's prompt, and a shared prompt once."""
        prompts = {tuple(own.prompt) for own in request.given}
        tokens = sum(map(len, prompts)) + sum(len(own.completion) for own in request.given)
        if any(math.isnan(value) for own in logprobs for value in own):
            raise RequestError("request_failed", "a log-probability is not a number")
        return [Sample(logprobs=own, prompt_tokens=tokens, completion_tokens=0) for own in logprobs]

    def encode_prompt(self, request: SampleRequest) -> EncodedPrompt:
        prefill = request.sampling.prefill
        if request.top_tokens and "think>" not in prefill:
            prefill = self.format.empty_thinking + prefill
        try:
            return self.format.prompt(request.messages, prefill, request.tools, request.history)
        except InputError as error:  # the template took a plain prompt when it was loaded
            raise RequestError("request_refused", storable(str(error))) from error

    def max_reply_tokens(self, prompt: EncodedPrompt, request: SampleRequest) -> int:
        most, length = request.sampling.max_tokens, len(prompt.token_ids)
        limits = {
            "the model's context": self.context_length,
            "env.max_episode_tokens is": request.context_limit,
        }
        for name, limit in limits.items():
            if limit is not None and (most := min(most, limit - length)) < 1:
                message = f"the prompt has {length} tokens, and {name} {limit}"
                raise RequestError("prompt_too_long", message)
        return most

    def build_sample(
        self,
        request: SampleRequest,
        policy: Policy,
        prompt: EncodedPrompt,
        token_ids: list[int],
        logprobs: list[float],
        finish_reason: str,
        top_logprobs: Sequence[tuple[int, float]] = (),
    ) -> Sample:
        completion = prompt.opening + self.format.text_of(token_ids)
        sample = Sample(
            completion=completion,
            prefill=prompt.opening,
            finish_reason=finish_reason,
            prompt_token_ids=prompt.token_ids,
            completion_token_ids=token_ids,
            logprobs=logprobs,
            logprobs_mode=self.logprobs_mode,
            prompt_tokens=len(prompt.token_ids),
            completion_tokens=len(token_ids),
            top_logprobs=[(self.format.token_text(token), own) for token, own in top_logprobs],
        )
        if request.tools and finish_reason != "length":
            content, calls = self.format.tool_use.parser.parse(completion, request.tools)
            if calls:
                sample.content, sample.tool_calls = content, with_ids(calls, request.messages)
        sample.stamp(policy)
        return sample
