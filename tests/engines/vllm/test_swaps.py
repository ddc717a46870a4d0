"""Policies change while requests are in flight, on a scripted server."""

import asyncio
import itertools
import shutil
from contextlib import asynccontextmanager

import huggingface_hub
import pytest

from rollmill.pipeline.engines.base import LaunchPlan
from rollmill.pipeline.engines.http import pool
from rollmill.pipeline.engines.registry import create_engine
from rollmill.pipeline.engines.vllm import weights as vllm_weights
from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.models.identity import PinnedModel
from rollmill.pipeline.models.policy import Policy
from rollmill.pipeline.recipe.engine import EngineSettings
from support.random_policies import random_policy, request, until
from support.scripted_server import error
from support.tiny_models import make_tokenizer

BASE = Policy(0, "base")


@pytest.fixture(scope="module")
def policies(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("policies")
    return [BASE] + [random_policy(tiny_model(), folder, n, whole=n > 2) for n in (1, 2, 3, 4)]


@pytest.fixture
def vllm(new_server, tiny_model, monkeypatch):
    """It answers no request while its seed is in `held`."""
    monkeypatch.setattr(pool, "FIRST_BACKOFF_S", 0.001)
    server = new_server(tiny_model(), make_tokenizer())
    server.held = set()
    server.intercept = lambda _, body: until(lambda: body["seed"] not in server.held)
    return server


@pytest.fixture
def opened(vllm, tmp_path):
    @asynccontextmanager
    async def open_engine(policy, run="run", whole_weights=False, **settings):
        given = {"engine": "vllm", "model": vllm.model, "base_url": vllm.url}
        engine = create_engine(EngineSettings(**given | settings))
        engine.launch(LaunchPlan(tmp_path / run / "logs", whole_weights=whole_weights))
        try:
            await engine.use_policy(policy)
            yield engine
        finally:
            await engine.close()

    return open_engine


async def held_request(engine, vllm, seed):
    vllm.held.add(seed)
    task = asyncio.create_task(engine.sample(request(seed)))
    await until(lambda: vllm.bodies[-1]["seed"] == seed)
    return task


def assert_from(policy, vllm, seed, samples):
    adapter = policy.adapter and str(policy.adapter)
    assert vllm.sampled_with[seed] == (str(policy.whole or vllm.model), adapter)
    stamps = {(s.policy_id, s.version_start, s.version_end) for s in samples}
    assert stamps == {(policy.policy_id, policy.version, policy.version)}


def test_an_old_adapter_stays_until_its_last_request_has_ended(vllm, opened, policies):
    async def swap():
        async with opened(policies[1]) as engine:
            old = await held_request(engine, vllm, 1)
            await engine.use_policy(policies[2])
            assert_from(policies[2], vllm, 2, await engine.sample(request(2)))
            assert len(vllm.adapters) == 2
            vllm.held.clear()
            assert_from(policies[1], vllm, 1, await old)
            await until(lambda: [*vllm.adapters.values()] == [str(policies[2].folder)])

    asyncio.run(swap())
    assert not vllm.adapters and not vllm.steered


def test_a_request_that_waited_in_the_queue_has_the_policy_that_it_got(vllm, opened, policies):
    async def swap():
        async with opened(BASE, concurrency=1) as engine:
            first = await held_request(engine, vllm, 1)
            queued = asyncio.create_task(engine.sample(request(2)))
            await engine.use_policy(policies[1])
            vllm.held.clear()
            assert_from(BASE, vllm, 1, await first)
            assert_from(policies[1], vllm, 2, await queued)

    asyncio.run(swap())


def test_a_busy_server_is_drained_to_show_an_ignored_adapter(vllm, opened, policies):
    def base_whatever_the_adapter(weights, adapter, prompts):
        rounding = 1e-3 * next(batches) * vllm.in_flight
        return [{0: -1 - rounding}] * len(prompts)

    async def swap():
        async with opened(BASE) as engine:
            running = await held_request(engine, vllm, 1)
            swapping = asyncio.create_task(engine.use_policy(policies[1]))
            await until(lambda: any(own.needs_idle_server for own in engine._checks.values()))
            vllm.held.clear()
            assert_from(BASE, vllm, 1, await running)
            with pytest.raises(RollmillError, match="exactly those of the base model"):
                await swapping

    vllm.top_logprobs, batches = base_whatever_the_adapter, itertools.count(1)
    asyncio.run(swap())


def test_a_restart_during_a_swap_brings_back_only_the_new_adapter(vllm, opened, policies):
    async def swap():
        async with opened(policies[1]) as engine:
            retried = await held_request(engine, vllm, 1)
            await engine.use_policy(policies[2])
            vllm.restart()
            vllm.held.clear()
            assert_from(policies[2], vllm, 1, await retried)
            assert [*vllm.adapters.values()] == [str(policies[2].folder)]

    asyncio.run(swap())


def test_whole_weights_wait_for_requests_and_new_requests_for_them(vllm, opened, policies):
    async def swap():
        async with opened(policies[3], concurrency=2) as engine:
            old = await held_request(engine, vllm, 1)
            vllm.refused_cache_resets = 2
            swapping = asyncio.create_task(engine.use_policy(policies[4]))
            await asyncio.sleep(0.05)
            new = [asyncio.create_task(engine.sample(request(seed))) for seed in (2, 3)]
            await asyncio.sleep(0.05)
            vllm.held.clear()
            await swapping
            assert not vllm.refused_cache_resets
            assert_from(policies[3], vllm, 1, await old)
            assert_from(policies[4], vllm, 3, (await asyncio.gather(*new))[1])
            for seed, policy in enumerate([policies[1], policies[3], BASE, policies[4]], 4):
                await engine.use_policy(policy)
                assert_from(policy, vllm, seed, await engine.sample(request(seed)))

    asyncio.run(swap())
    assert {in_flight for _, in_flight in vllm.steered} == {0}
    assert (vllm.weights, vllm.weight_version) == (vllm.model, "default")


def test_replies_of_a_server_that_fell_back_to_the_base_are_not_kept(vllm, opened, policies):
    async def restart():
        async with opened(policies[3]) as engine:
            tasks = [await held_request(engine, vllm, seed) for seed in (1, 2)]
            vllm.restart()
            vllm.held.remove(1)  # the second is still out when the first finds the loss
            await until(lambda: 1 in vllm.sampled_with)
            await asyncio.sleep(0.05)
            vllm.held.clear()
            for seed, task in enumerate(tasks, 1):
                assert_from(policies[3], vllm, seed, await task)
            assert [route for route, _ in vllm.steered].count("collective_rpc") == 2

            vllm.restart()
            vllm.dev_mode = False
            with pytest.raises(InputError, match="VLLM_SERVER_DEV_MODE=1"):
                await engine.sample(request(3))

    asyncio.run(restart())


def test_a_server_without_the_routes_is_refused_only_for_whole_weights(vllm, opened, policies):
    async def use(policy, **plan):
        async with opened(policy, **plan) as engine:
            return await engine.sample(request(1))

    vllm.dev_mode = False
    assert_from(policies[1], vllm, 1, asyncio.run(use(policies[1])))
    for policy, plan in [(BASE, {"whole_weights": True}), (policies[3], {})]:
        with pytest.raises(InputError, match="Start vLLM with VLLM_SERVER_DEV_MODE=1"):
            asyncio.run(use(policy, **plan))


def test_tied_weights_are_refused_for_a_server_on_a_cpu(vllm, opened, tiny_model):
    async def start(architecture, device):
        vllm.model, vllm.device = str(tiny_model(architecture)), device
        async with opened(BASE, whole_weights=True):
            pass

    asyncio.run(start("gpt2", "cuda"))
    asyncio.run(start("llama", "cpu"))
    with pytest.raises(InputError, match="tied output layer"):
        asyncio.run(start("gpt2", "cpu"))


def test_weights_that_a_killed_run_left_are_noticed(vllm, opened, policies):
    async def come_back():
        async with opened(policies[3]):
            left = vllm.weights, vllm.weight_version
        vllm.weights, vllm.weight_version = left
        with pytest.raises(InputError, match=r"holds the weights of the rollmill run .*/run "):
            async with opened(BASE, run="other"):
                pass
        assert (vllm.weights, vllm.weight_version) == left
        async with opened(BASE) as resumed:
            assert_from(BASE, vllm, 1, await resumed.sample(request(1)))

    asyncio.run(come_back())


def test_a_run_stops_when_another_replaces_its_servers_weights(vllm, opened, policies):
    async def share():
        async with opened(BASE) as first, opened(policies[3], run="other") as second:
            with pytest.raises(InputError, match=r"rollmill run .*/other "):
                await first.sample(request(1))
            assert_from(policies[3], vllm, 2, await second.sample(request(2)))

    asyncio.run(share())


def test_a_cache_that_is_never_reset_stops_the_run_with_a_warning(vllm, opened, policies, caplog):
    async def swap():
        async with opened(policies[3], retries=1):
            pass

    vllm_weights.log.addHandler(caplog.handler)
    vllm.refused_cache_resets = 100
    try:
        with pytest.raises(RollmillError, match="did not drop the prompts"):
            asyncio.run(swap())
    finally:
        vllm_weights.log.removeHandler(caplog.handler)
    assert "with this run's weights: restart it" in caplog.text


def test_a_whole_policy_outlives_its_folder(vllm, opened, policies, tmp_path):
    async def prune():
        async with opened(Policy(3, "copy", folder)) as engine:
            shutil.rmtree(folder)
            await engine.sample(request(1))

    folder = shutil.copytree(policies[3].folder, tmp_path / "copy")
    asyncio.run(prune())
    assert vllm.sampled_with[1] == (str(folder), None)


@pytest.mark.parametrize("default_branch", ["pinned", "newer"])
def test_the_base_comes_back_at_its_pinned_revision(
    vllm, opened, policies, tmp_path, monkeypatch, default_branch
):
    async def swap():
        async with opened(BASE) as engine:
            [weights] = engine._weights.values()
            weights._base = PinnedModel("owner/model", "pinned")
            await engine.use_policy(policies[3])

    (tmp_path / "pinned").mkdir()
    monkeypatch.setattr(
        vllm_weights, "resolve_model", lambda name, _: PinnedModel(name, default_branch)
    )
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda _, revision, **__: str(tmp_path / revision)
    )
    asyncio.run(swap())
    assert vllm.weights == (vllm.model if default_branch == "pinned" else str(tmp_path / "pinned"))


def test_a_retry_has_the_policy_of_the_attempt_that_worked(vllm, opened, policies):
    async def fail_the_first(_, body):
        if body["seed"] in vllm.held:
            await until(lambda: not vllm.held)
            return error(503, "busy")
        return None

    async def swap():
        async with opened(BASE) as engine:
            retried = await held_request(engine, vllm, 1)
            await engine.use_policy(policies[1])
            vllm.held.clear()
            assert_from(policies[1], vllm, 1, await retried)

    vllm.intercept = fail_the_first
    asyncio.run(swap())
