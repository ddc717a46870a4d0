"""No key in `extra_body` is stored or shown."""

import json
from pathlib import Path

import pytest

from rollmill.pipeline.recipe.engine import EngineSettings
from support.runs import read, snapshot
from support.scripted_server import error

KEY = "k3y0f1no2known3shape"


def is_stored(folder):
    return any(KEY.encode() in path.read_bytes() for path in snapshot(folder))


@pytest.mark.parametrize(
    ("extra_body", "advice"),
    [
        ({"extra_headers": {"X-Gateway": KEY}}, "headers: {X-Gateway: NAME}"),
        ({"data_sources": [{"authentication": {"key": KEY}}]}, "${NAME}"),
        ({"metadata": {"accessToken": KEY}}, "${NAME}"),
        ({"note": f"Bearer {KEY}"}, "${NAME}"),
        ({"api_base": f"https://me:{KEY}@example.com"}, "${NAME}"),
    ],
)
def test_a_key_at_any_depth_is_refused(generate, extra_body, advice):
    result = generate(1, code=2, extra_body=json.dumps(extra_body))
    assert advice in result.message and KEY not in result.err and not is_stored(".")


def test_what_only_resembles_a_key_is_taken():
    schema = {"properties": {"password": {"type": "string"}}, "required": ["password"]}
    body = {"guided_json": schema, "template": {"eos_token": "<|end|>"}, "prompt_cache_key": "a"}
    assert EngineSettings(model="any", extra_body=body).extra_body == body


def test_a_value_from_the_environment_is_sent_and_never_stored(generate, server, monkeypatch):
    async def echo(request, body):
        return error(400, f"{KEY}: context length") if len(server.bodies) == 1 else None

    server.intercept, body = echo, json.dumps({"search": {"api_key": "${SEARCH}"}})
    assert "SEARCH, which is unset" in generate(1, code=2, extra_body=body).message
    monkeypatch.setenv("SEARCH", KEY)
    generate(1, extra_body=body)
    assert server.bodies[0]["search"] == {"api_key": KEY}
    assert "[key]" in read("run")[0]["error"] and not is_stored("run")


def test_a_stored_run_that_holds_a_key_opens_and_passes_it_on_nowhere(cli, generate, server):
    generate(1, "--group-size=2", extra_body="{min_p: 0.1}")
    described = json.loads(Path("run/run.json").read_text())
    body = {"min_p": 0.1, "extra_headers": {"Authorization": KEY}}
    described["recipe"]["policy"]["extra_body"] = body
    described["flags"]["fields"]["policy.extra_body"] = body
    described["flags"]["fields"]["policy.extra_body.extra_headers.Cookie"] = KEY
    Path("run/run.json").write_text(json.dumps(described))

    results = [cli(command, "run", "--out", command) for command in ("rescore", "curate")]
    results.append(generate(2))
    assert len(read("run")) == 4 and server.bodies[-1]["min_p"] == 0.1
    assert KEY not in str(results) and not is_stored(".")
