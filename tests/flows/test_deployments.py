"""Prefect's own commands, on a real Prefect server."""

import json
import os
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from rollmill.pipeline.processes.local_server import LocalServer
from support.runs import SHORT, SMALL_MODEL, finish, groups_of, read, start, wait_until

PREFECT = str(Path(sys.executable).with_name("prefect"))


class Prefect:
    def __init__(self, url, home):
        self.url, self.home = f"{url}/api", home
        self.env = {**os.environ, "PREFECT_API_URL": self.url, "PREFECT_RUNNER_POLL_FREQUENCY": "1"}

    def list(self, things):
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self.url}/{things}/filter", b"{}", headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return json.load(reply)

    def run(self, deployment, **parameters):
        command = [PREFECT, "deployment", "run", deployment, "--params", json.dumps(parameters)]
        command += ["--watch", "--watch-interval", "1", "--watch-timeout", "300"]
        return subprocess.run(command, env=self.env, capture_output=True, text=True)


@pytest.fixture(scope="module")
def prefect(tmp_path_factory):
    home = tmp_path_factory.mktemp("served")
    server = LocalServer(
        "Prefect",
        lambda port: [PREFECT, "server", "start", "--host=127.0.0.1", f"--port={port}", "--no-ui"],
        log=home / "server.log",
        env={"PREFECT_HOME": str(home / "prefect")},
    )
    try:
        server.wait_until_ready("/api/health", 180)
        prefect = Prefect(server.url, home)
        with (home / "serve.log").open("w") as log:
            serving = start("serve", env=prefect.env, cwd=home, stdout=log, stderr=log)
        try:
            wait_until(lambda: any(d["status"] == "READY" for d in prefect.list("deployments")))
            yield prefect
        finally:
            serving.kill()
            serving.wait()
    finally:
        server.stop()


def test_the_default_deployment_keeps_groups_with_no_further_set_up(prefect):
    result = prefect.run("generate-letter-counting/default")
    assert result.returncode == 0, result.stdout + (prefect.home / "serve.log").read_text()
    [run] = (prefect.home / "runs").iterdir()
    groups = groups_of(read(run))
    assert (groups[0][0]["model"], groups[0][0]["engine"]) == (SMALL_MODEL, "embedded")
    kept = sum(group[0]["kept"] for group in groups)
    assert kept > 0
    assert any(f"and kept {kept} " in artifact["data"] for artifact in prefect.list("artifacts"))


def test_the_gpu_deployment_is_full_size_and_takes_parameters(prefect, server):
    where = {"engine": "openai", "base_url": server.url, "model": "scripted"}
    assert prefect.run("generate-letter-counting/gpu", out="api", groups=3, **where).returncode == 0
    assert [len(group) for group in groups_of(read(prefect.home / "api"))] == [16] * 3
    assert server.bodies[0]["max_completion_tokens"] == 15360


def test_a_command_on_stored_runs_is_a_deployment(prefect, cli, on_server):
    cli("generate", *on_server, "--groups", 3, "--out", prefect.home / "raw")
    result = prefect.run("curate/default", runs=["raw"], out="clean", max_per_task=2)
    assert result.returncode == 0, result.stdout + (prefect.home / "serve.log").read_text()
    assert sum(not row["removed"] for row in read(prefect.home / "clean")) == 6
    assert "rollmill-curate" in [artifact["key"] for artifact in prefect.list("artifacts")]


def test_each_stage_is_a_task_and_each_round_leaves_an_artifact(prefect, counter):
    small = ["--set", "warm_start.demonstrations=16", "--set", "evaluation.tasks=10"]
    arguments = [*SHORT, "--model", counter, "--rounds", 1, "--groups", 8, *small]
    finish(start("run", *arguments, "--out", "rounds", env=prefect.env, cwd=prefect.home))
    expected = {
        "evaluate-start",
        *(f"round-0-{stage}" for stage in ("demonstrate", "train", "evaluate")),
        *(f"round-1-{stage}" for stage in ("generate", "train", "evaluate")),
    }
    wait_until(
        lambda: {task["name"] for task in prefect.list("task_runs")} - {"generate"} == expected
    )
    pages = {a["key"].split("-", 2)[-1]: a["data"] for a in prefect.list("artifacts")}
    assert "16 worked answers" in pages["round-0"]
    assert "Sampled 8 groups" in pages["round-1"] and "Trained policy 2 by GRPO" in pages["round-1"]
    assert "warm start" in pages["summary"]
    assert any("Round 1, sampling" in entry["message"] for entry in prefect.list("logs"))
