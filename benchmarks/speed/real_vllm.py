"""Tokens a second from a real vLLM: `generate`, against a bare client sending the same requests."""

import asyncio
import contextlib
import itertools
import os
import tempfile
import time
from pathlib import Path

import aiohttp

import rollmill
from rollmill.pipeline.engines.base import LaunchPlan, SampleRequest
from rollmill.pipeline.engines.vllm.launcher import vllm_command
from rollmill.pipeline.engines.vllm.protocol import sampling_fields
from rollmill.pipeline.hashing import stable_seed
from rollmill.pipeline.models.chat_format import ChatFormat
from rollmill.pipeline.models.identity import resolve_model
from rollmill.pipeline.processes.child import HOST, LocalServer
from rollmill.pipeline.store.run_settings import Invocation, resolve
from speed.rows import Row, medians

ON_A_CPU = {
    "policy.dtype": "float32",
    # On a CPU, vLLM 0.32 crashes when it splits the prompt of a seeded request.
    "policy.server.args": [
        "--max-model-len=1024",
        "--enforce-eager",
        "--no-enable-chunked-prefill",
    ],
    "policy.server.env.VLLM_CPU_KVCACHE_SPACE": "2",
    "sampling.max_tokens": 32,
    "sampling.prefill": "<think>",
    "groups": 4,
}
_PROMPTS = "SELECT task_index, prompt_token_ids FROM rollouts WHERE sample_index = 0 ORDER BY 1"
_RATE = """
SELECT (SELECT sum(completion_tokens) FROM rollouts) / value
FROM metrics WHERE stage = 'generate' AND name = 'seconds'
"""


async def bare_client(url, recipe, prompts, stop_ids):
    slots = asyncio.Semaphore(recipe.policy.concurrency)
    sampling, no_limit = recipe.sampling, aiohttp.ClientTimeout()

    async def tokens(session, index, prompt):
        seed = stable_seed(recipe.seed, "train", index, "sampling")
        body = sampling_fields(SampleRequest([], sampling, sampling.group_size, seed))
        body |= {"model": recipe.policy.model, "prompt": prompt, "stop_token_ids": stop_ids}
        body["max_tokens"] = sampling.max_tokens
        async with slots, session.post(f"{url}/v1/completions", json=body) as reply:
            return sum(len(choice["token_ids"]) for choice in (await reply.json())["choices"])

    async with aiohttp.ClientSession(timeout=no_limit, raise_for_status=True) as session:
        started = time.monotonic()
        counts = await asyncio.gather(*(tokens(session, *own) for own in prompts))
        return sum(counts) / (time.monotonic() - started)


async def forget_prompts(url):
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        await session.post(f"{url}/reset_prefix_cache")


def compare(repeats, fields, *, small, during_ours=contextlib.nullcontext):
    fields = {"policy.engine": "vllm", "curriculum.level": 1 if small else 3, **fields}
    fields["policy.server.env.VLLM_SERVER_DEV_MODE"] = "1"
    recipe = resolve(Invocation("generate", "letter-counting", small, fields), None)[1]
    model = resolve_model(recipe.policy.model, None)
    stop_ids = sorted(ChatFormat(model, recipe.policy).stop_ids)
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as cleanup:
        # On a port, as a user's server is, so that both clients and every repeat can use it.
        command, env = vllm_command(recipe.policy, model, None, LaunchPlan(Path(scratch)))
        server = LocalServer(
            "vLLM",
            lambda port: [*command, "--host", HOST, "--port", str(port)],
            log=Path(scratch, "vllm.log"),
            env=env,
        )
        cleanup.callback(server.stop)
        cleanup.callback(server.raise_if_dead)  # with the end of its log
        server.wait_until_ready("/health", recipe.policy.server.start_timeout_s)
        folders, prompts = (Path(scratch, f"run-{n}") for n in itertools.count()), []

        def ours():
            asyncio.run(forget_prompts(server.url))
            flags = {"small": small, "base_url": server.url, "seed": recipe.seed, "set": fields}
            with during_ours():
                run = rollmill.generate("letter-counting", out=next(folders), **flags)
            prompts[:] = rollmill.query(run, _PROMPTS).rows()
            return rollmill.query(run, _RATE).item()

        def bare():
            asyncio.run(forget_prompts(server.url))
            return asyncio.run(bare_client(server.url, recipe, prompts, stop_ids))

        if small:
            ours()  # the first requests are slow
        rates = medians({"ours": ours, "bare": bare}, repeats)
    work = f"Sampling on a real vLLM ({'CPU' if small else 'GPU'})"
    return Row(work, rates["ours"], "tokens/s", "a bare client", rates["bare"], 0.95)


def measure(repeats):
    os.environ.setdefault("ROLLMILL_VLLM_PYTHON", str(Path(".venv-vllm/bin/python").absolute()))
    yield compare(repeats, ON_A_CPU, small=True)
