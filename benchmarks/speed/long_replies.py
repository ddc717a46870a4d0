"""Replies of 8,000 tokens with log-probabilities, from a scripted server that answers at once."""

import asyncio
import statistics
import tempfile
import time
from unittest import mock

import aiohttp
import orjson
from instant_server import instant_server

import rollmill
from rollmill.pipeline.run import round_sampler
from speed.rows import Row

MODEL, TOKENS, GROUP_SIZE, GROUPS, IN_FLIGHT = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    8000,
    8,
    96,
    16,
)


async def watched(work):
    """Its tokens a second, and the longest that a timer on the same event loop was late."""
    delays = []

    async def tick():
        while True:
            before = time.monotonic()
            await asyncio.sleep(0.001)
            delays.append(time.monotonic() - before)

    ticking, started = asyncio.create_task(tick()), time.monotonic()
    await work
    ticking.cancel()
    return GROUPS * GROUP_SIZE * TOKENS / (time.monotonic() - started), 1000 * max(delays)


def ours(url):
    figures, run_groups = [], round_sampler.run_groups

    async def timed(*arguments, **keywords):
        figures.extend(await watched(run_groups(*arguments, **keywords)))

    fields = {"sampling.max_tokens": TOKENS, "policy.concurrency": IN_FLIGHT}
    fields["max_format_error_rate"] = 1  # the replies are random tokens
    flags = {"model": MODEL, "base_url": url, "groups": GROUPS, "group_size": GROUP_SIZE}
    with (
        tempfile.TemporaryDirectory() as out,
        mock.patch.object(round_sampler, "run_groups", timed),
    ):
        run = rollmill.generate("letter-counting", level=1, set=fields, out=out, **flags)
        stored = rollmill.query(run, "SELECT sum(len(logprobs)) FROM rollouts").item()
    assert stored == GROUPS * GROUP_SIZE * TOKENS
    return figures


async def bare(url):
    body = {"prompt": [1], "n": GROUP_SIZE, "max_tokens": TOKENS}

    async def ask(session):
        for _ in range(GROUPS // IN_FLIGHT):
            async with session.post(f"{url}/completions", json=body) as reply:
                orjson.loads(await reply.read())

    async with aiohttp.ClientSession() as session:
        return await watched(asyncio.gather(*(ask(session) for _ in range(IN_FLIGHT))))


def measure(repeats):
    with instant_server("--tokens", TOKENS, "--model", MODEL) as url:
        turns = [(*ours(url), *asyncio.run(bare(url))) for _ in range(repeats)]
    rate, stall, bare_rate, bare_stall = map(statistics.median, zip(*turns, strict=True))
    work, other = "Replies of 8,000 tokens (scripted)", "aiohttp, only parsing"
    yield Row(work, rate, "tokens/s", other, bare_rate, None)
    yield Row("The event loop's longest stall there", stall, "ms", other, bare_stall, None, True)
