"""What real chat endpoints refuse, ignore and count in ways of their own."""

import time
from pathlib import Path

import pytest
from aiohttp import web

from rollmill.pipeline.engines.base import SampleRequest
from rollmill.pipeline.engines.http import rate_limiter
from rollmill.pipeline.engines.http.errors import RefusedError
from rollmill.pipeline.engines.openai.request import Fallback, RequestBuilder
from rollmill.pipeline.engines.openai.response import read_samples
from rollmill.pipeline.recipe.engine import EngineSettings, SamplingSettings
from support.runs import groups_of, read
from support.scripted_server import error

TEXT = {"message": {"content": "Four."}}
EMPTY = {"message": {"content": ""}}


def statuses():
    return [row["status"] for row in read("run")]


def of_first_task(server, body):
    return body["messages"] == server.bodies[0]["messages"]


def test_only_the_sampling_fields_that_were_asked_for_are_sent_and_stored(cli, on_server, server):
    Path("plain.yaml").write_text("env: letter-counting\ngroups: 1")
    cli("generate", "plain.yaml", *on_server[1:], "--out=plain")
    cli("generate", "plain.yaml", *on_server[1:], "--out=set", "--set", "sampling.top_p=0.5")
    assert [(body.get("temperature"), body.get("top_p")) for body in server.bodies] == [
        (None, None),
        (None, 0.5),
    ]
    assert {(row["temperature"], row["top_p"]) for row in read("plain")} == {(None, None)}
    assert {(row["temperature"], row["top_p"]) for row in read("set")} == {(None, 0.5)}
    assert server.bodies[0]["max_tokens"] == server.bodies[0]["max_completion_tokens"] == 1024


def test_a_reasoning_model_is_policy_and_judge_of_a_built_in_recipe(cli, on_server, server):
    async def reasoning(request, body):
        if "max_tokens" in body:
            return error(400, "'max_tokens' is not supported. Use 'max_completion_tokens' instead.")
        if "temperature" in body:
            return error(400, "'temperature' does not support 0.7. Only the default is supported.")
        usage = {"prompt_tokens": 31, "completion_tokens": 10, "total_tokens": 135}
        verdict = {"message": {"content": "\\boxed{A}"}}
        return web.json_response({"choices": [verdict], "usage": usage})

    server.intercept = reasoning
    judge = ["--judge-url", server.url, "--judge-model=scripted"]
    result = cli("generate", "philosophy", *on_server[1:], *judge, "--groups=1", "--out=run")
    assert "refuses temperature" in result.err and "max_completion_tokens" in server.bodies[-1]
    rows = read("run") + read("run", "judgements")
    assert {(r["status"], r["temperature"], r["completion_tokens"]) for r in rows} == {
        ("ok", None, 104)
    }
    spent = [row["value"] for row in read("run", "metrics") if row["name"] == "tokens"]
    assert spent == [135 * len(rows)]


@pytest.mark.parametrize(
    ("usage", "billed"),
    [
        ({"total_tokens": 15, "completion_tokens_details": {"reasoning_tokens": 6}}, 10),
        ({"total_tokens": 21, "completion_tokens_details": {"reasoning_tokens": 6}}, 16),
        ({"completion_tokens_details": {"reasoning_tokens": 60}}, 70),
    ],
)
def test_reasoning_tokens_count_once(usage, billed):
    usage = {"prompt_tokens": 5, "completion_tokens": 10} | usage
    [sample] = read_samples({"choices": [TEXT], "usage": usage}, "", str)
    assert sample.completion_tokens == billed


def test_llama_cpps_count_is_of_its_first_choice_alone():
    choices = [TEXT, TEXT | {"finish_reason": "length"}, {"message": {"content": "Four. Four."}}]
    reply = {"choices": choices, "usage": {"completion_tokens": 3}, "timings": {"predicted_n": 3}}
    assert [own.completion_tokens for own in read_samples(reply, "", str, 12)] == [3, 12, 6]


@pytest.mark.parametrize(
    ("choices", "tokens", "first"),
    [
        ([EMPTY], 0, "request_failed"),
        ([EMPTY], None, "request_failed"),
        ([EMPTY, TEXT], 3, "request_failed"),
        ([EMPTY], 1, "ok"),
        ([TEXT | {"finish_reason": "insufficient_system_resource"}], 3, "request_failed"),
        ([{"error": {"message": "upstream died"}, "finish_reason": "error"}], 3, "request_failed"),
    ],
)
def test_a_reply_that_the_server_failed_to_sample_is_no_answer(choices, tokens, first):
    sample = read_samples({"choices": choices, "usage": {"completion_tokens": tokens}}, "", str)[0]
    assert (sample.status, sample.completion is None) == (first, first != "ok")


def test_a_response_of_failed_replies_is_asked_for_again_and_still_paid_for(generate, server):
    replies = iter([TEXT | {"finish_reason": "insufficient_system_resource"}, TEXT])
    server.reply = lambda *_: next(replies)
    generate(1, "--group-size=1")
    assert statuses() == ["ok"]
    assert [row["value"] for row in read("run", "metrics") if row["name"] == "tokens"] == [80]


@pytest.mark.parametrize(("status", "most"), [(400, 1), (500, 1), (422, 4)])
def test_n_refused_in_any_words_is_lowered_to_what_is_taken(generate, server, status, most):
    async def refuse(request, body):
        return error(status, "Too many for me") if body.get("n", 1) > most else None

    server.intercept = refuse
    generate(3, "--group-size=8", concurrency=1)
    assert statuses() == ["ok"] * 24
    assert [body.get("n", 1) for body in server.bodies[-2:]] == [most] * 2


def test_one_short_response_does_not_switch_n_off(generate, server):
    async def first_is_short(request, body):
        server.most_choices = 1 if len(server.bodies) == 1 else 16

    server.intercept = first_is_short
    generate(3, concurrency=1)
    assert [body["n"] for body in server.bodies] == [16, 15, 16, 16]


@pytest.mark.parametrize(
    ("setting", "said", "advice"),
    [
        ("policy.extra_body.seed=1", "Unknown field: seed", "Remove seed from extra_body"),
        ("policy.extra_body.min_p=1", "Bad request", "Check extra_body"),
        ("sampling.top_k=5", "Unknown field: top_k", "Change top_k"),
        ("sampling.temperature=3", "temperature must be between 0 and 2", "Change temperature"),
        ("sampling.max_tokens=99999", "max_tokens is too large", "Lower max_tokens"),
    ],
)
def test_a_refused_setting_stops_the_run_and_is_named(generate, server, setting, said, advice):
    async def refuse(request, body):
        return error(400, said) if setting.partition("=")[0].rpartition(".")[2] in body else None

    server.intercept = refuse
    message = generate(1, "--set", setting, code=2).message
    assert advice in message and said in message
    assert len(server.bodies) == 6 and not read("run")


def test_a_prompt_that_is_quoted_in_its_refusal_switches_no_field_off():
    fields = RequestBuilder(EngineSettings(engine="openai", model="any"), is_openai=False)
    request, trial = SampleRequest([], SamplingSettings(temperature=0.5), 1, 0), Fallback()
    body, refusal = fields.body(request, trial), RefusedError("", "No: 'what temperature?'")
    assert fields.try_fallback(trial, body, refusal) and "temperature" in fields.body(
        request, Fallback()
    )
    fields.learn(Fallback(), body, 1, 1)
    assert not fields.try_fallback(Fallback(), body, refusal)


@pytest.mark.parametrize(
    ("status", "said"),
    [(403, "Your input was flagged"), (403, "No"), (400, "No"), (500, "Jinja Exception: No")],
)
def test_a_refused_prompt_is_one_tasks_error(generate, server, status, said):
    async def refuse(request, body):
        return error(status, said) if of_first_task(server, body) else None

    server.intercept, server.reply = refuse, lambda *_: "Four."
    generate(2, "--group-size=2", concurrency=1)
    assert statuses() == ["request_refused"] * 2 + ["ok"] * 4
    assert said in read("run")[0]["error"]


@pytest.mark.parametrize("after", [0, 2])
def test_a_key_that_is_refused_with_403_stops_the_run(generate, server, after):
    async def refuse(request, body):
        return error(403, "No") if len(server.bodies) > after else None

    server.intercept = refuse
    assert "OPENAI_API_KEY" in generate(4, "--group-size=1", code=2, concurrency=1).message
    assert statuses() == ["ok"] * after


@pytest.mark.parametrize(
    ("fields", "status", "tries"),
    [
        ({"code": 502}, "request_failed", 2),
        ({"type": "server_error"}, "request_failed", 2),
        ({"code": "context_length_exceeded"}, "prompt_too_long", 1),
        ({"code": 403, "type": "moderation"}, "request_refused", 1),
    ],
)
def test_an_error_inside_a_200_keeps_its_cause(generate, server, fields, status, tries):
    async def fail(request, body):
        failure = error(200, "Provider error", metadata={"raw": "out of fuel"}, **fields)
        return failure if of_first_task(server, body) else None

    server.intercept = fail
    generate(1, "--group-size=1", retries=1)
    row = read("run")[0]
    assert row["status"] == status and "Provider error (out of fuel)" in row["error"]
    assert sum(of_first_task(server, body) for body in server.bodies) == tries


def test_too_large_a_request_is_split_or_refused_and_never_repeated(generate, server):
    async def admit(request, body):
        need = body.get("n", 1) * 1000 + 9000 * of_first_task(server, body)
        said = f"Request too large on tokens per min (TPM): Limit 4500, Requested {need}."
        return error(429, said, code="rate_limit_exceeded") if need > 4500 else None

    server.intercept, server.reply = admit, lambda *_: "Four."
    generate(1, concurrency=1)
    assert [{row["status"] for row in group} for group in groups_of(read("run"))] == [
        {"request_refused"},
        {"ok"},
    ]
    assert [body.get("n", 1) for body in server.bodies if of_first_task(server, body)] == [16, 2, 1]
    assert server.bodies[-1]["n"] == 4


def test_tokens_per_minute_count_a_requests_longest_replies(generate, monkeypatch):
    spent, spend = [], rate_limiter.RateLimiter.spend
    monkeypatch.setattr(
        rate_limiter.RateLimiter, "spend", lambda own, n: spent.append(n) or spend(own, n)
    )
    generate(3, "--set", "sampling.max_tokens=1000", tokens_per_minute=10**9, concurrency=1)
    assert [amount // 1000 for amount in spent if amount] == [16] * 3


def test_a_quota_follows_the_providers_headers(monkeypatch):
    monkeypatch.setattr(rate_limiter, "time", type("Clock", (), {"monotonic": lambda: 100}))
    quota = rate_limiter.ProviderQuota()
    left = {"x-ratelimit-remaining-tokens": "900", "x-ratelimit-reset-tokens": "1m30.5s"}
    quota.read(left, 90, refused=False)
    quota.read(left | {"x-ratelimit-remaining-tokens": "9000"}, 80, refused=False)  # overtaken
    assert [quota.take(400) for _ in range(3)] == [0, 0, 80.5]


def test_a_reset_may_be_a_unix_time(monkeypatch):
    clock = {"monotonic": lambda: 100, "time": lambda: 1_800_000_000}
    monkeypatch.setattr(rate_limiter, "time", type("Clock", (), clock))
    quota = rate_limiter.ProviderQuota()
    quota.read({"x-ratelimit-reset-requests": "1800000020"}, 90, refused=True)
    assert quota.take(1) == 20


def test_after_a_429_no_request_is_sent_until_the_reset(generate, server):
    times = []

    async def limited(request, body):
        times.append(time.monotonic())
        reset = {"x-ratelimit-reset-requests": "200ms"}
        return error(429, "slow down", headers=reset) if len(times) == 1 else None

    server.intercept = limited
    generate(1)
    assert times[1] - times[0] > 0.19
