"""Tool calls and later turns on each engine."""

import asyncio
import json
from pathlib import Path

import pytest

from rollmill.pipeline.engines.base import LaunchPlan, RequestError, Sample, SampleRequest
from rollmill.pipeline.engines.http.load_balancer import LoadBalancer
from rollmill.pipeline.engines.registry import create_engine
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.models.policy import Policy
from rollmill.pipeline.recipe.engine import EngineSettings, SamplingSettings
from support.runs import read
from support.scripted_server import call, error, turns
from support.tiny_models import load_plain, make_tokenizer, plain_logprobs

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
ADD = call("add", a=1, b=2)


async def episode(engine, length, seed=0, tools=TOOLS, **sampling):
    """Its samples, each read back from JSON as from the journal."""
    messages, history, samples = [{"role": "user", "content": f"Task {seed}"}], [], []
    for _ in range(length):
        request = SampleRequest(messages, SamplingSettings(**sampling), 1, seed, tools, history)
        [sample] = await engine.sample(request)
        samples.append(sample := Sample(**json.loads(json.dumps(vars(sample)))))
        results = [
            {"role": "tool", "content": "3", "tool_call_id": own["id"]} for own in sample.tool_calls
        ]
        messages = [*messages, sample.message(), *(results or [{"role": "user", "content": "On"}])]
        history = (sample.prompt_token_ids or []) + (sample.completion_token_ids or [])
    return samples


def play(work, **settings):
    async def run():
        engine = create_engine(EngineSettings(**settings))
        try:
            engine.launch(LaunchPlan(Path()))
            await engine.use_policy(Policy(0, "base"))
            return await work(engine)
        finally:
            await engine.close()

    return asyncio.run(run())


@pytest.fixture
def chat(server):
    def run(length, **settings):
        where = {"engine": "openai", "model": "scripted", "base_url": [server.url]}
        return play(lambda engine: episode(engine, length), **where, **settings)

    return run


def calling(*functions, call_fields=(), **fields):
    calls = [{"type": "function", "function": own, **dict(call_fields)} for own in functions]
    message = {"content": None, "tool_calls": calls, **fields}
    return {"message": message, "finish_reason": "tool_calls"}


def test_vllm_extends_the_sampled_tokens_and_reads_the_calls(new_server, tiny_model):
    server = new_server(tiny_model(), make_tokenizer())
    server.reply = turns(f"m</think>{ADD}{ADD}", f"m</think>{ADD}", "m</think>3")
    where = {"engine": "vllm", "model": server.model, "base_url": [server.url]}
    first, second, last = play(lambda engine: episode(engine, 3, prefill="<think>H"), **where)
    assert (first.content, first.completion) == ("<think>Hm</think>", f"{first.content}{ADD * 2}")
    assert len({own["id"] for own in [*first.tool_calls, *second.tool_calls]}) == 3
    assert (last.tool_calls, last.content) == ([], None)
    added = "\n<|start|>user\n<tool_response>\n3\n</tool_response><|end|>\n<|start|>assistant\n"
    history = second.prompt_token_ids + second.completion_token_ids
    assert last.prompt_token_ids == history + make_tokenizer().encode(f"{added}<think>H")
    assert server.bodies[-1]["prompt"] == last.prompt_token_ids


def test_embedded_samples_a_later_turn_after_the_first_and_a_cut_off_call_is_none(tiny_model):
    sampling = {"max_tokens": 4, "prefill": "<tool_call>"}
    model = str(tiny_model())
    first, second = play(lambda own: episode(own, 2, **sampling), engine="embedded", model=model)
    assert (first.finish_reason, first.tool_calls) == ("length", [])
    history = first.prompt_token_ids + first.completion_token_ids
    assert second.prompt_token_ids[: len(history)] == history
    expected = plain_logprobs(
        load_plain(model), second.prompt_token_ids, second.completion_token_ids
    )
    assert second.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_later_turns_go_to_the_server_that_has_the_prefix(new_server, tiny_model):
    servers = [new_server(tiny_model(), make_tokenizer()) for _ in range(2)]
    for server in servers:
        server.reply = turns("A")

    async def work(engine):
        asked = [[{"role": "user", "content": text}] for text in "ab"]
        requests = [SampleRequest(messages, SamplingSettings(), 1, 0) for messages in asked]
        for request, [sample] in zip(
            requests, await asyncio.gather(*map(engine.sample, requests)), strict=True
        ):
            request.messages += [sample.message(), {"role": "user", "content": "On"}]
            request.history = sample.prompt_token_ids + sample.completion_token_ids
            await engine.sample(request)  # alone, so that the load decides nothing

    play(work, engine="vllm", model=servers[0].model, base_url=[own.url for own in servers])
    for server in servers:
        _probe, first, second = (body["prompt"] for body in server.bodies)
        assert second[: len(first)] == first


def test_a_request_waits_for_its_own_server_only_while_others_can_use_the_free_one():
    async def run():
        balancer = LoadBalancer(["a", "b"], 1)
        a, b = await balancer.acquire(None), await balancer.acquire(None)
        for_a, for_b = (asyncio.create_task(balancer.acquire(None, own)) for own in (a, b))
        await asyncio.sleep(0)
        balancer.release(b)
        assert await for_b is b and not for_a.done()
        balancer.release(b)
        assert await for_a is b

    asyncio.run(asyncio.wait_for(run(), 30))


def test_a_chat_endpoints_calls_get_unique_ids_and_go_back_as_it_takes_them(chat, server):
    good, empty = {"name": "add", "arguments": {"a": 1}}, {"name": "add", "arguments": ""}
    broken = {"name": "add", "arguments": '{"a": '}
    server.reply = turns(calling(good, empty, broken, call_fields={"id": "same"}), calling(good))
    first, second, _ = chat(3)
    assert (first.status, first.finish_reason, first.content) == ("ok", "stop", "")
    assert [tuple(own["function"].values()) for own in first.tool_calls] == [
        ("add", '{"a": 1}'),
        ("add", "{}"),
        ("", 'add({"a": )'),
    ]
    ids = [own["id"] for own in [*first.tool_calls, *second.tool_calls]]
    assert ids[0] == "same" and len(set(ids)) == 4
    body = server.bodies[-1]
    assert body["tools"] == TOOLS
    assert [m["tool_call_id"] for m in body["messages"] if m["role"] == "tool"] == ids
    for sent in body["messages"][1]["tool_calls"]:
        assert sent["function"]["name"]
        assert isinstance(json.loads(sent["function"]["arguments"]), dict)


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_reasoning_and_signatures_go_back_as_they_came(chat, server, field):
    signed = {"id": "a", "extra_content": {"google": {"thought_signature": "s"}}}
    more = {field: "hm", "reasoning_details": [{"data": "x"}]}
    reply = calling({"name": "add", "arguments": "{}"}, call_fields=signed, **more)
    server.reply = turns(reply, "3")
    assert chat(2)[0].content == "<think>hm</think>"
    assert server.bodies[-1]["messages"][1] == {"role": "assistant"} | reply["message"]


def test_reasoning_is_left_out_for_an_endpoint_that_refuses_it(chat, server):
    async def refuse(request, body):
        has_any = any("reasoning_content" in message for message in body["messages"])
        return error(400, "property 'reasoning_content' is unsupported") if has_any else None

    server.intercept = refuse
    server.reply = turns({"message": {"content": "A", "reasoning_content": "hm"}})
    chat(3)
    assert len(server.bodies) == 4
    assert server.bodies[-1]["messages"][1] == {"role": "assistant", "content": "A"}


@pytest.mark.parametrize(
    ("status", "message"),
    [(400, "scripted does not support tools"), (500, "tools param requires --jinja flag")],
)
def test_an_endpoint_that_refuses_tools_stops_the_run(chat, server, status, message):
    async def refuse(request, body):
        return error(status, message) if "tools" in body else None

    server.intercept = refuse
    with pytest.raises(InputError, match=f"refuses the environment's tools.*{message}"):
        chat(1)
    assert all("tools" in body for body in server.bodies)


@pytest.mark.parametrize(
    ("message", "status"),
    [
        ("The input token count (9) exceeds the maximum allowed (8).", "prompt_too_long"),
        ("Input is too long for requested model.", "prompt_too_long"),
        ("This tool result is not allowed.", "request_refused"),
    ],
)
def test_a_later_turn_that_is_refused_is_that_episodes_fault(chat, server, message, status):
    async def refuse(request, body):
        return error(400, message) if body["messages"][-1]["role"] == "tool" else None

    server.reply, server.intercept = turns(ADD), refuse
    with pytest.raises(RequestError) as caught:
        chat(2, tokens_per_minute=10**9)
    assert caught.value.status == status


def test_tools_in_extra_body_may_not_replace_the_environments(chat, server):
    with pytest.raises(InputError, match=r"extra_body\.tools"):
        chat(1, extra_body={"tools": []})
    assert not server.bodies


def test_a_providers_own_fields_stay_out_of_the_rows(generate, server):
    Path("tools.py").write_text('def add(a: int) -> int:\n    """Adds one."""\n    return a + 1\n')
    signed = {"id": "\ud800", "extra_content": {"signature": "\ud800"}}
    function = {"name": "add", "arguments": '{"a": 1}'}
    server.reply = turns(calling(function, call_fields=signed, reasoning="hm"), "2")
    generate(1, "--group-size=2", "--set", "env.tools=[tools.py:add]")
    for row in read("run"):
        reply, result, _ = row["messages"][-3:]
        assert reply["tool_calls"] == [{"id": "\ufffd", "type": "function", "function": function}]
        assert (reply["content"], result["content"]) == ("<think>hm</think>", "2")
