"""The `embedded` engine. Its decoder has a thread, so that scoring and writing go on beside it."""

import asyncio
import logging
import random
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from rollmill.pipeline.engines.base import LaunchPlan, Sample, SampleRequest
from rollmill.pipeline.engines.embedded.adapters import LoraSwitcher, merges_exactly
from rollmill.pipeline.engines.embedded.decoder import Completion, Decoder, Job
from rollmill.pipeline.engines.token_engine import TokenEngine
from rollmill.pipeline.errors import RollmillError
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

_GATHER_S = 0.005


class EmbeddedEngine(TokenEngine):
    logprobs_mode = "processed"

    def __init__(self, settings: EngineSettings) -> None:
        super().__init__(settings)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="decoder")
        self._decoder: Decoder | None = None
        self._switcher: LoraSwitcher | None = None
        self._closing = False

    def launch(self, plan: LaunchPlan) -> None:
        device = find_device(self.settings.device, f"{plan.role}.device")
        log.info("The %s uses %s", plan.role, describe_device(device))

    async def sample(self, request: SampleRequest) -> list[Sample]:
        prompt = self.encode_prompt(request)
        completions = [Completion(random.Random(request.seed + i)) for i in range(request.count)]
        async with self._requests.admit():
            if self._decoder is None:
                raise RollmillError("The embedded engine has no policy, as the last did not load.")
            policy, limit = self.policy, self.max_reply_tokens(prompt, request)
            job = Job(
                prompt.token_ids, request.sampling, limit, completions, request.before_sending
            )
            job.top_tokens = request.top_tokens
            self._decoder.waiting.append(job)
            self._thread.submit(self._decode_all, self._decoder)
            await asyncio.wrap_future(job.done)
        build = partial(self.build_sample, request, policy, prompt)
        return [
            build(own.token_ids, own.logprobs, own.finish_reason, own.top_logprobs)
            for own in completions
        ]

    async def close(self) -> None:
        self._closing = True
        await asyncio.to_thread(self._thread.shutdown, cancel_futures=True)
        self._decoder = self._switcher = None

    async def _load_policy(self, policy: Policy) -> None:
        async with self._requests.drained():
            if not await self._switch_adapter(policy):
                await self._free_memory()
                loading = self._thread.submit(self._load, policy)
                self._decoder, self._switcher = await asyncio.wrap_future(loading)
            self.policy = policy

    async def _switch_adapter(self, policy: Policy) -> bool:
        decoder, switcher = self._decoder, self._switcher
        self._decoder = self._switcher = None  # a change that fails halfway must serve nothing
        if switcher is None or policy.whole:
            return False
        if await asyncio.wrap_future(self._thread.submit(switcher.switch_to, policy.adapter)):
            self._decoder, self._switcher = decoder, switcher
        return self._decoder is not None

    async def _free_memory(self) -> None:
        self._decoder = self._switcher = None
        await asyncio.wrap_future(self._thread.submit(release_memory))

    def _load(self, policy: Policy) -> tuple[Decoder, LoraSwitcher | None]:
        model = policy.model_to_load(self.base)
        network = load_network(model, self.settings.device, self.settings.dtype)
        switcher = None if policy.whole else LoraSwitcher(network, self.base)
        if switcher and policy.adapter and not switcher.switch_to(policy.adapter):
            adapted, switcher = attach_adapter(network, policy.adapter, trainable=False), None
            exact = merges_exactly(network)
            network = adapted.merge_and_unload() if exact else adapted.get_base_model()
        self.context_length = context_length(network)
        return Decoder(network.eval(), self.format.stop_ids, self.settings.batch_tokens), switcher

    def _decode_all(self, decoder: Decoder) -> None:
        # Requests come in bursts, and prompts that join together share their prefix.
        seen = 0
        while seen != (seen := len(decoder.waiting)):
            time.sleep(_GATHER_S)
        try:
            while decoder.busy and not self._closing:
                decoder.step()
        except torch.OutOfMemoryError:
            advice = "lower policy.batch_tokens, sampling.max_tokens or sampling.group_size"
            decoder.fail_all(RollmillError(f"The device ran out of memory: {advice}."))
        except Exception as error:
            decoder.fail_all(error)
