"""Against a scripted server, for faults. tests/real_vllm has the real one."""

import json
import sys
from pathlib import Path

import psutil
import pytest

from support.runs import SHORT, read, start, wait_until
from support.tiny_models import make_tokenizer


@pytest.fixture
def vllm(new_server, counter):
    return new_server(counter, make_tokenizer())


@pytest.fixture
def generate(cli, vllm, counter):
    def run(*arguments, code=0):
        common = ["letter-counting", "--model", counter, "--base-url", vllm.url, "--groups", 2]
        return cli("generate", *common, *arguments, code=code)

    return run


@pytest.fixture
def policy(cli, counter):
    cli("generate", *SHORT, "--model", counter, "--groups", 4, "--out", "data")
    cli("train", "data", "--out", "trained")
    return "trained/policies/0001"


def test_rows_have_the_same_columns_and_prompts_as_the_embedded_engine(cli, generate, counter):
    generate("--out", "served")
    local = ["--engine", "embedded", "--model", counter, "--set", "sampling.max_tokens=4"]
    cli("generate", "letter-counting", *local, "--groups", 2, "--out", "local")
    served, embedded = (
        min(read(run), key=lambda row: row["task_index"]) for run in ("served", "local")
    )
    for column in ("prompt", "prompt_token_ids", "tokenizer_hash", "policy_id", "logprobs_mode"):
        assert served[column] == embedded[column] is not None
    text = make_tokenizer().decode(served["completion_token_ids"])
    assert text == served["completion"] + "<|end|>"
    assert len(served["logprobs"]) == len(served["completion_token_ids"])


def test_requests_leave_nothing_to_the_servers_defaults_and_fit_its_context(generate, vllm):
    generate()
    body = vllm.bodies[-1]
    assert (body["top_p"], body["top_k"], body["min_p"], body["repetition_penalty"]) == (
        1,
        -1,
        0,
        1,
    )
    assert len(body["prompt"]) + body["max_tokens"] == 2048


def test_raw_logprobs_are_found_by_probing(generate, vllm):
    vllm.processed_logprobs = False
    result = generate("--out", "run", "--set", "sampling.temperature=0.7")
    assert "--logprobs-mode processed_logprobs" in result.err
    assert {row["logprobs_mode"] for row in read("run")} == {"raw"}


def test_an_adapter_reaches_every_server_and_is_unloaded(generate, vllm, new_server, policy):
    second = new_server(vllm.model, vllm.tokenizer)
    generate("--policy", policy, "--base-url", second.url)
    for server in (vllm, second):
        assert server.bodies[-1]["model"].startswith("rollmill-")
        assert server.answered > 16 and not server.adapters


def test_a_server_that_lost_its_adapter_gets_it_again(generate, vllm, policy):
    async def restart_once(request, body):
        if len(vllm.bodies) == 2:
            vllm.adapters.clear()

    vllm.intercept = restart_once
    generate("--policy", policy, "--out", "run")
    assert [row["status"] for row in read("run")] == ["ok"] * 32


def test_a_server_with_another_model_is_refused(generate, vllm):
    vllm.model = "some/other-model"
    assert "it has: some/other-model" in generate(code=2).message


def stand_in(folder, code):
    """A program in the place of vLLM's Python."""
    path = Path(folder, "python")
    path.write_text(f"#!{sys.executable}\nimport json, os, subprocess, sys, time\n{code}")
    path.chmod(0o755)
    return f"policy.server.python={path}"


def test_a_server_that_dies_has_its_last_lines_shown_and_its_log_kept(cli, counter, tmp_path):
    python = stand_in(
        tmp_path,
        "print(json.dumps([os.environ['CUDA_VISIBLE_DEVICES'], *sys.argv]), flush=True)\n"
        "sys.exit('CUDA out of memory')",
    )
    arguments = ["--model", counter, "--set", python, "--set", 'policy.server.gpus=["2,3"]']
    result = cli("generate", "letter-counting", *arguments, "--out", "run", code=1)
    assert "exit code 1" in result.message and "| CUDA out of memory" in result.message
    gpus, *command = json.loads(Path("run/logs/vllm-0.log").read_text().splitlines()[0])
    command.remove("--enable-prompt-tokens-details")  # the one flag without a value
    given = dict(zip(command[1::2], command[2::2], strict=True))
    assert (gpus, given["--tensor-parallel-size"]) == ("2,3", "2")
    assert not {"--host", "--port"} & given.keys() and not Path(given["--uds"]).parent.exists()
    assert given["--max-model-len"] == "16384"
    cli("generate", *SHORT, "--model", counter, "--groups", 1, "--out", "run")


@pytest.mark.parametrize("end", ["kill", "terminate"])
def test_a_started_server_and_its_children_end_with_the_run(counter, tmp_path, monkeypatch, end):
    pids = tmp_path / "pids"
    python = stand_in(
        tmp_path,
        "child = subprocess.Popen(['sleep', '200'])\n"
        "import socket; socket.socket(socket.AF_UNIX).bind(sys.argv[-1])\n"
        f"open({str(pids)!r}, 'w').write(f'{{os.getpid()}} {{child.pid}}')\ntime.sleep(200)",
    )
    (long := tmp_path / ("long" * 30)).mkdir()  # no socket's path could start with it
    monkeypatch.setenv("TMPDIR", str(long))
    process = start(
        "generate", "letter-counting", "--model", counter, "--set", python, cwd=tmp_path
    )
    started = [
        psutil.Process(int(pid))
        for pid in wait_until(lambda: pids.exists() and pids.read_text().split())
    ]
    folder = Path(started[0].cmdline()[-1]).parent
    assert folder.stat().st_mode & 0o777 == 0o700
    assert started[0].environ()["VLLM_RPC_BASE_PATH"] == str(folder)
    getattr(process, end)()
    process.communicate()
    wait_until(lambda: not any(map(is_alive, started)) and not folder.exists(), 30)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_prompt_that_the_template_refuses_is_one_tasks_error(cli, vllm, counter):
    template = "{{ raise_exception('Not this one') if 'Oslo' in messages[-1].content }}"
    Path("own.yaml").write_text(
        json.dumps(
            {
                "extends": "math",
                "policy": {"chat_template": template + make_tokenizer().chat_template},
            }
        )
    )
    Path("tasks.csv").write_text("question,answer\nHow far is Oslo?,4\nWhat is 2+2?,4\n")
    vllm.reply = lambda *_: "4"
    where = ["--model", counter, "--base-url", vllm.url, "--group-size=1", "--out=run"]
    cli("generate", "own.yaml", "--tasks=tasks.csv", *where)
    errors = {row["status"]: row["error"] for row in read("run")}
    assert (
        errors.keys() == {"ok", "request_refused"} and "Not this one" in errors["request_refused"]
    )
