import asyncio
import itertools
import random
import time
from contextlib import suppress

import pytest
from aiohttp import web

from rollmill.pipeline import limits
from rollmill.pipeline.engines.http import load_balancer, pool, rate_limiter
from support.runs import groups_of, read
from support.scripted_server import error


async def reset(request):
    request.transport.abort()


async def hang(request):
    await asyncio.sleep(200)


async def half_a_body(request):
    response = web.StreamResponse(headers={"Content-Length": "500"})
    await response.prepare(request)
    await response.write(b'{"choices": [{"message": {"content": "<thi')
    request.transport.abort()
    return response


async def not_http(request):
    request.transport.write(b"SSH-2.0-OpenSSH\r\n\r\n")
    request.transport.close()


def answering(status, text, **headers):
    async def fault(request):
        return web.Response(status=status, text=text, headers=headers)

    return fault


FAULTS = {
    "429": answering(429, '{"error": {"message": "slow"}}', **{"Retry-After": "0.01"}),
    "500": answering(500, '{"error": "oops"}'),
    "proxy page": answering(502, "<html>Bad gateway</html>"),
    "login page": answering(200, "<html>Sign in</html>"),
    "no choices": answering(200, '{"choices": []}'),
    "deep nesting": answering(200, "[" * 100_000),
    "told to retry": answering(400, "[]", **{"x-should-retry": "true"}),
    "reset": reset,
    "hang": hang,
    "half a body": half_a_body,
    "not HTTP": not_http,
}


@pytest.mark.parametrize("name", FAULTS)
def test_each_transient_error_is_tried_again(generate, server, name):
    async def first_fails(request, body):
        return await FAULTS[name](request) if len(server.bodies) == 1 else None

    server.intercept = first_fails
    generate(1, timeout_s=1 if name == "hang" else 60)
    assert [row["status"] for row in read("run")] == ["ok"] * 16
    assert server.bodies[0] == server.bodies[1]


def test_with_a_fifth_of_the_requests_failing_the_run_ends_complete(generate, server):
    rng, faults = random.Random(0), itertools.cycle(FAULTS.values())

    async def flaky(request, body):
        return await next(faults)(request) if rng.random() < 0.2 else None

    server.intercept, server.most_choices = flaky, 3
    generate(100, "--group-size", 4, timeout_s=2)
    groups = groups_of(read("run"))
    assert sorted(group[0]["task_index"] for group in groups) == list(range(100))
    assert all([row["status"] for row in group] == ["ok"] * 4 for group in groups)
    assert len(server.bodies) > 230


def test_concurrency_falls_to_what_a_server_takes_and_rises_again(generate, server):
    has_risen = asyncio.Event()

    async def takes_four_at_first(request, body):
        if server.answered < 300 and server.in_flight > 4:
            return error(429, "too many")
        if server.in_flight > 16:
            has_risen.set()
        await asyncio.sleep(0.05)
        if server.answered > 400:  # on a busy machine, the client is slow to fill its limit
            with suppress(TimeoutError):
                await asyncio.wait_for(has_risen.wait(), 1)
        return None

    server.intercept = takes_four_at_first
    generate(450, "--group-size", 2, concurrency=32)
    assert sum(row["status"] == "ok" for row in read("run")) == 900
    assert len(server.bodies) - 450 < 150  # at a fixed 32, thousands are refused
    assert has_risen.is_set()


@pytest.mark.parametrize("limit", [{"requests_per_minute": 2400}, {"tokens_per_minute": 2400 * 50}])
def test_a_limit_per_minute_is_kept(generate, server, limit):
    times = []

    async def note(request, body):
        times.append(time.monotonic())

    server.intercept = note
    generate(81, "--group-size", 2, "--set", "sampling.max_tokens=10", **limit)
    assert times[-1] - times[0] > 0.9  # 2 s, less the one second's worth that may be saved up


def test_a_rate_limiter_saves_up_one_second_and_waits_off_a_debt(monkeypatch):
    now = [0.0]

    async def sleep(seconds):
        now[0] += seconds

    monkeypatch.setattr(rate_limiter, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    monkeypatch.setattr(rate_limiter.asyncio, "sleep", sleep)
    limiter = rate_limiter.RateLimiter(per_minute=480)
    now[0] = 100
    assert limiter.spend(40) == -32
    assert limiter.spend(-16) == -16
    asyncio.run(limiter.wait())
    assert now[0] == 102


def test_a_dead_servers_work_moves_and_it_is_used_again_when_it_returns(
    generate, server, new_server, monkeypatch
):
    monkeypatch.setattr(load_balancer, "FIRST_COOLDOWN_S", 0.02)
    second, returned = new_server(), []

    async def stages(request, body):
        if len(server.bodies) == 10:
            await asyncio.to_thread(second.stop)
        if len(server.bodies) == 60:
            returned.append(await asyncio.to_thread(new_server, "scripted", None, second.port))
        await asyncio.sleep(0.05 if returned and not returned[0].bodies else 0.005)

    server.intercept = stages
    result = generate(600, "--base-url", second.url, "--group-size", 2, concurrency=2)
    assert [row["status"] for row in read("run")] == ["ok"] * 1200
    assert len(returned[0].bodies) > 20
    assert "Moving work to the other servers" in result.err and "in use again" in result.err


def test_a_wrong_key_stops_the_run_resumably(generate, server):
    async def revoked(request, body):
        return error(401, "Incorrect key: sk-12") if len(server.bodies) > 3 else None

    server.intercept = revoked
    assert "OPENAI_API_KEY" in generate(6, code=2, concurrency=1).message
    server.intercept = None
    generate(6)
    assert server.answered == len(read("run")) == 6 * 16


@pytest.mark.parametrize(("limit", "value"), [("REPLY_CHARS", 1000), ("RESPONSE_BYTES", 2000)])
def test_an_endless_reply_is_refused(generate, server, monkeypatch, limit, value):
    monkeypatch.setattr(limits, limit, value)
    server.reply = lambda *_: "x" * (3000 if len(server.bodies) == 1 else 10)
    generate(2, "--group-size", 1, concurrency=1)
    assert [row["status"] for row in read("run")] == ["reply_too_long", "ok"]


def test_a_hung_server_stops_the_run(generate, server, monkeypatch):
    monkeypatch.setattr(pool, "MIN_HANG_S", 0)
    server.intercept = lambda request, body: hang(request)
    assert "did not answer in time" in generate(64, code=1, timeout_s=0.2).message
    assert len(server.bodies) < 64 + 20


def test_the_wait_for_a_limit_does_not_make_a_failing_server_look_hung(
    generate, server, monkeypatch
):
    async def first_ones_fail(request, body):
        return await FAULTS["500"](request) if len(server.bodies) <= 6 else None

    monkeypatch.setattr(pool, "MIN_HANG_S", 0)
    monkeypatch.setattr(pool, "_SLOW_FAILURE_S", 0.4)
    server.intercept = first_ones_fail
    generate(1, retries=1, requests_per_minute=120)
    assert read("run")[-1]["status"] == "ok"


def test_a_server_that_only_seems_to_be_back_gets_one_request_at_a_time(
    generate, server, new_server, monkeypatch
):
    monkeypatch.setattr(load_balancer, "FIRST_COOLDOWN_S", 0.02)
    broken = new_server()

    async def slow(request, body):
        await asyncio.sleep(0.3)

    server.intercept, broken.intercept = slow, lambda request, body: FAULTS["500"](request)
    generate(32, "--base-url", broken.url, "--group-size", 2, concurrency=8)
    assert [row["status"] for row in read("run")] == ["ok"] * 64
    assert len(broken.bodies) < 8 + 4 + 12
