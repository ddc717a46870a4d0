"""A server that goes down is waited for, and costs no task."""

import asyncio
import threading

import pytest
from aiohttp import web

from rollmill.pipeline.engines.base import RequestError
from rollmill.pipeline.engines.http import pool
from rollmill.pipeline.engines.http.pool import ServerPool
from rollmill.pipeline.recipe.engine import EngineSettings
from support.runs import free_port, groups_of, read
from support.scripted_server import error


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(pool, "FIRST_PAUSE_S", 0.001)
    monkeypatch.setattr(pool, "_MAX_PAUSE_S", 0.002)


def down_for(server, requests, status=503):
    async def intercept(request, body):
        return error(status, "down") if 3 < len(server.bodies) <= 3 + requests else None

    server.intercept = intercept


@pytest.mark.parametrize("status", [503, 500, 429, 404])
def test_an_outage_longer_than_all_retries_costs_no_task(generate, server, status):
    down_for(server, 60, status)
    result = generate(8, "--group-size=1", concurrency=3)
    assert sorted((r["task_index"], r["status"]) for r in read("run")) == [
        (index, "ok") for index in range(8)
    ]
    assert result.err.count("Paused") == result.err.count("is back") == 1
    assert [body["max_tokens"] for body in server.bodies[30:60]] == [16] * 30


def test_a_server_that_restarts_is_waited_for(generate, server, new_server, monkeypatch):
    pause, pauses = pool.Outage.pause, []

    async def stop(request, body):
        if len(server.bodies) == 3:
            stopping.start()
        if len(server.bodies) >= 3:
            request.transport.abort()

    async def start_again_later(*arguments):
        pauses.append(arguments)
        if len(pauses) == 20:
            stopping.join()
            new_server("scripted", None, server.port)
        await pause(*arguments)

    stopping, server.intercept = threading.Thread(target=server.stop), stop
    monkeypatch.setattr(pool.Outage, "pause", start_again_later)
    assert "cannot reach" in generate(6, "--group-size=1", concurrency=2).err
    assert [row["status"] for row in read("run")] == ["ok"] * 6


def test_a_judges_outage_is_waited_for(cli, on_server, server, new_server):
    judge = new_server()
    server.reply, judge.reply = lambda _, rng: f"As {rng.random()}.", lambda *_: "\\boxed{A}"
    down_for(judge, 80)
    judged = ["--judge-url", judge.url, "--judge-model=scripted", "--set", "judge.concurrency=1"]
    cli("generate", "philosophy", *on_server[1:], *judged, "--groups=4", "--out=run")
    assert [row["status"] for row in read("run") + read("run", "judgements")] == ["ok"] * 16


@pytest.mark.parametrize(
    ("limit", "code", "said"),
    [("policy.max_outage_s=0.1", 1, "max_outage_s is 0.1"), ("budget.hours=0.0003", 3, "budget")],
)
def test_the_wait_ends_at_its_limit_or_the_budget_and_the_run_resumes(
    generate, server, limit, code, said
):
    down_for(server, 10**6)
    assert said in generate(6, "--group-size=1", "--set", limit, code=code, concurrency=2).message
    server.intercept = None
    generate(6, "--set", "budget.hours=1")
    assert [row["status"] for row in read("run")] == ["ok"] * 6


def test_paid_tries_count_towards_the_budget_while_the_wait_lasts(generate, server):
    async def billed_and_empty(request, body):
        usage = {"prompt_tokens": 1000, "completion_tokens": 0}
        reply = {"choices": [{"message": {"content": ""}}], "usage": usage}
        return web.json_response(reply) if len(server.bodies) > 1 else None

    server.intercept, budget = billed_and_empty, ["--set", "budget.tokens=10000"]
    result = generate(2, "--group-size=1", *budget, code=3, concurrency=1, max_outage_s=5)
    assert "Paused" in result.err and len(server.bodies) == 1 + 10


def test_an_account_that_runs_out_with_a_400_costs_no_task(generate, server):
    async def broke(request, body):
        said = f"Your credit balance is too low (request r{len(server.bodies)})"
        return error(400, said) if len(server.bodies) > 2 else None

    server.intercept = broke
    assert "credit balance" in generate(6, "--group-size=1", code=1, concurrency=1).message
    server.intercept = None
    generate(6)
    assert sorted((r["task_index"], r["status"]) for r in read("run")) == [
        (index, "ok") for index in range(6)
    ]


def test_one_refused_prompt_stops_no_run_that_cannot_take_the_harmless_one(generate, server):
    async def picky(request, body):
        if body["messages"][0]["content"] == "Say OK.":
            return error(400, "messages must contain the word json")
        return error(400, "bad input") if len(server.bodies) == 2 else None

    server.intercept = picky
    generate(2, "--group-size=1", concurrency=1)
    assert [group[0]["status"] for group in groups_of(read("run"))] == [
        "ok",
        "request_refused",
        "ok",
    ]


def test_a_request_that_always_fails_is_no_outage(generate, server):
    async def poisoned(request, body):
        is_last = len(server.bodies) > 2 and body["messages"] == server.bodies[2]["messages"]
        return error(500, "crash") if is_last else None

    server.intercept = poisoned
    assert "Paused" not in generate(3, "--group-size=1", concurrency=1).err
    statuses = [group[0]["status"] for group in groups_of(read("run"))]
    assert statuses == ["ok", "ok", "request_failed", "ok"]


def test_a_wrong_address_is_not_waited_for(cli):
    where = ["--engine=openai", "--model=any", f"--base-url=http://127.0.0.1:{free_port()}"]
    result = cli("generate", "letter-counting", *where, code=2)
    assert "Is it running" in result.message and "Paused" not in result.err


def test_a_broadcast_waits_for_a_users_server_and_not_for_a_managed_one(server):
    async def broadcast(base_url):
        settings = EngineSettings(engine="vllm", model="any", base_url=base_url, retries=0)
        pool, body = ServerPool([server.url], settings), {"model": "", "messages": []}
        try:
            await pool.broadcast(lambda one: pool.send(lambda _: tell(one, body), only=one))
        finally:
            await pool.close()

    async def tell(one, body):
        await one.fetch("/completions", body)

    async def restarting(request, body):
        return error(503, "loading") if len(server.bodies) % 5 else web.Response()

    server.intercept = restarting
    asyncio.run(broadcast(server.url))
    assert len(server.bodies) == 5
    with pytest.raises(RequestError, match="loading"):
        asyncio.run(broadcast([]))
