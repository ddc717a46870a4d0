"""Admission by the KV cache's room, on the simulated vLLM in virtual time."""

import asyncio
import json
import random
from types import SimpleNamespace

import numpy as np
import pytest

from rollmill.pipeline.engines.admission import Admission
from rollmill.pipeline.engines.base import SampleRequest
from rollmill.pipeline.engines.cache_use import Claim
from rollmill.pipeline.engines.lengths import ReplyLengths, Siblings
from rollmill.pipeline.engines.replies import ReplySampler, Segmenting
from rollmill.pipeline.models.policy import Policy
from rollmill.pipeline.recipe.engine import SamplingSettings
from support.simulated_vllm.replies import Lengths
from support.simulated_vllm.scheduler import Scheduler
from support.simulated_vllm.server import SimulatedVllm
from support.simulated_vllm.virtual_time import run_in_virtual_time

CACHE_TOKENS = 32_000


async def sample_groups(groups, *, admits=True, median=800, system=0, size=8):
    server = SimulatedVllm(scheduler=Scheduler(blocks=CACHE_TOKENS // 16), lengths=Lengths(median))
    admission, seen = Admission(lambda: {server: 1000}), SimpleNamespace(usage=[], running=[])
    if admits:
        admission.set_cache(server, CACHE_TOKENS)

    async def group(index):
        prompt = [7] * system + random.Random(index).choices(range(1, 60), k=33)

        async def segment(replies, most):
            body = {"model": server.model, "prompt": prompt + replies[0].token_ids}
            body |= {"max_tokens": most, "n": len(replies), "seed": replies[0].seed}
            _, answer = await server.handle("/v1/completions", body | {"return_token_ids": True})
            choices = json.loads(answer)["choices"]
            return Policy(0, ""), [(c["token_ids"], [], c["finish_reason"], []) for c in choices]

        request = SampleRequest([], SamplingSettings(), size, index * size)
        await ReplySampler(request, prompt, 4096, Segmenting(256, 16), admission, segment).run()

    async def watch():
        while True:
            await asyncio.sleep(0.1)
            server.catch_up()
            seen.running.append(len(server.scheduler.running))
            if admits:
                used, queue = server.scheduler.usage * CACHE_TOKENS, server.scheduler.waiting
                admission.observe(server, used, has_queue=bool(queue))
                seen.usage += [server.scheduler.usage] * bool(admission.queued)

    watching = asyncio.create_task(watch())
    async with asyncio.TaskGroup() as running:
        for index in range(groups):
            running.create_task(group(index))
            await admission.wait_for_room()
    watching.cancel()
    assert admission.is_idle
    seen.again = sum(server.counters.again.values()) / server.counters.generated
    return seen


def test_the_cache_is_well_used_and_little_is_computed_again():
    seen = run_in_virtual_time(sample_groups(24))
    assert seen.again < 0.03 and np.mean(seen.usage) > 0.6
    assert run_in_virtual_time(sample_groups(24, admits=False)).again > 0.3


def test_a_prefix_that_all_prompts_share_counts_once():
    seen = run_in_virtual_time(sample_groups(150, median=300, system=4000, size=1))
    assert max(seen.running) > 3 * CACHE_TOKENS / 4000


def admitted_at_once(count, *, used=0, limits=(1000,), siblings=1):
    async def run():
        admission = Admission(lambda: dict(enumerate(limits)))
        for server in range(len(limits)):
            admission.set_cache(server, 10_500)
            for _ in range(50):
                admission.observe(server, used, has_queue=False)
        claims = []
        for request in [Siblings() for _ in range(count)]:
            claims += [Claim(request, 100, 900, 16) for _ in range(siblings)]
            admission.ask(claims[-siblings:])
        await asyncio.sleep(0)
        servers = [own.server for own in claims if admission.is_admitted(own)]
        admission.release(claims)
        assert admission.is_idle
        return servers

    return asyncio.run(run())


@pytest.mark.parametrize(("used", "expected"), [(0, 10), (6000, 4), (10_500, 1)])
def test_before_any_reply_has_ended_each_gets_room_for_its_limit(used, expected):
    assert len(admitted_at_once(30, used=used)) == expected


def test_requests_spread_over_servers_within_their_limits_and_siblings_stay_together():
    assert admitted_at_once(9, limits=(1, 3), siblings=2) == [0, 0, 1, 1, 1, 1, 1, 1]


def test_unfinished_replies_and_siblings_count_in_the_chance_to_go_on():
    lengths, rng = ReplyLengths(), random.Random(0)
    for _ in range(1500):  # a third of them are still going at 1,000
        length = 1 + int(rng.expovariate(1 / 900))
        lengths.sampled(Siblings(), 0, min(length, 1000), has_stopped=length <= 1000)
    plain, long, short = Siblings(), Siblings(), Siblings()
    for _ in range(3):
        lengths.sampled(long, 0, 3000, has_stopped=False)
        lengths.sampled(short, 0, 100, has_stopped=True)
    chances = lengths.chances([plain, long, short], np.zeros(3), np.full((3, 1), 900.0))[:, 0]
    assert chances[0] == pytest.approx(1 / np.e, abs=0.03)
    assert chances[1] > 0.7 and chances[2] < 0.15
