"""Random policies, and a steady load of requests to change them under."""

import asyncio
import dataclasses
import itertools
from contextlib import asynccontextmanager

import peft
import torch

from rollmill.pipeline.engines.base import SampleRequest
from rollmill.pipeline.models.policy import Policy
from rollmill.pipeline.recipe.engine import SamplingSettings
from support.tiny_models import largest_logprob_gap, load_plain

# Longer than a block of vLLM's prefix cache, so that a stale cache shows.
MESSAGES = [{"role": "user", "content": "Count. " * 24 + "\nLetter: a\nText: banana"}]


def request(seed=0, max_tokens=8):
    return SampleRequest(MESSAGES, SamplingSettings(max_tokens=max_tokens), 2, seed)


def random_policy(model, folder, version, *, whole=False):
    network = load_plain(model)
    torch.manual_seed(version)
    if whole:
        for weight in network.parameters():
            weight.data += 0.05 * torch.randn_like(weight)
    else:
        lora = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
        network = peft.get_peft_model(network, lora)
    network.save_pretrained(folder / str(version))
    return Policy.of(version, "base", folder / str(version))


async def until(condition, timeout_s=120):
    async with asyncio.timeout(timeout_s):
        while not condition():
            await asyncio.sleep(0.005)


@asynccontextmanager
async def under_load(engine, clients=4):
    """Yields the samples, each with the policy that was current when it was asked for, and a swap.

    The swap changes the policy, and waits until every client has had an answer from it.
    """
    got, latest, seeds, ended = [], [None] * clients, itertools.count(0, 2), False

    async def client(number):
        while not ended:
            asked_of = engine.policy
            samples = await engine.sample(request(next(seeds), 4 + 4 * number))
            got.extend((asked_of, sample) for sample in samples)
            latest[number] = asked_of

    async def swap(policy):
        await engine.use_policy(policy)
        await until(lambda: set(latest) == {policy})

    async with asyncio.TaskGroup() as tasks:
        for number in range(clients):
            tasks.create_task(client(number))
        yield got, swap
        ended = True


def gaps_to_each(model, policies, got):
    """For each policy, the largest gap of its samples to itself, and the least to any other."""
    networks = {p: load_plain(p.whole or model, p.adapter) for p in policies}
    gaps = {}
    for policy in policies:
        stamp = (policy.policy_id, policy.version, policy.version)
        rows = [
            dataclasses.asdict(sample) | {"temperature": 1.0}
            for _, sample in got
            if (sample.policy_id, sample.version_start, sample.version_end) == stamp
        ]
        others = [
            largest_logprob_gap(networks[p], rows[:8])
            for p in policies
            if p.folder != policy.folder
        ]
        gaps[policy.version] = (largest_logprob_gap(networks[policy], rows), min(others))
    return gaps
