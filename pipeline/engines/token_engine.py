"""The base class of engines that work on token ids and load policies: vllm and embedded."""

import asyncio
import math
from abc import abstractmethod
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from itertools import groupby

from rollmill.pipeline.engines.admission import Admission
from rollmill.pipeline.engines.base import (
    Engine,
    RequestError,
    Sample,
    SampledSegment,
    SampleRequest,
    with_ids,
)
from rollmill.pipeline.engines.replies import Choice, PartialReply, ReplySampler, Segmenting
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.models.chat_format import ChatFormat, EncodedPrompt
from rollmill.pipeline.models.identity import resolve_model
from rollmill.pipeline.models.policy import Policy
from rollmill.pipeline.recipe.engine import EngineSettings
from rollmill.pipeline.text import storable
from rollmill.schemas.records import Segment

# Without a prefix cache, each segment computes all of its reply's earlier tokens again.
UNCACHED_SEGMENT_TOKENS = 2048
_LONG_TOKENS = 1024


class RequestGate:
    """Lets a change wait for the requests in flight, while new ones wait for the change."""

    def __init__(self) -> None:
        self._in_flight = self._drainers = 0
        self._open, self._empty = asyncio.Event(), asyncio.Event()
        self._open.set()
        self._empty.set()

    @property
    def is_drained(self) -> bool:
        return bool(self._drainers) and not self._in_flight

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
        self._admission = Admission()
        self._segmenting = Segmenting(settings.segment_tokens or UNCACHED_SEGMENT_TOKENS)

    async def sample(self, request: SampleRequest) -> list[Sample]:
        if request.given:
            return await self._score(request)
        prompt = self.encode_prompt(request)
        replies = await ReplySampler(
            request,
            prompt.token_ids,
            self.max_reply_tokens(prompt, request),
            self._segmenting if self._may_split(request) else None,
            self._admission,
            partial(self._sample_segment, request, prompt),
            self._server_with(request.history),
            self.logprobs_mode,
        ).run()
        samples = []
        for reply in replies:
            samples.append(self._build_sample(request, prompt, reply))
            if len(reply.token_ids) > _LONG_TOKENS:  # other replies wait for their next request
                await asyncio.sleep(0)
        return samples

    async def wait_for_room(self) -> None:
        await self._admission.wait_for_room()

    @abstractmethod
    async def _score(self, request: SampleRequest) -> list[Sample]: ...

    @abstractmethod
    async def _sample_segment(
        self, request: SampleRequest, prompt: EncodedPrompt, replies: list[PartialReply], size: int
    ) -> tuple[Policy, list[Choice]]:
        """As `ReplySampler.sample_segment`."""

    def _may_split(self, request: SampleRequest) -> bool:
        return request.on_segment is not None

    def _server_with(self, history: Sequence[int]) -> object:
        """The one that has these tokens cached, if there are several."""
        return None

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

    def _build_sample(
        self, request: SampleRequest, prompt: EncodedPrompt, reply: PartialReply
    ) -> Sample:
        sample = Sample(
            prefill=prompt.opening,
            finish_reason=reply.finish_reason,
            prompt_token_ids=prompt.token_ids,
            completion_token_ids=reply.token_ids,
            logprobs=[value for segment in reply.segments for value in segment.logprobs],
            logprobs_mode=self.logprobs_mode,
            prompt_tokens=len(prompt.token_ids),
            completion_tokens=len(reply.token_ids),
            top_logprobs=[
                (self.format.token_text(own), value) for own, value in reply.top_logprobs
            ],
        )
        sample.stamp(self.policy)
        if parts := _parts_by_policy(reply.segments):
            sample.policy_id, sample.version_start = parts[0]["policy_id"], parts[0]["version"]
            sample.version_end = parts[-1]["version"]
            sample.segments = parts if len(parts) > 1 else ()
        if isinstance(reply.error, RequestError):
            sample.status, sample.error = reply.error.status, str(reply.error)
            return sample
        sample.completion = prompt.opening + self.format.text_of(reply.token_ids)
        if request.tools and reply.finish_reason != "length":
            content, calls = self.format.tool_use.parser.parse(sample.completion, request.tools)
            if calls:
                sample.content, sample.tool_calls = content, with_ids(calls, request.messages)
        return sample


def _parts_by_policy(segments: Sequence[SampledSegment]) -> list[Segment]:
    return [
        Segment(
            length=sum(len(own.token_ids) for own in run),
            origin="sampled",
            version=version,
            policy_id=policy_id,
        )
        for (version, policy_id), run in groupby(segments, lambda own: (own.version, own.policy_id))
    ]
