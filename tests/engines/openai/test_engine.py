import asyncio
import random
import time

import pytest
from aiohttp import web

from support.runs import groups_of, read, snapshot
from support.scripted_server import error, right_answer


def test_rows_have_text_and_usage_but_no_tokens(generate, server):
    assert "GRPO will refuse these rows" in generate(3).err
    rows = read("run")
    assert len(rows) == 48 and len(server.bodies) == 3
    assert {(r["completion_token_ids"], r["logprobs"], r["status"]) for r in rows} == {
        (None, None, "ok")
    }
    assert sum(row["completion_tokens"] for row in rows) == 480
    assert server.bodies[0]["max_completion_tokens"] == 15360


@pytest.mark.parametrize("shape", ["reasoning", "reasoning_content", "opened by the template"])
def test_reasoning_apart_from_the_content_counts_as_a_think_block(generate, server, shape):
    def reply(prompt, rng):
        answer = f"<answer>{right_answer(prompt)}</answer>"
        if " " in shape:
            return f"hm</think>{answer}"
        return {"message": {shape: "hm", "content": answer}}

    server.reply = reply
    generate(2)
    assert all(
        r["correct"] and r["completion"].startswith("<think>hm</think>") for r in read("run")
    )


def test_null_content_is_an_error_unless_the_budget_went_on_reasoning(generate, server):
    replies = iter(
        [
            {"message": {"content": None, "refusal": "No."}},
            {"message": {"content": None, "reasoning": "a"}, "finish_reason": "length"},
            "lone \ud800 surrogate",
        ]
    )
    server.reply = lambda *_: next(replies)
    generate(1, "--group-size", 3)
    assert [(r["status"], r["reward"], r["completion"]) for r in read("run")] == [
        ("no_content", None, None),
        ("ok", 0, "<think>a"),
        ("ok", 0, "lone \ufffd surrogate"),
    ]


@pytest.mark.parametrize("most", [1, 5])
def test_missing_choices_are_topped_up_with_the_seeds_that_they_would_have_had(
    cli, on_server, generate, server, most
):
    cli("generate", *on_server, "--groups", 3, "--out", "whole")
    server.most_choices = most
    generate(3)

    def replies(run):
        return sorted((r["task_index"], r["sample_index"], r["completion"]) for r in read(run))

    assert replies("run") == replies("whole")


@pytest.mark.parametrize("field", ["n", "seed", "max_completion_tokens"])
def test_a_field_that_the_endpoint_refuses_is_done_without(generate, server, field):
    async def refuse(request, body):
        return error(400, f"Unsupported parameter: '{field}'") if field in body else None

    server.intercept = refuse
    generate(2)
    assert [row["status"] for row in read("run")] == ["ok"] * 32


def test_a_prefill_is_sent_only_to_a_server_that_continues_it(cli, on_server, generate, server):
    prefill = ["--set", "sampling.prefill=<think>"]
    assert "prefill is not sent" in cli("generate", *on_server, "--groups", 1, *prefill).err
    assert server.bodies[-1]["messages"][-1]["role"] == "user"

    server.reply = lambda prompt, rng: f"hm</think><answer>{right_answer(prompt)}</answer>"
    generate(1, *prefill, "--set", "policy.continues_prefill=true")
    assert server.bodies[-1]["messages"][-1] == {"role": "assistant", "content": "<think>"}
    assert server.bodies[-1]["continue_final_message"] is True
    assert all(row["correct"] and row["prefill"] == "<think>" for row in read("run"))


def test_transient_errors_are_tried_again(generate, server):
    rng = random.Random(0)

    async def flaky(request, body):
        fault = rng.randrange(16)
        if fault == 0:
            request.transport.abort()
        return {
            1: error(500, "oops"),
            2: error(429, "slow down"),
            3: web.Response(text="<html>Bad gateway</html>", content_type="text/html"),
            4: web.json_response({"choices": []}),
        }.get(fault)

    server.intercept = flaky
    generate(60, "--set", "policy.retries=20")
    assert [row["status"] for row in read("run")] == ["ok"] * 60 * 16
    assert len(server.bodies) > 70


def test_retry_after_is_honoured_and_retries_are_not_multiplied(generate, server):
    times = []

    async def limited(request, body):
        if body["seed"] == server.bodies[0]["seed"]:
            times.append(time.monotonic())
            return error(429, "slow down", headers={"Retry-After": "0.3"})
        return None

    server.intercept = limited
    generate(1, "--set", "policy.retries=1")
    assert len(times) == 2 and times[1] - times[0] >= 0.3


def test_a_failed_request_is_stored_uses_up_no_group_and_is_made_up_later(generate, server):
    async def first_task_fails(request, body):
        return error(503, "down") if body["seed"] == server.bodies[0]["seed"] else None

    server.intercept = first_task_fails
    generate(5)
    [failed] = [group for group in groups_of(read("run")) if group[0]["status"] != "ok"]
    assert len(groups_of(read("run"))) == 6
    assert {(r["status"], r["reward"], r["correct"], r["drop_reason"]) for r in failed} == {
        ("request_failed", None, None, "error")
    }
    server.intercept = None
    generate(6)
    answered = [group[0] for group in groups_of(read("run")) if group[0]["status"] == "ok"]
    assert sorted(row["task_index"] for row in answered) == list(range(6))


def test_nothing_but_errors_stops_the_run_with_the_cause(generate, server):
    async def refuse(request, body):
        return error(400, "Your input was flagged")

    server.intercept = refuse
    assert "was flagged" in generate(5, code=1).message


def test_an_empty_account_stops_at_once(generate, server):
    async def broke(request, body):
        return error(429, "You exceeded your quota", code="insufficient_quota")

    server.intercept = broke
    assert "no credit" in generate(1, code=1).message
    assert len(server.bodies) == 1


def test_a_slow_request_holds_up_no_other_and_concurrency_is_bounded(generate, server):
    async def first_waits_for_all_others(request, body):
        await asyncio.sleep(0.01)
        while body is server.bodies[0] and server.answered < 39 * 16:
            await asyncio.sleep(0.01)

    server.intercept = first_waits_for_all_others
    generate(40, "--set", "policy.concurrency=4", "--set", "policy.timeout_s=30")
    assert len(server.bodies) == 40
    assert 1 < server.most_in_flight <= 4


def test_work_is_spread_and_leaves_a_failing_server(cli, on_server, server, new_server):
    second, third = new_server(), new_server()

    async def down(request, body):
        return error(503, "down")

    third.intercept = down
    more = ["--base-url", second.url, "--base-url", third.url, "--set", "policy.concurrency=2"]
    cli("generate", *on_server, *more, "--groups", 60, "--out", "run")
    assert [row["status"] for row in read("run")] == ["ok"] * 60 * 16
    assert min(len(server.bodies), len(second.bodies)) > len(third.bodies) > 0


def test_the_key_is_sent_and_never_stored_or_shown(generate, server, monkeypatch):
    key, seen = "sk-test-0123456789", set()
    monkeypatch.setenv("OPENAI_API_KEY", key)

    async def echo(request, body):
        seen.add(request.headers["Authorization"])
        is_first = body["seed"] == server.bodies[0]["seed"]
        return error(400, f"bad request from {key}: flagged") if is_first else None

    server.intercept = echo
    result = generate(2)
    assert seen == {f"Bearer {key}"}
    assert key not in result.out + result.err + str(read("run"))
    assert "bad request from [key]" in str(read("run"))
    assert not any(key.encode() in path.read_bytes() for path in snapshot("run"))


def test_many_quick_refusals_do_not_stop_a_run_whose_good_answers_are_slow(generate, server):
    refused = []

    async def half_are_too_long(request, body):
        if body["seed"] % 2:
            refused.append(body)
            return error(400, "maximum context length exceeded")
        while len(refused) < 40:
            await asyncio.sleep(0.01)
        return None

    server.intercept = half_are_too_long
    generate(64, "--group-size", 2, "--set", "policy.timeout_s=30")
    assert sum(row["status"] == "ok" for row in read("run")) == 128
