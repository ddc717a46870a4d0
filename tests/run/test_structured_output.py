import json
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from rollmill.flows.commands.run import RunCommand
from rollmill.flows.commands.shared import RunFolderCommand
from rollmill.pipeline.engines.batch import submissions, waves
from rollmill.pipeline.store.run_settings import Invocation, resolve
from support.batch_server import BatchServer
from support.runs import read
from support.scripted_server import call, error, turns

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
VALID = '```json\n{"n": 4}\n```'
PRICE = ("--set", "policy.price={input: 1000, output: 2000}")
REQUEST_TOKENS, REQUEST_DOLLARS = 40, 0.05
CODE = """
from pydantic import BaseModel, field_validator

class Even(BaseModel):
    n: int

    @field_validator("n")
    @classmethod
    def even(cls, n):
        assert 12 % n == 0, "no divisor"
        return n

def is_four(fields):
    return fields["n"] == 4

def double(n: int) -> int:
    "Doubles it."
    return 2 * n
"""


@pytest.fixture
def files(cli):
    Path("schema.json").write_text(json.dumps(SCHEMA))
    Path("code.py").write_text(CODE)
    Path("rows.csv").write_text("prompt\nOne\nTwo\nThree\n")
    return ["prompts", "--tasks", "rows.csv", "--schema", "schema.json", "--seed", 0]


@pytest.fixture
def command(files, server):
    engine = ["--engine", "openai", "--model", "scripted", "--base-url", server.url]
    return ["generate", *files, *engine, "--out", "run"]


@pytest.fixture
def on_vllm(files, new_server, tiny_model):
    server = new_server(tiny_model(), AutoTokenizer.from_pretrained(tiny_model()))
    server.reply = lambda prompt, rng: rng.choice(['{"n": 4}', '{"n": 3}', "four"])
    engine = ["--model", tiny_model(), "--base-url", server.url, "--group-size", 8]
    scoring = ["--reward", "code.py:is_four", "--set", "filter.keep=signal"]
    return server, [*files, *engine, *scoring, "--out", "run"]


def valid_after(invalid):
    """A `reply` that gives each prompt so many invalid replies first."""
    seen = []

    def reply(prompt, rng):
        seen.append(prompt.last)
        return VALID if seen.count(prompt.last) > invalid else f"bad {len(seen)}"

    return reply


def test_invalid_replies_are_sampled_again_stored_and_paid_for(cli, command, server):
    server.reply = valid_after(2)
    cli(*command, *PRICE)
    rows, rejected = read("run"), read("run", "judgements")
    assert [(row["status"], row["fields"]) for row in rows] == [("ok", '{"n": 4}')] * 3
    assert sorted(own["attempt"] for own in rejected) == [0, 0, 0, 1, 1, 1]
    assert all(own["reply"].startswith("bad") and "no JSON" in own["error"] for own in rejected)
    assert len({body["seed"] for body in server.bodies}) == len(server.bodies) == 9
    [spent] = cli("query", "run", "spending", "--format", "json").json()
    in_rows = sum(own["cost_usd"] for own in rows + rejected)
    assert spent["dollars"] == pytest.approx(9 * REQUEST_DOLLARS) == in_rows

    sent = [body["messages"] for body in server.bodies]
    assert all(row["prompt"] in sent and row["task_prompt"] == row["prompt"] for row in rows)
    assert json.dumps(SCHEMA) in sent[0][0]["content"]
    assert server.bodies[0]["response_format"]["json_schema"]["strict"]
    assert json.loads(Path("run/run.json").read_text())["fields_schema"] == SCHEMA
    cli("check", "run")


def test_a_stop_between_attempts_loses_none_and_repeats_none(cli, command, server):
    server.reply = valid_after(2)
    one_at_a_time = ("--set", "policy.concurrency=1")
    cli(*command, *one_at_a_time, "--budget-tokens", 2 * REQUEST_TOKENS, code=3)
    assert len(server.bodies) == 2 and not read("run")
    cli(*command, "--budget-tokens", 1000)
    assert len({body["seed"] for body in server.bodies}) == len(server.bodies) == 9
    assert len({own["reply"] for own in read("run", "judgements")}) == 6
    assert [row["status"] for row in read("run")] == ["ok"] * 3


def test_in_batches_each_round_of_attempts_is_one_wave(cli, files, monkeypatch, request):
    monkeypatch.setattr(waves, "TICK_S", 0.005)
    monkeypatch.setattr(submissions, "FIRST_POLL_S", 0.001)
    request.addfinalizer((server := BatchServer()).stop)
    server.reply = valid_after(2)
    engine = ["--engine", "openai", "--model", "scripted", "--base-url", server.url]
    cli("generate", *files, *engine, "--batch", "--group-size", 1, "--out", "run")
    assert [row["fields"] for row in read("run")] == ['{"n": 4}'] * 3
    assert len(read("run", "judgements")) == 6
    assert len(server.batches) == 3 and not server.billed_twice()


def test_a_row_that_stays_invalid_fails_and_the_same_command_makes_it_again(cli, command, server):
    server.reply = lambda prompt, rng: '{"n": "x"}' if prompt.last == "Two" else VALID
    cli(*command, code=3)
    [failed] = [row for row in read("run") if row["status"] != "ok"]
    assert (failed["status"], failed["fields"], failed["kept"]) == ("invalid_output", None, False)
    assert failed["error"] == "n: 'x' is not of type 'integer'" and len(server.bodies) == 5

    server.reply = lambda prompt, rng: VALID
    cli(*command)
    assert len({body["seed"] for body in server.bodies}) == len(server.bodies) == 6
    assert sum(row["status"] == "ok" for row in read("run")) == 3

    Path("schema.json").write_text(json.dumps(SCHEMA | {"required": []}))
    assert "another schema" in cli(*command, code=2).message


@pytest.mark.parametrize(
    ("accepted", "refusal"),
    [
        ("json_schema", "Invalid schema for response_format 'output'"),
        ("json_object", "This response_format type is unavailable now"),
        (None, "Extra inputs are not permitted"),
    ],
)
def test_an_endpoint_gets_the_strictest_format_that_it_takes(
    cli, command, server, accepted, refusal
):
    async def refuse(request, body):
        given = body.get("response_format")
        is_strict = given and given.get("json_schema", {}).get("strict")
        return error(400, refusal) if given and (is_strict or given["type"] != accepted) else None

    server.reply, server.intercept = lambda prompt, rng: VALID, refuse
    result = cli(*command, "--group-size", 2, "--set", "policy.concurrency=1")
    assert result.err.count("Replies are still validated") == 1
    last = [(own.get("response_format", {}).get("type"), own["n"]) for own in server.bodies[-2:]]
    assert last == [(accepted, 2)] * 2
    assert [row["fields"] for row in read("run")] == ['{"n": 4}'] * 6


def test_a_validator_that_refuses_is_retried_and_one_that_crashes_is_an_error(cli, command, server):
    replies = {"One": iter([5, 4]), "Two": iter([0]), "Three": iter(["3"])}
    server.reply = lambda prompt, rng: json.dumps({"n": next(replies[prompt.last])})
    cli(*command, "--schema", "code.py:Even", "--set", "env.rewards=[code.py:is_four]")
    one, two, three = sorted(read("run"), key=lambda row: row["row_number"])
    assert (one["correct"], three["correct"], three["fields"]) == (True, False, '{"n": 3}')
    assert two["status"] == "scorer_error" and "ZeroDivisionError" in two["error"]
    assert ["no divisor" in own["error"] for own in read("run", "judgements")] == [True]


def test_validate_checks_the_schema_and_gives_no_reward_a_reply_without_fields(cli, files):
    assert "must fit env.schema" in cli("validate", *files, "--reward", "code.py:is_four").out
    Path("schema.json").write_text('{"type": "array"}')
    assert "must describe an object" in cli("validate", *files, code=2).message


def test_with_tools_only_the_answer_is_validated_and_sampled_again(cli, command, server):
    answers = iter(["eight", VALID])
    first = turns(call("double", n=2))
    server.reply = lambda prompt, rng: next(answers) if prompt.turn else first(prompt, rng)
    cli(*command, "--groups", 1, "--set", "env.tools=[code.py:double]")
    [row] = read("run")
    assert (row["turns"], row["fields"], len(server.bodies)) == (2, '{"n": 4}', 3)
    assert not any("response_format" in body for body in server.bodies)


def test_vllm_enforces_it_and_grpo_refuses_those_rows(cli, on_vllm, monkeypatch):
    monkeypatch.setattr(RunCommand, "execute", RunFolderCommand.execute)  # without Prefect
    server, arguments = on_vllm
    cli("generate", *arguments, "--set", "env.schema_retries=20")
    assert server.bodies[-1]["structured_outputs"] == {"json": SCHEMA}
    assert all(row["fields"] for row in read("run"))
    assert "held to a schema" in cli("train", "run", "--algo", "grpo", code=2).message
    enforced = ("--set", "train.algo=grpo", "--set", "env.enforce_schema=true", "--out", "other")
    assert "env.enforce_schema" in cli("run", *arguments, *enforced, code=2).message


@pytest.mark.parametrize("trains", [True, False])
def test_a_run_enforces_it_only_if_it_does_not_train(files, trains):
    fields = {"env.schema": "schema.json", "train.enabled": trains}
    _, recipe = resolve(Invocation("run", "letter-counting", fields=fields), None)
    assert recipe.env.enforce_schema is not trains


def test_vllm_that_refuses_the_schema_is_asked_without(cli, on_vllm):
    async def refuse(request, body):
        return error(400, "unsupported") if "structured_outputs" in body else None

    server, arguments = on_vllm
    server.reply, server.intercept = lambda prompt, rng: VALID, refuse
    result = cli("generate", *arguments, "--set", "policy.concurrency=1")
    assert "not enforced by vLLM" in result.err
    assert sum("structured_outputs" in body for body in server.bodies) == 1
    assert all(row["correct"] for row in read("run"))


def test_an_evaluation_counts_an_invalid_reply_as_wrong(cli, on_vllm):
    server, arguments = on_vllm
    at = arguments.index("--group-size")
    cli("evaluate", *arguments[:at], *arguments[at + 2 :], "--samples", 8)
    assert not any("structured_outputs" in body for body in server.bodies)
    assert not read("run", "judgements")
    names = ("completion", "status", "score", "format_error", "logprobs_mode")
    assert {tuple(row[name] for name in names) for row in read("run", "evals")} == {
        ('{"n": 4}', "ok", 1, None, "processed"),
        ('{"n": 3}', "ok", 0, None, "processed"),
        ("four", "ok", 0, "invalid_output", "processed"),
    }
