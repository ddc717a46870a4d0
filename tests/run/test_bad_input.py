"""Each fault gives one message that names its cause, and leaves nothing behind or changed."""

import json
import os
from pathlib import Path

import pytest

from support.runs import free_port, snapshot, start
from support.scripted_server import error


@pytest.fixture
def refusal(cli):
    def run(*arguments):
        before = snapshot(".")
        result = cli(*arguments, code=2)
        assert snapshot(".") == before and not result.out
        return result.message

    return run


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("sampling: {temprature: 1}", "'sampling.temprature'. Did you mean 'sampling.temperature'"),
        ("group_size: 4", "Did you mean 'sampling.group_size'"),
        ("env: {thinkng: optional}", "Did you mean 'env.thinking'"),
        ("env: letter-countin", "Did you mean letter-counting"),
        ("sampling:\n  a: [1\n b: 2", "line 4: this is not valid YAML"),
        ("seed: 1\nseed: 2", "line 3: this is not valid YAML: the key 'seed' appears twice"),
        ("groups: many", "groups: Input should be a valid integer"),
        ("sampling: 3", "sampling: this is a section"),
        ("filter: {min_pass_rate: 0.9}", "no group could be kept"),
        ("curriculum: {level: 11}", "levels 1 to 10"),
        ("policy: {base_url: 'localhost:8000'}", "no address like"),
        ("policy: {base_url: 'http://127.0.0.1:1'}", "add --engine"),
        ("policy: {server: {args: [--api-key, x]}}", "would be stored"),
        ("policy: {server: {env: {AWS_SECRET_ACCESS_KEY: x}}}", "would be stored"),
        ("policy: {extra_body: {api_key: x}}", "would be stored"),
        ("policy: {adapter: nowhere}", "no policy folder"),
    ],
)
@pytest.mark.parametrize("command", ["generate", "evaluate"])
def test_a_faulty_recipe(refusal, command, text, said):
    Path("mine.yaml").write_text(f"extends: quickstart\n{text}\n")
    assert said in refusal(command, "mine.yaml", "--out", "run")


@pytest.mark.parametrize("text", ["", "# nothing\n", "just words", "- a\n- list"])
def test_a_file_that_is_no_recipe_never_means_the_defaults(refusal, text):
    Path("mine.yaml").write_text(text)
    assert "is not a recipe" in refusal("run", "mine.yaml")


def test_unknown_names(refusal):
    assert "Did you mean quickstart" in refusal("run", "quikstart")
    assert "'filter.min_pass_rate'" in refusal("run", "quickstart", "--set", "filter.min_rate=0")
    assert "no folder nowhere" in refusal("query", "nowhere", "ladder")


def test_a_missing_model(refusal, on_server, server, tmp_path):
    assert "no model folder" in refusal("generate", "quickstart", "--model", "./nowhere")
    assert "`wrong` does not exist" in refusal("generate", *on_server, "--model", "wrong")

    env = {**os.environ, "HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "hub")}
    process = start("generate", "quickstart", "--model", "no/such-model", "--out", "run", env=env)
    errors = process.communicate(timeout=120)[1]
    assert process.returncode == 2 and not Path("run").exists()
    assert errors.startswith("rollmill: The model 'no/such-model'") and errors.count("\n") == 1


@pytest.mark.parametrize("engine", ["openai", "vllm"])
def test_an_unreachable_server(refusal, counter, engine):
    url = f"http://127.0.0.1:{free_port()}/v1"
    arguments = ["--engine", engine, "--base-url", url, "--model", counter]
    assert f"cannot reach {url}" in refusal("generate", "letter-counting", *arguments)


def test_a_wrong_key_and_then_the_right_one(cli, refusal, on_server, server, monkeypatch):
    async def guard(request, body):
        sent = request.headers["Authorization"]
        return None if sent == "Bearer sk-right" else error(401, f"Incorrect key: {sent}")

    server.intercept = guard
    command = ["generate", *on_server, "--groups", 2, "--out", "run"]
    assert "there is none in the environment variable OPENAI_API_KEY" in refusal(*command)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-wrong")
    message = refusal(*command)
    assert "refused the key" in message and "sk-wrong" not in message
    monkeypatch.setenv("OPENAI_API_KEY", "sk-right")
    cli(*command)


def test_a_password_in_an_address_is_refused_and_not_shown(refusal, on_server):
    message = refusal("generate", *on_server, "--base-url", "http://me:hunter2@127.0.0.1:1/v1")
    assert "cannot hold a password" in message and "hunter2" not in message


def test_an_out_that_holds_something_else(cli, refusal, on_server):
    cli("generate", *on_server, "--groups", 1, "--out", "run")
    assert "made by `rollmill generate`" in refusal("run", "quickstart", "--out", "run")
    assert "holds another run" in refusal("generate", "quickstart", "--out", "run")
    assert "holds another run" in refusal("train", "run", "--out", "run")
    Path("papers").mkdir()
    Path("papers/thesis.txt").write_text("mine")
    assert "thesis.txt" in refusal("generate", *on_server, "--out", "papers")
    assert "is a file" in refusal("generate", *on_server, "--out", "papers/thesis.txt")


def test_a_newer_format(cli, refusal, on_server):
    cli("generate", *on_server, "--groups", 1, "--out", "run")
    description = json.loads(Path("run/run.json").read_text())
    Path("run/run.json").write_text(json.dumps(description | {"format_version": 99}))
    assert "Upgrade rollmill" in refusal("query", "run", "ladder")
    assert "Upgrade rollmill" in refusal("generate", *on_server, "--out", "run")
