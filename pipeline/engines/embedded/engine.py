"""Runs the decoder in a thread of its own, so that scoring and writing go on beside it."""

import asyncio
import logging
import random
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from rollmill.pipeline.engines.base import LaunchPlan, Sample, SampleRequest
from rollmill.pipeline.engines.embedded.adapters import Adaptable, merges_exactly
from rollmill.pipeline.engines.embedded.decoder import Answer, Decoder, Job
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
        self._adaptable: Adaptable | None = None
        self._closing = False

    def launch(self, plan: LaunchPlan) -> None:
        device = find_device(self.settings.device, f"{plan.role}.device")
        log.info("The %s uses %s", plan.role, describe_device(device))

    async def sample(self, request: SampleRequest) -> list[Sample]:
        prompt = self.prompt_of(request)
        answers = [Answer(random.Random(request.seed + i)) for i in range(request.count)]
        async with self._requests.passing():
            if self._decoder is None:
                raise RollmillError("The embedded engine has no policy, as the last did not load.")
            policy, limit = self.policy, self.reply_limit(prompt, request.sampling.max_tokens)
            job = Job(prompt.token_ids, request.sampling, limit, answers, request.before_sending)
            self._decoder.waiting.append(job)
            self._thread.submit(self._decode_all, self._decoder)
            await asyncio.wrap_future(job.done)
        return [
            self.sample_of(policy, prompt, a.token_ids, a.logprobs, a.finish_reason)
            for a in answers
        ]

    async def close(self) -> None:
        self._closing = True
        await asyncio.to_thread(self._thread.shutdown, cancel_futures=True)
        self._decoder = self._adaptable = None

    async def _serve(self, policy: Policy) -> None:
        async with self._requests.closed():
            if not await self._adapt_to(policy):
                await self._free_memory()
                loading = self._thread.submit(self._load, policy)
                self._decoder, self._adaptable = await asyncio.wrap_future(loading)
            self.policy = policy

    async def _adapt_to(self, policy: Policy) -> bool:
        decoder, adaptable = self._decoder, self._adaptable
        self._decoder = self._adaptable = None  # a change that fails halfway must serve nothing
        if adaptable is None or policy.whole:
            return False
        if await asyncio.wrap_future(self._thread.submit(adaptable.change_to, policy.adapter)):
            self._decoder, self._adaptable = decoder, adaptable
        return self._decoder is not None

    async def _free_memory(self) -> None:
        self._decoder = self._adaptable = None
        await asyncio.wrap_future(self._thread.submit(release_memory))

    def _load(self, policy: Policy) -> tuple[Decoder, Adaptable | None]:
        model = policy.model_to_load(self.base)
        network = load_network(model, self.settings.device, self.settings.dtype)
        adaptable = None if policy.whole else Adaptable(network, self.base)
        if adaptable and policy.adapter and not adaptable.change_to(policy.adapter):
            adapted, adaptable = attach_adapter(network, policy.adapter, trainable=False), None
            exact = merges_exactly(network)
            network = adapted.merge_and_unload() if exact else adapted.get_base_model()
        self.context_length = context_length(network)
        return Decoder(network.eval(), self.format.stop_ids, self.settings.batch_tokens), adaptable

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
