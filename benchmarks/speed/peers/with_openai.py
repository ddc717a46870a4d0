"""The `openai` client alone: it neither scores nor stores."""

import asyncio

from openai import AsyncOpenAI
from work import for_each_task, request


async def ask_all(work):
    async with AsyncOpenAI(base_url=work.url, api_key="none") as client:
        create = client.chat.completions.create
        await for_each_task(work, lambda task: create(**request(task)))


def run(work):
    asyncio.run(ask_all(work))
