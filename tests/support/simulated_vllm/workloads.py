"""Requests that a real vLLM and the simulated one are both given, to compare their metrics.

`ask(path, body)` gives a response's bytes. A body of None makes it a GET.
"""

import asyncio
import json
import random
import re

ARGUMENTS = ["--block-size", "32", "--num-gpu-blocks-override", "64", "--max-model-len", "1024"]
ARGUMENTS += ["--max-num-batched-tokens", "256", "--max-num-seqs", "16"]
COUNTERS = ("num_preemptions_total", "prefix_cache_hits_total", "prompt_tokens_total")
COUNTERS += ("generation_tokens_total",)
GAUGES = ("kv_cache_usage_perc", "num_requests_running", "num_requests_waiting")

WORKLOADS = {
    # Each request is the length of its prompt, its `n`, and its `max_tokens`.
    "fits": [(70, 4, 60), (130, 1, 100), (64, 3, 33)],
    "queue": [(20 + 3 * i, 1, 10 + i % 7 * 9) for i in range(30)],
    "preempted": [(100 + i, 1, 120 + 37 * i % 200) for i in range(12)],
    "groups": [(90 + 35 * i, 8, 150 + 40 * i) for i in range(3)],
    "long prompts": [(300 + 67 * i, 1 + i % 2, 250 - 20 * i) for i in range(7)],
}


class Driver:
    def __init__(self, ask, model, poll_s):
        self._ask, self._model, self._poll_s = ask, str(model), poll_s
        self._rng = random.Random(0)

    async def together(self, requests):
        """All start in one step. It gives the `COUNTERS`, and the `GAUGES` by tokens generated."""
        await self._ask("/sleep?level=0", {})
        before, tasks, seen = await self._metrics(), [], {}
        for length, count, most in requests:
            tasks.append(asyncio.create_task(self._complete(self._prompt(length), most, count)))
            await asyncio.sleep(0.1)  # so that they arrive in this order
        await self._ask("/wake_up", {})
        while not all(task.done() for task in tasks):
            now = await self._metrics()
            if generated := now["generation_tokens_total"] - before["generation_tokens_total"]:
                seen.setdefault(generated, set()).add(tuple(round(now[name], 6) for name in GAUGES))
            await asyncio.sleep(self._poll_s)
        await asyncio.gather(*tasks)
        return await self._since(before), seen

    async def chain(self, prompt_length, segments, between=0):
        """The tokens computed for each segment's prompt. Other requests of `between` tokens each
        come before the last."""
        tokens, computed = self._prompt(prompt_length), []
        for index, most in enumerate(segments, 1):
            for _ in range(3 if between and index == len(segments) else 0):
                await self._complete(self._prompt(between), 1)
            before = await self._metrics()
            tokens = tokens + await self._complete(tokens, most)
            _, hits, prompt, _ = await self._since(before)
            computed.append(prompt - hits)
        return computed

    def _prompt(self, length):
        return self._rng.choices(range(64), k=length)

    async def _complete(self, prompt, most, count=1):
        """With no seed: on a CPU, a seed and a prefill in chunks end vLLM."""
        body = {"model": self._model, "prompt": prompt, "max_tokens": most, "n": count}
        body |= {"ignore_eos": True, "return_token_ids": True}
        return json.loads(await self._ask("/v1/completions", body))["choices"][0]["token_ids"]

    async def _since(self, before):
        now = await self._metrics()
        return [int(now[name] - before[name]) for name in COUNTERS]

    async def _metrics(self):
        text = (await self._ask("/metrics", None)).decode()
        found = re.findall(rf"^vllm:({'|'.join(COUNTERS + GAUGES)}){{.*}} (\S+)$", text, re.M)
        return {name: float(value) for name, value in found}


CHAINS = {
    "at the ends of blocks": (50, [47, 64, 64, 64]),
    "elsewhere": (50, [50, 50, 50, 50]),
    "partly evicted": (50, [239, 64], 608),
}


async def run_all(ask, model, poll_s):
    driver = Driver(ask, model, poll_s)
    together = {name: await driver.together(own) for name, own in WORKLOADS.items()}
    return together, {name: await driver.chain(*own) for name, own in CHAINS.items()}
