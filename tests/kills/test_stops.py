"""SIGTERM and Ctrl-C in each stage. What holds a command up here would take ten minutes."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from rollmill.pipeline.processes import shutdown
from support.runs import SHORT, read, start, wait_until
from support.sandbox import needs_sandbox

_TIMEOUT_S = 60
_RESUME_HINT = "To resume, repeat the command"
_ENVIRONMENT = """
import multiprocessing, pathlib, time
from rollmill import Environment, Task, Verdict

def hang():
    pathlib.Path("busy").touch()
    time.sleep(600)

class Own(Environment):
    def task(self, key):
        return Task([{{"role": "user", "content": f"{{key.split}} {{key.index}}"}}])

    {method}
"""


@contextmanager
def running(*command):
    process = start(*command, "--out", "run", start_new_session=True)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


def descendants(process):
    assert process.poll() is None, process.communicate()
    return psutil.Process(process.pid).children(recursive=True)


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def stop(process, number):
    """Returns its message. Ctrl-C goes to the whole process group, as from a terminal."""
    children = descendants(process)
    (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
    errors = process.communicate(timeout=_TIMEOUT_S)[1]
    assert process.returncode == 1 and "Traceback" not in errors, errors
    assert errors.count("rollmill: ") == 1, errors
    wait_until(lambda: all(map(is_gone, children)), 10)
    return errors.partition("rollmill: ")[2]


@pytest.fixture
def scripted(cli, server):
    server.reply = lambda prompt, rng: "an answer"
    where = ["--engine", "openai", "--model", "scripted", "--base-url", server.url]
    return [*where, "--groups", 2, "--group-size", 2]


def own_environment(method):
    Path("own.py").write_text(_ENVIRONMENT.format(method=method))
    Path("own.yaml").write_text("env: {name: own.py}\npolicy: {model: scripted}\n")
    return "own.yaml"


def test_a_users_slow_scorer_is_not_waited_for_and_its_answers_are_kept(cli, scripted, server):
    method = """def score(self, task, reply):
        return Verdict(1) if pathlib.Path("quick").exists() else hang()"""
    command = ["generate", own_environment(method), *scripted]
    with running(*command, "--groups", 1) as process:
        wait_until(Path("busy").exists)
        assert _RESUME_HINT in stop(process, signal.SIGINT)
    Path("quick").touch()
    cli(*command, "--out", "run")
    assert len(read("run")) == server.answered == 4


def test_code_that_blocks_the_event_loop_is_given_up_on(scripted):
    method = """async def score_group(self, *_):
        from rollmill.pipeline.processes import shutdown
        shutdown.GRACE_PERIOD_S /= 10
        hang()"""
    recipe = own_environment(method)
    assert shutdown.GRACE_PERIOD_S == 10  # as the manual says
    with running("generate", recipe, *scripted) as process:
        wait_until(Path("busy").exists)
        assert "without waiting" in stop(process, signal.SIGTERM)


def test_a_scorers_forked_process_does_not_keep_a_dead_runs_lock(cli, scripted):
    method = """def score(self, task, reply):
        if not pathlib.Path("busy").exists():
            multiprocessing.get_context("fork").Process(target=hang).start()
            time.sleep(600)
        return Verdict(1)"""
    command = ["generate", own_environment(method), *scripted]
    with running(*command) as process:
        wait_until(Path("busy").exists)
        forked = descendants(process)
        process.kill()
        process.wait()
        cli(*command, "--out", "run")
        assert forked and not any(map(is_gone, forked))


@pytest.mark.slow
def test_a_forked_process_keeps_no_server_alive_and_its_end_stops_no_run(tmp_path):
    script = f"""
import multiprocessing, os, pathlib, sys, time
from rollmill.pipeline.processes import shutdown
from rollmill.pipeline.processes.child import ChildProcess

with shutdown.on_signals(lambda: None) as asked:
    log = pathlib.Path({str(tmp_path / "log")!r})
    command = [sys.executable, "-c", "import time; time.sleep(600)"]
    child = ChildProcess("It", command, log=log, env={{}})
    fork = multiprocessing.get_context("fork")
    brief, lasting = (fork.Process(target=time.sleep, args=[600], daemon=True) for _ in "12")
    lasting.start(), brief.start(), brief.terminate(), brief.join()
    child.stop()
    print(brief.exitcode, asked.wait(0.2))
"""
    ended = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=_TIMEOUT_S
    )
    assert (ended.stdout, ended.stderr) == (f"{-signal.SIGTERM} False\n", "")


def test_a_long_comparison_ends_with_its_worker(scripted, server):
    server.reply = lambda prompt, rng: r"\boxed{(x+y+z+1)^{4000} + 9^{9^{9}} \cdot 7^{8^{9}}}"
    with running("generate", "math", *scripted, "--set", "env.math_timeout_s=600") as process:
        wait_until(lambda: descendants(process))
        assert _RESUME_HINT in stop(process, signal.SIGTERM)
    assert not read("run")


@needs_sandbox
def test_a_sandboxed_program_ends_and_gets_no_verdict(scripted, server):
    program = "import time\ntime.sleep(600)"
    server.reply = lambda prompt, rng: f"```python\n{program}\n```"

    def is_running():
        with suppress(psutil.NoSuchProcess):
            return server.answered and descendants(process)

    with running("generate", "code", *scripted, "--set", "env.limits.time_s=600") as process:
        wait_until(is_running)
        assert _RESUME_HINT in stop(process, signal.SIGINT)
    assert not read("run")


def test_embedded_sampling_ends_between_two_tokens(cli, tiny_model):
    endless = ["--model", tiny_model(), "--groups", 10**6, "--set", "sampling.max_tokens=50"]
    with running("generate", *SHORT, *endless) as process:
        wait_until(lambda: any(file.stat().st_size for file in Path("run").glob("journal/*")))
        assert _RESUME_HINT in stop(process, signal.SIGINT)


def test_a_run_ends_in_mid_training_with_its_prefect_server_and_its_requests(
    cli, new_server, tiny_model
):
    from support.rounds import RECIPE
    from support.tiny_models import make_tokenizer

    async def later_rounds_hang(request, body):
        await asyncio.sleep(600 * (len(server.bodies) > 1 + 2 + 4))

    server = new_server(tiny_model(), make_tokenizer())
    server.reply, server.intercept = lambda prompt, rng: rng.choice("01"), later_rounds_hang
    Path("recipe.yaml").write_text(RECIPE)
    fields = {"evaluation.tasks": 2, "policy.concurrency": 1, "train.epochs": 2000}
    fields |= {"train.checkpoint_every_s": 0, "max_staleness": 1, "rounds": 2, "groups": 4}
    command = ["--engine", "vllm", "--base-url", server.url, "--model", server.model]
    command += [f"--set={name}={json.dumps(value)}" for name, value in fields.items()]
    with running("run", "recipe.yaml", *command) as process:
        wait_until(lambda: any(Path("run").glob("checkpoints/step-*")) or process.poll(), 300)
        assert descendants(process) and server.in_flight
        assert _RESUME_HINT in stop(process, signal.SIGTERM)
    assert len(read("run")) == 4 * 8
