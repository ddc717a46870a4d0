"""Policies change under load on a real vLLM. `make test-vllm` runs this."""

import asyncio
import shutil

import httpx2
import pytest

from rollmill.pipeline.engines.base import LaunchPlan
from rollmill.pipeline.engines.registry import create_engine
from rollmill.pipeline.models.policy import Policy
from rollmill.pipeline.recipe.engine import EngineSettings
from support.random_policies import gaps_to_each, random_policy, request, under_load
from support.tiny_models import make_model_for_vllm

pytestmark = pytest.mark.vllm

HAS_GPU = shutil.which("nvidia-smi") is not None


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model_for_vllm(tmp_path_factory.mktemp("model"), is_tied=HAS_GPU)


def ask(address, route, body=None):
    transport = httpx2.HTTPTransport(uds=address.removeprefix("unix:"))
    with httpx2.Client(transport=transport, timeout=120) as client:
        reply = client.request("POST" if body else "GET", f"http://localhost{route}", json=body)
    return reply.raise_for_status().json()


def test_every_reply_has_the_logprobs_of_the_policy_that_it_names(model, tmp_path):
    # The CPU build refuses the sleep flag. Its routes still stop the scheduler, but free nothing.
    args = ["--enforce-eager"] + ["--no-enable-sleep-mode"] * (not HAS_GPU)
    server = {"args": args, "env": {"VLLM_CPU_KVCACHE_SPACE": "1"}}
    common = {"engine": "vllm", "model": str(model), "dtype": "float32"}
    engine = create_engine(EngineSettings(**common, server=server))
    first, second, last = (random_policy(model, tmp_path, n) for n in (1, 2, 5))
    whole, next_whole, users = (random_policy(model, tmp_path, n, whole=True) for n in (3, 4, 7))
    base, base_again = Policy(0, "base"), Policy(6, "base")
    policies = [base, first, second, whole, next_whole, last, base_again]

    async def swap_and_sleep(root):
        await engine.use_policy(base)
        async with under_load(engine) as (got, change_to):
            for policy in policies:
                await change_to(policy)
                if policy in (second, whole, next_whole):
                    await engine.sleep()
                    assert ask(root, "/is_sleeping")["is_sleeping"]
                if policy in (second, whole):  # the third is woken by its successor
                    await engine.wake()
                    got += [(policy, sample) for sample in await engine.sample(request())]
        config = ask(root, "/server_info")["vllm_config"]  # as the policy check reads it
        assert " dtype=torch.float32," in config and " quantization=None," in config
        assert [card["id"] for card in ask(root, "/v1/models")["data"]] == [str(model)]
        return got

    async def as_a_users_server(root):
        guest = create_engine(EngineSettings(**common).model_copy(update={"base_url": [root]}))
        guest.launch(LaunchPlan(tmp_path / "guest/logs", whole_weights=True))
        await guest.use_policy(users)
        # What a restart leaves: the base model's weights, and no tag.
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(model)}}
        ask(root, "/collective_rpc", reload)
        ask(root, "/update_weight_version", {"new_version": "default"})
        got = [(users, sample) for sample in await guest.sample(request())]
        await guest.close()
        assert ask(root, "/weight_info") == {"weight_version": "default"}
        return got + [(base_again, sample) for sample in await engine.sample(request())]

    async def session():
        try:
            plan = {"overlaps": True, "whole_weights": True, "sleeps": True}
            engine.launch(LaunchPlan(tmp_path / "logs", 8, **plan, gpu_shares={"0": 0.2}))
            root = engine._managed.started[0].url
            return await swap_and_sleep(root) + await as_a_users_server(root)
        finally:
            await engine.close()

    got = asyncio.run(session())
    assert all(sample.version_start >= asked_of.version for asked_of, sample in got)
    gaps = gaps_to_each(model, [*policies, users], got)
    print(
        f"\n{len(got)} replies. By version, the gap to its policy and to the nearest other: {gaps}"
    )
    # A GPU's kernels may round float32 products to TF32.
    assert all(own < (2e-2 if HAS_GPU else 1e-3) and other > 0.1 for own, other in gaps.values())
