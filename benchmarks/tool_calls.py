"""What a tool call costs rollmill, with many episodes at once: python benchmarks/tool_calls.py"""

import asyncio
import json
import resource
import time

import psutil

from rollmill import EnvSettings
from rollmill.pipeline.envs.episode_calls import episode_thread
from rollmill.pipeline.envs.tools.toolbox import RecipeTools

EPISODES = {"blocks": 1000, "awaits": 1000, "python": 200}
CALLS, WAIT_S = 10, 0.5


class Waiting:
    def blocks(self, code: str) -> str:
        time.sleep(WAIT_S)
        return code

    async def awaits(self, code: str) -> str:
        await asyncio.sleep(WAIT_S)
        return code


async def episode(tools: RecipeTools, name: str) -> None:
    call = {"function": {"name": name, "arguments": json.dumps({"code": "1"})}}
    with episode_thread():
        own = Waiting()
        toolbox = await tools.toolbox([own.blocks, own.awaits], has_state=True)
        try:
            for _ in range(CALLS):
                assert (await toolbox.call(call)).text == "1"
        finally:
            await toolbox.close()


async def measure(name: str) -> dict[str, object]:
    tools = RecipeTools(EnvSettings(name="none", tools=["python"] * (name == "python")))
    tools.check()
    began, cpu_s = time.monotonic(), _cpu_s()
    episodes = asyncio.gather(*(episode(tools, name) for _ in range(EPISODES[name])))
    process, most = psutil.Process(), 0
    while not (await asyncio.wait([episodes], timeout=2))[0]:
        most = max(most, process.num_fds())
    await episodes
    seconds, calls = time.monotonic() - began, EPISODES[name] * CALLS
    tools.close()
    return {
        "tool": name,
        "calls_per_s": round(calls / seconds),
        "cpu_ms_a_call": round(1000 * (_cpu_s() - cpu_s) / calls, 2),
        "most_open_files": most,
    }


def _cpu_s() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


if __name__ == "__main__":
    for name in EPISODES:
        print(json.dumps(asyncio.run(measure(name))), flush=True)
