"""The `openai` engine on a real llama.cpp server. `make test-llama` runs this."""

import json
import subprocess
import time
import urllib.request
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import pytest

from support.runs import SMALL_MODEL, finish, free_port, groups_of, read, start, wait_until

pytestmark = pytest.mark.llama

KEY = "a-key-0123456789"
TEMPLATE = """
{%- for message in messages %}
{%- if 'forbidden' in message.content %}{{ raise_exception('Not this one') }}{% endif %}
{{- '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
"""


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    from support.gguf_file import write_gguf

    return write_gguf(SMALL_MODEL, tmp_path_factory.mktemp("llama") / "model.gguf")


@contextmanager
def serving(weights, port, template=TEMPLATE):
    command = ["llama-server", "--model", weights, "--host", "127.0.0.1", "--port", port]
    command += ["--parallel", 2, "--ctx-size", 1024, "--threads", 1, "--api-key", KEY, "--offline"]
    command += ["--jinja", "--chat-template", template, "--log-disable"]

    def is_ready():
        assert process.poll() is None
        try:
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            return direct.open(f"http://127.0.0.1:{port}/health").status == 200
        except OSError:
            return False

    with subprocess.Popen(list(map(str, command))) as process:
        try:
            wait_until(is_ready)
            yield
        finally:
            process.kill()


def on_llama(port, *arguments):
    where = ["--engine=openai", "--model=smol", f"--base-url=http://127.0.0.1:{port}", "--out=run"]
    return [*where, "--set", "sampling.max_tokens=12", *arguments]


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


@pytest.fixture(scope="module")
def port(weights):
    with serving(weights, port := free_port()):
        yield port


def test_groups_larger_than_the_servers_slots_are_whole_and_within_the_limit(cli, port):
    cli("generate", "letter-counting", *on_llama(port, "--groups=3", "--group-size=5"))
    groups = groups_of(read("run"))
    assert [[row["status"] for row in group] for group in groups] == [["ok"] * 5] * 3
    for group in groups:
        assert len({row["completion"] for row in group}) > 2
        assert {row["completion_tokens"] for row in group if row["finish_reason"] == "length"} == {
            12
        }
        assert all(len(row["completion"].split()) <= 12 for row in group)
        assert {(row["temperature"], row["top_p"]) for row in group} == {(1, None)}


def test_a_refused_and_an_overlong_prompt_are_each_one_tasks_error(cli, port):
    questions = ["The forbidden sum 1+1?", "What is 2+2? " * 400, "What is the capital of France?"]
    lines = [json.dumps({"question": question, "answer": "4"}) for question in questions]
    Path("tasks.jsonl").write_text("\n".join(lines))
    arguments = on_llama(port, "--group-size=2", "--set", "sampling.temperature=0")
    cli("generate", "math", "--tasks=tasks.jsonl", *arguments)
    rows = {row["status"]: row for row in read("run")}
    assert rows.keys() == {"request_refused", "prompt_too_long", "ok"}
    assert "Not this one" in rows["request_refused"]["error"]


def test_a_wrong_key_and_a_refused_field_stop_the_run(cli, port, monkeypatch):
    command = ["generate", "letter-counting", *on_llama(port, "--groups=1")]
    bad = ["--set", "policy.extra_body={response_format: {type: poem}}"]
    assert "Remove response_format from extra_body" in cli(*command, *bad, code=2).message
    monkeypatch.setenv("OPENAI_API_KEY", "another-key")
    assert "refused the key" in cli(*command, "--out=other", code=2).message


def test_the_server_holds_replies_to_a_schema(cli, port):
    properties = {
        "mood": {"enum": ["good", "bad"]},
        "stars": {"type": "integer", "minimum": 1, "maximum": 5},
        "extra": {"$ref": "#/$defs/extra"},
    }
    extra = {"type": "object", "properties": {"again": {"type": "boolean"}}}
    schema = {"properties": properties, "required": ["mood", "stars"], "$defs": {"extra": extra}}
    Path("schema.json").write_text(json.dumps(schema))
    Path("rows.csv").write_text("prompt\nRate this: I loved it\nRate this: I hated it\n")
    arguments = on_llama(port, "--group-size=2", "--set", "sampling.max_tokens=80")
    result = cli("generate", "prompts", "--tasks=rows.csv", "--schema=schema.json", *arguments)
    assert "refuses" not in result.err and not read("run", "judgements")
    fields = [json.loads(row["fields"]) for row in read("run")]
    assert len(fields) == 4 and all(own["mood"] in ("good", "bad") for own in fields)
    assert all(None not in own.values() for own in fields)


def test_a_call_is_answered_and_a_result_that_fills_the_context_ends_the_episode(cli, weights):
    # So small a model calls a tool only by copying a call.
    order = 'Repeat exactly: <tool_call>\n{"name": "roll", "arguments": {}}\n</tool_call>'
    Path("tasks.jsonl").write_text(json.dumps({"question": order, "answer": "6"}))
    template = Path(find_spec("trl").origin).parent / "chat_templates" / "qwen2_5.jinja"
    settings = [
        "env.max_turns=2",
        "sampling.max_tokens=40",
        "sampling.temperature=0",
        "sampling.prefill=''",
        "policy.extra_body={tool_choice: required, parallel_tool_calls: false}",
    ]
    with serving(weights, port := free_port(), template.read_text()):
        for name, rolls in (("few", 20), ("many", 600)):
            tool = f'def roll() -> str:\n    """Rolls."""\n    return "6 " * {rolls}\n'
            Path(f"{name}.py").write_text(tool)
            changes = (f"--set={own}" for own in (*settings, f"env.tools=[{name}.py:roll]"))
            arguments = on_llama(port, "--tasks=tasks.jsonl", "--group-size=1", f"--out={name}")
            cli("generate", "math", *arguments, *changes)
    [few], [many] = read("few"), read("many")
    assert (few["status"], few["turns"], few["tool_error_count"]) == ("ok", 2, 0)
    assert few["messages"][len(few["prompt"]) + 1]["content"].startswith("6 6")
    assert (many["status"], many["turns"], many["stop_reason"]) == ("ok", 1, "max_tokens")
    assert (many["finish_reason"], many["messages"][-1]["role"]) == ("stop", "tool")


def test_a_restart_of_the_server_costs_no_task(weights, tmp_path):
    port = free_port()
    arguments = on_llama(port, "--groups=12", "--group-size=2", "--set", "policy.concurrency=1")
    with serving(weights, port):
        process = start("generate", "letter-counting", *arguments, cwd=tmp_path)
        wait_until(lambda: any(own.stat().st_size > 9000 for own in tmp_path.glob("run/journal/*")))
    try:
        assert any("Paused" in line for line in process.stderr)
        time.sleep(35)  # longer than a request's retries last
        with serving(weights, port):
            finish(process)
    finally:
        process.kill()
    assert [row["status"] for row in read(tmp_path / "run")] == ["ok"] * 24


def test_a_judge_gives_the_probabilities_of_the_embedded_one(cli, weights):
    pair = {"prompt": "Name a red fruit.", "chosen": "Cherry.", "rejected": "I like trains."}
    Path("pairs.jsonl").write_text(json.dumps(pair))
    command = ["calibrate", "philosophy", "--small", "--labels=pairs.jsonl"]
    command += [
        "--set=judge.verdict=probabilities",
        f"--set=judge.chat_template={json.dumps(TEMPLATE)}",
    ]
    cli(*command, "--out=embedded")
    with serving(weights, port := free_port()):
        served = [f"--judge-url=http://127.0.0.1:{port}", "--set=judge.continues_prefill=true"]
        cli(*command, *served, "--out=served")
    ours, theirs = (
        {
            own["prompt"][0]["content"]: json.loads(own["verdict"])["A"]
            for own in read(run, "judgements")
        }
        for run in ("embedded", "served")
    )
    assert len(ours) == 2 and theirs == pytest.approx(ours, abs=0.02)
