"""The simulated vLLM against a real one with a small cache. `make test-vllm` runs this."""

import asyncio

import httpx2
import pytest
import transformers

from rollmill.pipeline.engines.base import LaunchPlan
from rollmill.pipeline.engines.registry import create_engine
from rollmill.pipeline.recipe.engine import EngineSettings
from support.simulated_vllm.command import from_arguments
from support.simulated_vllm.virtual_time import run_in_virtual_time
from support.simulated_vllm.workloads import ARGUMENTS, run_all
from support.tiny_models import make_tokenizer

pytestmark = pytest.mark.vllm


async def on_real_vllm(model, logs):
    args = [*ARGUMENTS, "--enforce-eager", "--no-async-scheduling"]
    server = {"args": args, "env": {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_SERVER_DEV_MODE": "1"}}
    settings = EngineSettings(engine="vllm", model=str(model), dtype="float32", server=server)
    engine = create_engine(settings)
    try:
        engine.launch(LaunchPlan(logs))
        socket = engine._managed.started[0].url.removeprefix("unix:")
        transport = httpx2.AsyncHTTPTransport(uds=socket)
        async with httpx2.AsyncClient(transport=transport, timeout=120) as client:

            async def ask(path, body):
                method = "GET" if body is None else "POST"
                reply = await client.request(method, f"http://localhost{path}", json=body)
                return reply.raise_for_status().content

            return await run_all(ask, model, poll_s=0.02)
    finally:
        await engine.close()


async def on_the_simulator():
    server, _ = from_arguments(["--model", "simulated", *ARGUMENTS])

    async def ask(path, body):
        return (await server.handle(path, body))[1]

    return await run_all(ask, server.model, poll_s=0.003)  # in every step


def test_both_preempt_hit_and_fill_the_cache_alike(tmp_path):
    tokenizer, model = make_tokenizer(), tmp_path / "model"
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(model)
    tokenizer.save_pretrained(model)

    real, real_chains = asyncio.run(on_real_vllm(model, tmp_path))
    simulated, chains = run_in_virtual_time(on_the_simulator())
    alike = [
        seen <= simulated[name][1].get(generated, set())
        for name, (_, gauges) in real.items()
        for generated, seen in gauges.items()
    ]
    counters = {name: own[0] for name, own in real.items()}
    print(f"\n{real_chains}\n{counters}\n{sum(alike)} of {len(alike)} readings are alike")
    assert real_chains == chains
    assert chains["at the ends of blocks"][1:] == [1, 1, 1]
    assert counters == {name: own[0] for name, own in simulated.items()}
    # vLLM may take a step while it writes out its metrics.
    assert sum(alike) >= 0.9 * len(alike) > 20
