"""What every side is given. A peer stores a row a group: `answer`, `completions` and `scores`."""

import asyncio
import re
from pathlib import Path
from typing import NamedTuple

MODEL, GROUP_SIZE, MAX_TOKENS = "scripted", 8, 15360
_REPLY = re.compile(r"\s*<think>.*?</think>\s*<answer>\s*(\d+)\s*</answer>\s*", re.I | re.S)


class Work(NamedTuple):
    url: str
    tasks: list[dict[str, str]]
    """Each has `prompt` and `answer`."""
    out: Path
    in_flight: int


def score(completion: str, answer: str) -> float:
    match = _REPLY.fullmatch(completion)
    return float(match is not None and match[1] == answer)


def request(task):
    messages = [{"role": "user", "content": task["prompt"]}]
    return {"model": MODEL, "messages": messages, "n": GROUP_SIZE, "max_tokens": MAX_TOKENS}


async def for_each_task(work, handle):
    tasks = iter(work.tasks)

    async def worker():
        for task in tasks:
            await handle(task)

    await asyncio.gather(*(worker() for _ in range(work.in_flight)))
