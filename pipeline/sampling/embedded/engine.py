"""Runs the decoder in a thread of its own, so that scoring and writing go on beside it."""

import asyncio
import random
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.models.loading import (
    attach_adapter,
    context_length,
    load_network,
    release_memory,
)
from rollmill.pipeline.recipe.engine import EngineSettings
from rollmill.pipeline.sampling.embedded.decoder import Answer, Decoder, Job
from rollmill.pipeline.sampling.engine import Request, Sample
from rollmill.pipeline.sampling.token_engine import TokenEngine
from rollmill.pipeline.store.policies import Policy

_GATHER_S = 0.005


class EmbeddedEngine(TokenEngine):
    logprobs_mode = "processed"

    def __init__(self, settings: EngineSettings) -> None:
        super().__init__(settings)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="decoder")
        self._decoder: Decoder | None = None
        self._closing = False

    async def use_policy(self, policy: Policy) -> None:
        await asyncio.wrap_future(self._thread.submit(self._load, policy))

    async def sample(self, request: Request) -> list[Sample]:
        assert self._decoder is not None
        prompt = self.format.prompt(request.messages, request.sampling.prefill)
        limit = self.reply_limit(prompt, request.sampling.max_tokens)
        answers = [Answer(random.Random(request.seed + i)) for i in range(request.count)]
        job = Job(prompt.token_ids, request.sampling, limit, answers)
        self._decoder.waiting.append(job)
        self._thread.submit(self._decode_all, self._decoder)
        await asyncio.wrap_future(job.done)
        return [self.sample_of(prompt, a.token_ids, a.logprobs, a.finish_reason) for a in answers]

    async def close(self) -> None:
        self._closing = True
        await asyncio.to_thread(self._thread.shutdown, cancel_futures=True)
        self._decoder = None

    def _load(self, policy: Policy) -> None:
        self._decoder = None
        release_memory()
        network = load_network(self.base, self.settings.device, self.settings.dtype)
        if policy.adapter is not None:
            adapted = attach_adapter(network, policy.adapter, trainable=False)
            # Merging is faster, but in 16 bits it would round a small update away.
            exact = network.dtype == torch.float32
            network = adapted.merge_and_unload() if exact else adapted.get_base_model()
        self.context_length = context_length(network)
        self._decoder = Decoder(network.eval(), self.format.stop_ids, self.settings.batch_tokens)
        self.policy = policy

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
