"""The simulated vLLM, on which other tests and the benchmarks rely."""

import asyncio
import json
import random
import statistics

import numpy as np
import pytest

from rollmill.pipeline.engines.base import LaunchPlan
from rollmill.pipeline.engines.registry import create_engine
from rollmill.pipeline.engines.vllm.metrics import read_metrics
from rollmill.pipeline.models.policy import Policy
from rollmill.pipeline.recipe.engine import EngineSettings
from support.random_policies import random_policy, request
from support.simulated_vllm.command import from_arguments
from support.simulated_vllm.machine import vllm_python
from support.simulated_vllm.replies import Lengths, logprob_of
from support.simulated_vllm.scheduler import Scheduler, Sequence
from support.simulated_vllm.server import SimulatedVllm
from support.simulated_vllm.virtual_time import run_in_virtual_time
from support.simulated_vllm.workloads import ARGUMENTS, run_all

PROMPT = [*range(1, 34)]


async def complete(server, prompt, most, **fields):
    body = {"model": server.model, "prompt": prompt, "max_tokens": most, "return_token_ids": True}
    status, reply = await server.handle("/v1/completions", body | fields)
    assert status == 200, reply
    return json.loads(reply)["choices"][0]


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_reply_is_as_long_in_segments_on_any_servers_as_whole(temperature):
    async def reply(size):
        tokens, reason = [], "length"
        while reason == "length":
            server = SimulatedVllm(lengths=Lengths(median=60))
            own = {"seed": len(tokens), "temperature": temperature}
            choice = await complete(server, PROMPT + tokens, size, **own)
            tokens, reason = tokens + choice["token_ids"], choice["finish_reason"]
        return tokens

    whole, *others = (run_in_virtual_time(reply(size)) for size in (9999, 1, 7))
    assert {len(own) for own in others} == {len(whole)} and len(whole) > 14
    assert (others == [whole, whole]) == (temperature == 0)


def test_lengths_have_their_median_and_a_long_tail_and_are_alike_within_a_task():
    groups = np.array([[Lengths().of(task, i) for i in range(8)] for task in range(300)])
    assert statistics.median(groups.flat) == pytest.approx(3000, rel=0.1)
    assert groups.max() == 15_360 and 0.005 < (groups == 15_360).mean() < 0.04
    assert np.log(groups).std(axis=1, ddof=1).mean() == pytest.approx(0.51, abs=0.05)


def test_it_counts_what_a_real_vllm_counted():
    """The figures are vLLM 0.32's, from tests/real_vllm/test_simulator.py."""
    server, _ = from_arguments(["--model", "simulated", *ARGUMENTS])

    async def ask(path, body):
        return (await server.handle(path, body))[1]

    together, chains = run_in_virtual_time(run_all(ask, server.model, poll_s=1))
    preemptions_and_hits = [counters[:2] for counters, _ in together.values()]
    assert preemptions_and_hits == [[0, 256], [0, 0], [6, 0], [17, 2016], [5, 1440]]
    assert [*chains.values()] == [[50, 1, 1, 1], [50, 4, 22, 8], [50, 97]]


def test_jumping_between_events_gives_what_single_steps_give():
    def run(stride):
        rng, scheduler = random.Random(0), Scheduler(blocks=60, max_num_batched_tokens=64)
        sequences, time = [], 0
        for index in range(20):
            prompt, reply = [index % 3] * rng.randint(1, 150), [index + 3] * rng.randint(1, 200)
            sequences.append(Sequence(prompt + reply, len(prompt), rng.choice([None, "a", "b"])))
            scheduler.add(sequences[-1])
        while scheduler.next_event() < float("inf"):
            scheduler.run_until(time := time + stride)
        assert scheduler.usage == 0
        assert scheduler.counters.generated == sum(s.length - s.prompt_length for s in sequences)
        return [s.finished_at for s in sequences], scheduler.counters

    (jumped, counters), (stepped, stepped_counters) = run(1000), run(0.002)
    assert jumped == pytest.approx(stepped)
    assert counters.again == stepped_counters.again and counters.again["evicted"] > 0
    assert counters.preemptions == stepped_counters.preemptions > 0


@pytest.mark.parametrize(
    ("first", "between", "again"),
    [
        (64, None, {}),
        (70, None, {"partial_block": 6}),
        (64, "adapter", {"policy": 96}),
        (64, "sleep", {"policy": 96}),
        (64, "others", {"evicted": 32}),
    ],
)
def test_what_is_computed_again_is_counted_by_its_cause(first, between, again):
    async def run():
        server = SimulatedVllm(scheduler=Scheduler(blocks=21))
        server.adapters["new"] = "folder"
        tokens = (await complete(server, PROMPT, first))["token_ids"]
        if between == "sleep":
            await server.handle("/sleep?level=1")
            await server.handle("/wake_up")
        if between == "others":
            await complete(server, [5] * 256, 1)
        await complete(
            server, PROMPT + tokens, 9, model="new" if between == "adapter" else "simulated"
        )
        return +server.counters.again

    assert run_in_virtual_time(run()) == again


def test_a_client_that_leaves_frees_its_blocks():
    async def run():
        server = SimulatedVllm()
        task = asyncio.create_task(complete(server, PROMPT, 9000, n=4, ignore_eos=True))
        await asyncio.sleep(1)
        during = read_metrics((await server.handle("/metrics"))[1].decode())
        task.cancel()
        await asyncio.sleep(1)
        return during, read_metrics((await server.handle("/metrics"))[1].decode())

    during, after = run_in_virtual_time(run())
    assert during.cache_tokens // 16_384 == 27
    assert during.used_tokens == pytest.approx(during.generated_tokens + 32, abs=4 * 16)
    assert after.used_tokens == 0 and after.generated_tokens == during.generated_tokens > 500


def test_rollmill_starts_it_and_its_logprobs_tell_the_adapter(tiny_model, tmp_path):
    python = vllm_python(tmp_path, speedup=1000, lengths={"median": 20})
    settings = EngineSettings(engine="vllm", model=str(tiny_model()), server={"python": python})
    policies = [Policy(0, "base"), random_policy(tiny_model(), tmp_path, 1)]

    async def run():
        engine = create_engine(settings)
        try:
            engine.launch(LaunchPlan(tmp_path, adapter_rank=8, sleeps=True))
            for policy in policies:
                await engine.use_policy(policy)
                for sample in await engine.sample(request(max_tokens=999)):
                    assert set(sample.logprobs) == {logprob_of(policy.folder)}
                    assert sample.finish_reason == "stop" and sample.logprobs_mode == "processed"
                await engine.sleep()
        finally:
            await engine.close()

    asyncio.run(run())
