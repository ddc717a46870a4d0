"""aiohttp alone: it parses the replies, and neither scores nor stores them."""

import asyncio

import aiohttp
import orjson
from work import for_each_task, request


async def ask_all(work):
    async def ask(task):
        async with session.post(f"{work.url}/chat/completions", json=request(task)) as reply:
            orjson.loads(await reply.read())

    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector, raise_for_status=True) as session:
        await for_each_task(work, ask)


def run(work):
    asyncio.run(ask_all(work))
