"""The `embedded` engine. Its decoder has a thread, so that scoring and writing go on beside it."""

import asyncio
import logging
import random
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import torch

from rollmill.pipeline.engines.base import EngineLoad, LaunchPlan, Sample, SampleRequest
from rollmill.pipeline.engines.embedded.adapters import LoraSwitcher, merges_exactly
from rollmill.pipeline.engines.embedded.decoder import Completion, Decoder, Job
from rollmill.pipeline.engines.embedded.token_scorer import ScoringJob, TokenScorer
from rollmill.pipeline.engines.replies import Choice, PartialReply
from rollmill.pipeline.engines.token_engine import TokenEngine
from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.models.chat_format import EncodedPrompt
from rollmill.pipeline.models.devices import describe_device, find_device
from rollmill.pipeline.models.loading import (
    attach_adapter,
    context_length,
    load_network,
    release_memory,
)
from rollmill.pipeline.models.policy import Policy
from rollmill.pipeline.recipe.engine import EngineSettings

log = logging.getLogger(__name__)

_T = TypeVar("_T")

_GATHER_S = 0.005


class _Loaded(NamedTuple):
    decoder: Decoder
    scorer: TokenScorer
    switcher: LoraSwitcher | None


class EmbeddedEngine(TokenEngine):
    logprobs_mode = "processed"

    def __init__(self, settings: EngineSettings) -> None:
        super().__init__(settings)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="decoder")
        self._loaded: _Loaded | None = None
        self._role, self._closing = "policy", False
        self._in_flight = 0
        self.counts.update(computed_again=0, preemptions=0)

    def launch(self, plan: LaunchPlan) -> None:
        self._role = plan.role
        device = find_device(self.settings.device, f"{plan.role}.device")
        log.info("The %s uses %s", plan.role, describe_device(device))

    def load(self) -> EngineLoad:
        loaded = self._loaded
        return EngineLoad([self._in_flight], len(loaded.decoder.waiting) if loaded else 0)

    async def close(self) -> None:
        self._closing = True
        await asyncio.to_thread(self._thread.shutdown, cancel_futures=True)
        self._loaded = None

    async def _sample_segment(
        self, request: SampleRequest, prompt: EncodedPrompt, replies: list[PartialReply], size: int
    ) -> tuple[Policy, list[Choice]]:
        before = replies[0].token_ids
        completions = [Completion(_stream_after(own.seed, len(before))) for own in replies]
        async with self._requests.admit():
            decoder, policy = self._serving().decoder, self.policy
            tokens = prompt.token_ids + before
            job = Job(tokens, request.sampling, size, completions, request.before_sending)
            job.top_tokens = request.top_tokens
            job.computed_before = max(0, len(tokens if before else request.history) - 1)
            decoder.waiting.append(job)
            await self._wait_for(job.done, decoder, len(replies))
        self.counts["computed_again"] += job.computed_again
        return policy, [
            (own.token_ids, own.logprobs, own.finish_reason, own.top_logprobs)
            for own in completions
        ]

    async def _score(self, request: SampleRequest) -> list[Sample]:
        async with self._requests.admit():
            scorer = self._serving().scorer
            scorer.waiting.append(job := ScoringJob(request.given, request.before_sending))
            scores = await self._wait_for(job.done, scorer, len(request.given))
            return self.scored_samples(request, scores)

    async def _wait_for(self, done: Future[_T], queue: Decoder | TokenScorer, replies: int) -> _T:
        self._thread.submit(self._work_off, queue)
        self._in_flight += replies
        try:
            return await asyncio.wrap_future(done)
        finally:
            self._in_flight -= replies

    def _serving(self) -> _Loaded:
        if self._loaded is None:
            raise RollmillError("The embedded engine has no policy, as the last did not load.")
        return self._loaded

    async def _load_policy(self, policy: Policy) -> None:
        async with self._requests.drained():
            if not await self._switch_adapter(policy):
                await self._free_memory()
                loading = self._thread.submit(self._load, policy)
                self._loaded = await asyncio.wrap_future(loading)
            self.policy = policy

    async def _switch_adapter(self, policy: Policy) -> bool:
        loaded, self._loaded = self._loaded, None  # a change that fails halfway must serve nothing
        if loaded is None or (switcher := loaded.switcher) is None or policy.whole:
            return False
        if await asyncio.wrap_future(self._thread.submit(switcher.switch_to, policy.adapter)):
            self._loaded = loaded
        return self._loaded is not None

    async def _free_memory(self) -> None:
        self._loaded = None
        await asyncio.wrap_future(self._thread.submit(release_memory))

    def _load(self, policy: Policy) -> _Loaded:
        model = policy.model_to_load(self.base)
        network = load_network(model, self.settings.device, self.settings.dtype)
        switcher = None if policy.whole else LoraSwitcher(network, self.base)
        if switcher and policy.adapter and not switcher.switch_to(policy.adapter):
            adapted, switcher = attach_adapter(network, policy.adapter, trainable=False), None
            exact = merges_exactly(network)
            network = adapted.merge_and_unload() if exact else adapted.get_base_model()
        self.context_length = context_length(network)
        tokens = self.settings.batch_tokens
        decoder = Decoder(network.eval(), self.format.stop_ids, tokens)
        return _Loaded(decoder, TokenScorer(network, tokens), switcher)

    def _work_off(self, queue: Decoder | TokenScorer) -> None:
        # Requests come in bursts, and prompts that join together share their prefix.
        seen = 0
        while seen != (seen := len(queue.waiting)):
            time.sleep(_GATHER_S)
        try:
            while queue.busy and not self._closing:
                queue.step()
        except torch.OutOfMemoryError:
            advice = f"lower {self._role}.batch_tokens, sampling.max_tokens or sampling.group_size"
            queue.fail_all(RollmillError(f"The device ran out of memory: {advice}."))
        except Exception as error:
            queue.fail_all(error)


def _stream_after(seed: int, tokens: int) -> random.Random:
    """Each token takes one number, so a reply is the same whole or in segments."""
    stream = random.Random(seed)
    for _ in range(tokens):
        stream.random()
    return stream
