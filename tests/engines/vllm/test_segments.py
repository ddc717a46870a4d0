"""Long replies in segments, on the simulated vLLM."""

import asyncio
import itertools
import re
import resource
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

import pytest

from rollmill.pipeline.engines.base import LaunchPlan, RequestError, SampleRequest
from rollmill.pipeline.engines.http import pool
from rollmill.pipeline.engines.registry import create_engine
from rollmill.pipeline.engines.vllm import metrics
from rollmill.pipeline.models.policy import Policy
from rollmill.pipeline.recipe.engine import EngineSettings, SamplingSettings
from rollmill.pipeline.recipe.schema import BudgetSettings
from rollmill.pipeline.rollouts.budget import Budget
from support.random_policies import MESSAGES, random_policy, until
from support.simulated_vllm.metrics import metrics_text
from support.simulated_vllm.replies import Lengths, logprob_of
from support.simulated_vllm.scheduler import Scheduler
from support.simulated_vllm.server import SimulatedVllm
from support.simulated_vllm.serving import serving

LONG = Lengths(median=900, task_sigma=0, reply_sigma=0.1)


class Server(SimulatedVllm):
    """`intercept(body)` may wait, and may give a status and bytes in place of the reply."""

    def __init__(self, model, scheduler=None, **options):
        super().__init__(model, scheduler, lengths=LONG, speedup=1e4, **options)
        self.bodies, self.intercept = [], None

    async def handle(self, path, body=None):
        if body and body.get("top_k") == -1 and "stop_token_ids" in body:
            self.bodies.append(body)
            if self.intercept and (answer := await self.intercept(body)):
                return answer
        return await super().handle(path, body)


@pytest.fixture
def server(tiny_model, monkeypatch):
    monkeypatch.setattr(pool, "FIRST_BACKOFF_S", 0.001)
    return Server(tiny_model())


@pytest.fixture
def opened(tmp_path):
    @asynccontextmanager
    async def open_engine(*servers, **settings):
        async with AsyncExitStack() as stack:
            urls = [await stack.enter_async_context(serving(own)) for own in servers]
            given = {"engine": "vllm", "model": servers[0].model, "base_url": urls}
            engine = create_engine(EngineSettings(**given | settings))
            engine.launch(LaunchPlan(tmp_path / "logs"))
            stack.push_async_callback(engine.close)
            await engine.use_policy(Policy(0, "base"))
            yield engine

    return open_engine


@pytest.fixture
def sample(opened):
    def run(request, *servers, **settings):
        async def once():
            async with opened(*servers, **settings) as engine:
                return await engine.sample(request)

        return asyncio.run(once())

    return run


def long_request(count=1, seed=0, journal=None, **sampling):
    journal = {} if journal is None else journal
    return SampleRequest(
        *(MESSAGES, SamplingSettings(**{"max_tokens": 4000} | sampling), count, seed),
        on_segment=lambda index, segment: journal.setdefault(index, []).append(segment),
    )


@pytest.mark.parametrize("max_tokens", [4000, 700])
def test_a_greedy_reply_is_the_same_in_segments_and_nothing_is_computed_again(
    server, sample, max_tokens
):
    request = long_request(temperature=0, max_tokens=max_tokens)
    [split] = sample(request, server)
    assert len(server.bodies) >= 3 and not +server.counters.again
    assert max(body["max_tokens"] for body in server.bodies) < 192 + 16
    assert [split] == sample(replace(request, on_segment=None), server)
    assert (split.finish_reason == "length") == (split.completion_tokens == 700 == max_tokens)


def test_no_two_segments_share_a_seed_and_a_seed_decides_the_replies(server, sample):
    first = sample(long_request(4), server)
    seeds = [body["seed"] + i for body in server.bodies for i in range(body["n"])]
    assert len(set(seeds)) == len(seeds) > 12
    assert sample(long_request(4), server) == first != sample(long_request(4, seed=4), server)


def test_a_stop_string_is_found_across_two_segments(server, sample):
    request = long_request(temperature=0)
    [whole] = sample(request, server)
    [first] = sample(long_request(temperature=0, max_tokens=100), server)
    cut = len(first.completion)
    stop = whole.completion[cut - 4 : cut + 3]
    [stopped] = sample(request, server, segment_tokens=100, extra_body={"stop": ["??", stop]})
    assert stopped.completion_token_ids == whole.completion_token_ids[:103]
    assert (stopped.finish_reason, len(stopped.logprobs)) == ("stop", 103)


@pytest.mark.parametrize(
    ("settings", "is_split"),
    [
        ({"extra_body": {"presence_penalty": 1.5}}, False),
        ({"extra_body": {"min_tokens": 300}}, False),
        ({"requests_per_minute": 1e6}, False),
        ({"extra_body": {"repetition_penalty": 1.1}}, True),
    ],
)
def test_a_reply_is_not_split_where_that_would_change_it(server, sample, settings, is_split):
    sample(long_request(), server, **settings)
    assert (len(server.bodies) > 1) == is_split


@pytest.mark.parametrize(
    "options", [{"has_metrics": False}, {"scheduler": Scheduler(prefix_caching=False)}]
)
def test_segments_are_longer_without_a_prefix_cache_that_is_known(tiny_model, sample, options):
    server = Server(tiny_model(), **options)
    server.lengths = replace(LONG, median=3000)
    assert {own.finish_reason for own in sample(long_request(2, max_tokens=9000), server)} == {
        "stop"
    }
    assert [(body["n"], body["max_tokens"]) for body in server.bodies] == [
        (2, 2048),
        (1, 2048),
        (1, 2048),
    ]


def test_a_new_policy_takes_over_in_mid_reply(server, opened, tiny_model, tmp_path):
    policy = random_policy(tiny_model(), tmp_path, 1)

    async def run():
        async with opened(server) as engine:

            async def hold_second_segment(_):
                await until(lambda: len(server.bodies) != 2 or engine.policy == policy)

            server.intercept = hold_second_segment
            sampling = asyncio.create_task(engine.sample(long_request()))
            await until(lambda: len(server.bodies) == 2)
            await engine.use_policy(policy)  # it would never return if it drained
            return await sampling

    [sample] = asyncio.run(run())
    old = sum(body["max_tokens"] for body in server.bodies[:2])
    new = sample.completion_tokens - old
    assert (sample.version_start, sample.version_end, sample.policy_id) == (0, 1, "base")
    assert [(own["length"], own["policy_id"]) for own in sample.segments] == [
        (old, "base"),
        (new, policy.policy_id),
    ]
    assert sample.logprobs == [logprob_of()] * old + [logprob_of(policy.folder)] * new


def test_a_reply_goes_on_from_its_own_segments_and_from_no_others(server, sample):
    whole = sample(long_request(2, journal=(journal := {})), server)
    begun = {0: journal[0][:2], 1: journal[0][:2]}
    before = server.counters.generated
    assert sample(replace(long_request(2), begun=begun), server) == whole
    saved = sum(own.completion_tokens for own in whole) - (server.counters.generated - before)
    assert saved == begun[0][-1].end - 4  # the engine's probe


def test_a_timeout_costs_one_segment(server, sample):
    async def hang_once(_):
        await asyncio.sleep(60 * (len(server.bodies) == 3))

    [undisturbed] = sample(long_request(), Server(server.model))
    server.intercept = hang_once
    assert sample(long_request(), server, timeout_s=0.5) == [undisturbed]
    del server.bodies[3]  # the check that the server works
    lengths = [len(body["prompt"]) for body in server.bodies]
    assert lengths == sorted(lengths) and lengths[2] == lengths[3] < lengths[4]


@pytest.mark.parametrize("is_working", [True, False])
def test_a_whole_reply_has_time_while_its_server_generates(server, sample, monkeypatch, is_working):
    monkeypatch.setattr(metrics, "POLL_INTERVAL_S", 0.01)

    async def outlast_the_timeout(_):
        for _ in range(100):
            server.counters.generated += is_working
            await asyncio.sleep(0.01)

    server.intercept = outlast_the_timeout
    request = replace(long_request(max_tokens=15_000), on_segment=None)
    if is_working:
        assert sample(request, server, timeout_s=0.4, retries=0)[0].finish_reason == "stop"
    else:
        with pytest.raises(RequestError, match="in time"):
            sample(request, server, timeout_s=0.4, retries=0)


def test_a_reply_that_fails_for_good_keeps_its_tokens_and_costs_no_other(server, sample):
    async def refuse_one(_):
        return len(server.bodies) == 3 and (400, b'{"error": {"message": "no"}}')

    server.intercept = refuse_one
    good, failed = sorted(sample(long_request(2), server), key=lambda own: own.status)
    assert (good.status, good.finish_reason) == ("ok", "stop")
    assert (failed.status, failed.completion) == ("request_refused", None)
    assert len(failed.logprobs) == failed.completion_tokens == server.bodies[0]["max_tokens"]


@pytest.mark.parametrize("one_dies", [False, True])
def test_a_reply_stays_on_its_server_unless_that_dies(server, opened, one_dies):
    other = Server(server.model)

    async def die(_):
        return one_dies and len(other.bodies) > 6 and (503, b"down")

    async def run():
        async with opened(server, other) as engine:
            requests = (long_request(seed=seed) for seed in range(8))
            return [*itertools.chain(*await asyncio.gather(*map(engine.sample, requests)))]

    other.intercept = die
    samples = asyncio.run(run())
    assert {own.finish_reason for own in samples} == {"stop"} and other.begun and server.begun
    generated = server.counters.generated + other.counters.generated - 8  # the probes
    assert generated == sum(own.completion_tokens for own in samples)
    prefilled = server.counters.prefilled + other.counters.prefilled
    assert (prefilled > 2 * samples[0].prompt_tokens + 256) == one_dies


def test_replies_that_wait_outside_the_server_leave_no_room_for_more(
    tiny_model, opened, monkeypatch
):
    monkeypatch.setattr(metrics, "POLL_INTERVAL_S", 0.001)
    server = Server(tiny_model(), Scheduler(blocks=256))
    polls, route = [], server._route_metrics
    server._route_metrics = lambda body: polls.append(body) or route(body)

    async def run():
        async with opened(server) as engine:
            async with engine._requests.drained():  # as while it sleeps, or loads whole weights
                requests = (long_request(seed=seed, max_tokens=300) for seed in range(30))
                sampling = asyncio.gather(*map(engine.sample, requests))
                await asyncio.sleep(0)
                at_first = engine._admission.queued
                await until(lambda: len(polls) > 15)
                assert engine._admission.queued == at_first > 0
            await sampling

    asyncio.run(run())


@pytest.mark.parametrize(("hard", "at_once"), [(8, 4), (resource.RLIM_INFINITY, 12)])
def test_segments_in_flight_stay_within_the_limit_on_open_files(
    server, sample, monkeypatch, hard, at_once
):
    limits, running, most = [(8, hard)], [], []
    monkeypatch.setattr(resource, "getrlimit", lambda _: limits[-1])
    monkeypatch.setattr(resource, "setrlimit", lambda _, own: limits.append(own))

    async def count(body):
        running.append(body)
        most.append(len(running))
        await until(lambda: body["n"] > 1 or max(most) >= at_once)
        await asyncio.sleep(0.02)
        running.pop()

    server.intercept = count
    sample(long_request(12, max_tokens=300), server)
    assert max(most) == at_once


def test_a_data_parallel_server_is_not_relied_on_for_a_cached_prefix():
    text = metrics_text("model", Scheduler(), {"stop": 0, "length": 0, "abort": 0})
    both = re.sub(r'(.*engine=")0(".*\n)', r"\g<0>\g<1>1\2", text)
    one, two = metrics.read_metrics(text), metrics.read_metrics(both)
    assert two.cache_tokens == 2 * one.cache_tokens
    assert one.caches_prefixes and not two.caches_prefixes


def test_segments_with_another_kind_of_logprobs_are_sampled_and_charged_again(server, opened):
    class Counted(Budget):
        tokens = 0

        def charge(self, tokens, dollars):
            self.tokens += tokens

        def check(self):
            pass

    async def run():
        async with opened(server, segment_tokens=100) as engine:
            await engine.sample(long_request(journal=(journal := {}), max_tokens=300))
        async with opened(server, segment_tokens=300) as engine:
            engine.logprobs_mode = {"raw": "processed", "processed": "raw"}[engine.logprobs_mode]
            budget = Counted(BudgetSettings())
            await budget.sample(engine, replace(long_request(max_tokens=300), begun=journal))
            return budget.tokens

    assert asyncio.run(run()) >= server.bodies[-1]["max_tokens"] == 300
