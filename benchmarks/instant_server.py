"""A scripted chat and vLLM server that costs next to nothing. It prints its address."""

import argparse
import asyncio
import contextlib
import itertools
import random
import subprocess
import sys
import time
import urllib.request
from functools import cache

import orjson
from aiohttp import web

VARIETY = 64
SLOWER = 20


@contextlib.contextmanager
def instant_server(*flags):
    """In a process of its own, which ends when ours does."""
    command = [sys.executable, __file__, *map(str, flags)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield process.stdout.readline().decode().strip()


def seen_by(url: str) -> dict:
    """Since it was last asked."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{url}/seen") as reply:
        return orjson.loads(reply.read())


def tool_call_reply(tool: str, number: int) -> bytes:
    function = {"name": tool, "arguments": f'{{"key": {number}}}'}
    calls = [{"id": f"call_{number}", "type": "function", "function": function}]
    message = {"role": "assistant", "content": None, "tool_calls": calls}
    choice = {"index": 0, "finish_reason": "tool_calls", "message": message}
    usage = {"prompt_tokens": 40, "completion_tokens": 10}
    return orjson.dumps({"choices": [choice], "usage": usage})


@cache
def chat_reply(count: int, variant: int) -> bytes:
    rng = random.Random(variant)
    texts = [f"<think>so</think><answer>{rng.randrange(2)}</answer>" for _ in range(count)]
    choices = [
        {"index": i, "finish_reason": "stop", "message": {"role": "assistant", "content": text}}
        for i, text in enumerate(texts)
    ]
    usage = {"prompt_tokens": 40, "completion_tokens": 10 * count, "total_tokens": 40 + 10 * count}
    head = {"id": "chat", "object": "chat.completion", "created": 0, "model": "scripted"}
    return orjson.dumps(head | {"choices": choices, "usage": usage})


@cache
def token_reply(count: int, tokens: int) -> bytes:
    """With all the lists that vLLM sends."""
    rng = random.Random(0)

    def choice(index):
        ids = [rng.randrange(100, 40_000) for _ in range(tokens)]
        values = [-rng.expovariate(1) for _ in ids]
        logprobs = {"token_logprobs": values, "tokens": [" word"] * tokens}
        logprobs["text_offset"] = list(range(0, 5 * tokens, 5))
        logprobs["top_logprobs"] = [{" word": value} for value in values]
        own = {"index": index, "text": " word" * tokens, "finish_reason": "stop"}
        return own | {"token_ids": ids, "logprobs": logprobs}

    return orjson.dumps({"choices": [choice(index) for index in range(count)]})


async def serve(options) -> None:
    numbers, seen = itertools.count(), {}

    async def wait():
        """Slow replies are evenly spaced, so that any stretch of a run has its share of them."""
        waits, share = seen.setdefault("waits", []), options.slow_share
        is_slow = int((len(waits) + 1) * share) > int(len(waits) * share)
        seconds = options.latency * (SLOWER if is_slow else 1)
        waits.append((time.time(), seconds))
        await asyncio.sleep(seconds)

    async def sample(request):
        body = orjson.loads(await request.read())
        if body.get("messages") == []:  # Curator's probe for rate limits, while it starts
            raise web.HTTPBadRequest
        count = body.get("n") or 1
        seen.setdefault("first", time.time())
        if options.latency:
            await wait()
        if "tools" in body:
            reply = tool_call_reply(body["tools"][0]["function"]["name"], next(numbers))
            turn = f"{body['messages'][0]['content']} {len(body['messages'])} {body['seed']}"
            seen.setdefault("replies", []).append((turn, time.time()))
        elif "messages" in body:
            reply = chat_reply(count, next(numbers) % VARIETY)
        else:
            reply = token_reply(count, min(options.tokens, body["max_tokens"]))
        seen["answers"], seen["last"] = seen.get("answers", 0) + count, time.time()
        return web.Response(body=reply, content_type="application/json")

    async def models(request):
        return web.json_response({"object": "list", "data": [{"id": options.model}]})

    async def since_last_asked(request):
        reply = web.json_response(seen)
        seen.clear()
        return reply

    app = web.Application()
    app.router.add_post("/v1/chat/completions", sample)
    app.router.add_post("/v1/completions", sample)
    app.router.add_get("/v1/models", models)
    app.router.add_get("/v1/seen", since_last_asked)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
    print(f"http://127.0.0.1:{runner.addresses[0][1]}/v1", flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--latency", type=float, default=0, help="seconds")
    parser.add_argument("--slow-share", type=float, default=0, help="these take 20 times as long")
    parser.add_argument("--tokens", type=int, default=10, help="of a reply on vLLM's route")
    parser.add_argument("--model", default="scripted")
    asyncio.run(serve(parser.parse_args()))
