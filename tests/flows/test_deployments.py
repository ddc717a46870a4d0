"""Prefect's own commands, on a real Prefect server, with a real worker and `rollmill serve`."""

import asyncio
import fcntl
import json
import os
import signal
from pathlib import Path

import psutil
import pytest
import yaml

from rollmill.pipeline.processes.child import LocalServer
from rollmill.pipeline.recipe.files import built_in_recipes
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.journal import has_unsealed_rows
from support.paths import ROOT
from support.prefect_server import PREFECT, Prefect
from support.runs import ROLLMILL, SHORT, SMALL_MODEL, groups_of, read, start, wait_until
from support.scripted_server import error

pytestmark = pytest.mark.slow

WORKERS_KEY, BLOCKS_KEY, TYPED_KEY = "w0rkers0wn1key2abc", "bl0cks0wn1key2abcd", "typed1by2mistake3"
# Prefect takes half a second a deployment, and those of the other recipes differ only in a name.
DEPLOYED_RECIPES = {"math", "letter-counting"}


def prefect_yaml():
    return yaml.safe_load((ROOT / "prefect.yaml").read_text())


def is_deployed(entry):
    return entry["name"] not in built_in_recipes().keys() - {"quickstart", *DEPLOYED_RECIPES}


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
        retries = {"PREFECT_FLOWS_DEFAULT_RETRIES": "1"}
        with prefect.running([ROLLMILL, "serve"], home, **retries) as prefect.serving:
            prefect.wait_for("deployments", lambda deployment: deployment["status"] == "READY")
            yield prefect
    finally:
        server.stop()


@pytest.fixture(scope="module")
def worker(prefect, tmp_path_factory):
    folder = tmp_path_factory.mktemp("worker")
    command = [PREFECT, "worker", "start", "--pool", "rollmill", "--type", "process"]
    with prefect.running(command, folder, OPENAI_API_KEY=WORKERS_KEY) as process:
        prefect.wait_for("work_pools", lambda pool: pool["name"] == "rollmill")
        project, settings = tmp_path_factory.mktemp("project"), prefect_yaml()
        settings["deployments"] = list(filter(is_deployed, settings["deployments"]))
        (project / "prefect.yaml").write_text(yaml.safe_dump(settings))
        prefect.command("deploy", "--all", cwd=project)
        yield process


@pytest.fixture
def here(prefect):
    """Flows in this process report to the shared server."""
    from prefect.settings import PREFECT_API_URL, temporary_settings

    with temporary_settings({PREFECT_API_URL: prefect.url}):
        yield


def on(server):
    return {"engine": "openai", "base_url": server.url, "model": "scripted"}


def stall_after(server, count):
    first = len(server.bodies)

    async def intercept(request, body):
        if len(server.bodies) > first + count:
            await asyncio.sleep(600)

    server.intercept = intercept
    return lambda: len(server.bodies) > first + count


def folders_of(host, flow_run):
    return list(Path(host.cwd(), "runs").glob(f"*-{flow_run[-8:]}"))


def family(host):
    """Without multiprocessing's tracker, which is the host's own."""
    return [own for own in host.children(True) if "resource_tracker" not in str(own.cmdline())]


def assert_no_key(prefect, worker, *keys):
    output = Path(worker.cwd(), "output.log").read_bytes()
    for key in keys:
        assert key.encode() not in prefect.stored() + output


def test_the_default_deployment_keeps_groups_with_no_further_set_up(prefect):
    result = prefect.run("generate-letter-counting/default", groups=6, seed=0)
    assert result.returncode == 0, result.stdout + (prefect.home / "output.log").read_text()
    [run] = (prefect.home / "runs").glob("letter-counting-*")
    groups = groups_of(read(run))
    assert (groups[0][0]["model"], groups[0][0]["engine"]) == (SMALL_MODEL, "embedded")
    kept = sum(group[0]["kept"] for group in groups)
    assert kept > 0
    assert any(f"and kept {kept} " in artifact["data"] for artifact in prefect.list("artifacts"))


def test_the_gpu_deployment_is_full_size_and_takes_parameters(prefect, server):
    flow_run = prefect.submit("generate-letter-counting/gpu", out="api", groups=3, **on(server))
    assert prefect.ended(flow_run)["state_type"] == "COMPLETED"
    assert [len(group) for group in groups_of(read(prefect.home / "api"))] == [16] * 3
    assert server.bodies[0]["max_completion_tokens"] == 15360


def test_a_command_on_stored_runs_is_a_deployment(prefect, cli, on_server):
    cli("generate", *on_server, "--groups", 3, "--out", prefect.home / "raw")
    flow_run = prefect.submit("curate/default", runs=["raw"], out="clean", max_per_task=2)
    state = prefect.ended(flow_run)["state_type"]
    assert state == "COMPLETED", (prefect.home / "output.log").read_text()
    assert sum(not row["removed"] for row in read(prefect.home / "clean")) == 6
    assert "rollmill-curate" in [artifact["key"] for artifact in prefect.list("artifacts")]


def test_each_stage_is_a_task_and_each_round_leaves_an_artifact(prefect, here, cli, counter):
    small = ["--set", "warm_start.demonstrations=16", "--set", "evaluation.tasks=10"]
    arguments = [*SHORT, "--model", counter, "--rounds", 1, "--groups", 8, *small]
    cli("run", *arguments, "--out", "rounds")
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
    flow_run = prefect.newest()["id"]  # Prefect sends its logs in batches, from a thread
    wait_until(lambda: any("Round 1, sampling" in own["message"] for own in prefect.logs(flow_run)))


def test_no_training_only_samples_and_scores_even_from_an_api(here, cli, on_server):
    result = cli("run", *on_server, "--no-train", "--rounds", 3, "--groups", 4, "--out", "run")
    assert "Sampled 12 groups" in result.out
    versions = {(row["round"], row["version_start"], row["version_end"]) for row in read("run")}
    assert versions == {(number, 0, 0) for number in range(3)}
    assert not any(Path("run", name).exists() for name in ("policies", "evals"))


def test_iterated_dpo_on_philosophy_is_one_command(here, cli, counter, new_server):
    judge = new_server("judge")
    judge.reply = lambda prompt, rng: rf"\boxed{{{rng.choice('AB')}}}"
    small = ["philosophy", "--small", "--model", counter, "--set", "sampling.max_tokens=6"]
    small += ["--set", "sampling.temperature=2", "--judge-url", judge.url, "--judge-model", "judge"]
    small += ["--rounds", 2, "--group-size", 3, "--set", "env.cut_off_loses=false"]
    summary = cli("run", *small, "--algo", "dpo", "--max-staleness", 1, "--out", "run").out
    assert "(DPO)" in summary and "win rate" in summary
    records = [json.loads(path.read_text()) for path in Path("run").glob("policies/*/policy.json")]
    assert [record["algo"] for record in records] == ["dpo", "dpo"]


def test_prefect_yaml_deploys_each_recipe_and_command_beside_those_served(prefect, worker):
    flows = {flow["id"]: flow["name"] for flow in prefect.list("flows")}
    pooled = {
        (flows[own["flow_id"]], own["name"], own["parameters"].get("recipe"))
        for own in prefect.list("deployments")
        if own["work_pool_name"] == "rollmill"
    }
    stages = ("generate", "run", "evaluate")
    commands = ("train", "chain", "curate", "export", "import", "publish", "report")
    assert pooled == {
        ("run", "quickstart", "quickstart"),
        *((flow, name, name) for flow in stages for name in DEPLOYED_RECIPES),
        *((flow, "pool", None) for flow in commands),
    }
    entries = prefect_yaml()["deployments"]
    of_math = [entry for entry in entries if entry["name"] == "math"]
    for name in built_in_recipes().keys() - {"quickstart"}:
        renamed = [entry | {"name": name, "parameters": {"recipe": name}} for entry in of_math]
        assert [entry for entry in entries if entry["name"] == name] == renamed, name


@pytest.mark.parametrize("deployment", ["generate/math", "generate-math/gpu"])
def test_a_cancelled_flow_run_stops_cleanly_and_a_retry_resumes_it(
    prefect, worker, server, cli, deployment
):
    host = worker if deployment == "generate/math" else prefect.serving
    server.reply = lambda prompt, rng: r"\boxed{\sqrt{2} + \pi}"  # for a verifier process
    is_stalled = stall_after(server, 3)
    slowly = {"policy.concurrency": 1, "sampling.group_size": 2}
    flow_run = prefect.submit(deployment, groups=6, set=slowly, **on(server))
    wait_until(is_stalled)
    [run] = folders_of(host, flow_run)
    wait_until(lambda: has_unsealed_rows(RunFolder(run).journal))
    wait_until(lambda: any("math.worker" in str(own.cmdline()) for own in family(host)))
    processes = family(host)

    prefect.command("flow-run", "cancel", flow_run)
    assert prefect.ended(flow_run)["state_type"] == "CANCELLED"
    assert not psutil.wait_procs(processes, 10)[1]
    assert read(run) and not has_unsealed_rows(RunFolder(run).journal)
    with (run / ".lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)

    server.intercept = None
    if host is worker:  # whose retries the next test tries
        cli("generate", "math", "--out", run)
    else:
        prefect.retry(flow_run)
        assert prefect.ended(flow_run)["state_type"] == "COMPLETED"
    assert folders_of(host, flow_run) == [run]
    assert [len(group) for group in groups_of(read(run))] == [2] * 6
    assert server.answered == 12


def test_a_killed_flow_run_is_crashed_and_a_retry_resumes_it(prefect, worker, server):
    is_stalled = stall_after(server, 3)
    one_by_one = {"policy.concurrency": 1}
    flow_run = prefect.submit("generate/letter-counting", groups=6, set=one_by_one, **on(server))
    wait_until(is_stalled)
    [run] = folders_of(worker, flow_run)
    wait_until(lambda: has_unsealed_rows(RunFolder(run).journal))
    for process in worker.children():
        process.kill()
    state = prefect.ended(flow_run)["state"]
    assert state["type"] == "CRASHED" and "-9" in state["message"]

    # The worker reports the crash twice, and its second report would hit a retry.
    output = Path(worker.cwd(), "output.log")
    wait_until(lambda: "flow_runs.worker - Check whether" in output.read_text())
    server.intercept = None
    prefect.command("flow-run", "retry", flow_run)
    assert prefect.ended(flow_run)["state_type"] == "COMPLETED"
    assert folders_of(worker, flow_run) == [run]
    assert len(groups_of(read(run))) == 6 and server.answered < 2 * 6 * 16


def test_a_failure_is_retried_in_its_folder_and_shows_no_key(prefect, worker, server, here):
    from prefect.blocks.system import Secret

    Secret(value=BLOCKS_KEY).save("teacher")
    sent = set()

    async def runs_dry_once(request, body):
        sent.add(request.headers["Authorization"])
        if len(server.bodies) == 4:
            return error(402, f"Neither {BLOCKS_KEY} nor {WORKERS_KEY} has credit.")
        return None

    server.intercept = runs_dry_once
    env = {"TEACHER": "{{ prefect.blocks.secret.teacher }}"}
    env["PREFECT_FLOWS_DEFAULT_RETRY_DELAY_SECONDS"] = "0"
    fields = {"policy.concurrency": 1, "policy.api_key_env": "TEACHER"}
    flow_run = prefect.submit("generate/letter-counting", env, groups=6, set=fields, **on(server))
    ended = prefect.ended(flow_run)
    assert (ended["state_type"], ended["run_count"]) == ("COMPLETED", 2)
    [run] = folders_of(worker, flow_run)
    assert len(groups_of(read(run))) == 6 and server.answered < 9 * 16
    assert sent == {f"Bearer {BLOCKS_KEY}"}
    wait_until(lambda: b"Traceback" in prefect.stored() and b"has credit" in prefect.stored())
    assert_no_key(prefect, worker, WORKERS_KEY, BLOCKS_KEY)


def test_a_key_in_a_parameter_is_erased_and_bad_input_is_not_retried(prefect):
    mistake = "in1a2parameter3"
    fields = {"policy.extra_body": {"api_key": mistake}}
    flow_run = prefect.submit("generate-letter-counting/gpu", set=fields)
    ended = prefect.ended(flow_run)
    assert (ended["state_type"], ended["run_count"]) == ("FAILED", 1)
    assert "api_key would be stored with the run" in ended["state"]["message"]
    wait_until(lambda: "replace the key" in str(prefect.logs(flow_run)))
    assert mistake not in str([ended, prefect.logs(flow_run)])


def test_rollmill_run_hands_prefect_no_key(prefect, here, cli, on_server, monkeypatch):
    monkeypatch.setenv("GATEWAY_TOKEN", TYPED_KEY)
    flags = [
        "--no-train",
        "--rounds",
        1,
        "--groups",
        2,
        "--set",
        f"policy.extra_body.gateway={TYPED_KEY}",
    ]
    cli("run", *on_server, *flags, "--out", "typed")
    assert prefect.newest()["parameters"]["set"] == {"policy.extra_body.gateway": "[hidden-key]"}
    assert TYPED_KEY.encode() not in prefect.stored()


@pytest.mark.parametrize(
    "flags, cause",
    [({"budget_tokens": 200}, "budget of 200 tokens"), ({"keep": 5}, "Fewer groups were kept")],
)
def test_a_run_that_stops_short_fails_and_is_not_retried(
    prefect, here, server, tmp_path, flags, cause
):
    from rollmill.flows.prefect_flows import run

    server.reply = lambda prompt, rng: "<answer>999</answer>"
    flags = flags | {"no_train": True, "rounds": 1, "groups": 6, "set": {"policy.concurrency": 1}}
    for _ in ("start", "resume"):
        retried = run.with_options(retries=2)
        retried("letter-counting", str(tmp_path), **on(server), **flags, return_state=True)
        ended = prefect.newest()
        assert (ended["state_type"], ended["run_count"]) == ("FAILED", 1)
        assert cause in ended["state"]["message"]


def test_a_retried_command_on_stored_runs_keeps_its_folder(prefect, here, cli, on_server):
    from prefect import get_client
    from prefect.flow_engine import run_flow
    from prefect.states import Pending

    from rollmill.flows.dataset_flows import curate

    cli("generate", *on_server, "--groups", 3, "--out", "raw")
    first = curate("raw").out
    with get_client(sync_client=True) as client:
        client.set_flow_run_state(flow_run := prefect.newest()["id"], Pending(), force=True)
        run_flow(curate, client.read_flow_run(flow_run), {"runs": "raw"})
    assert prefect.newest()["run_count"] == 2
    assert list(Path("runs").absolute().iterdir()) == [first]


def test_a_workers_temporary_folder_is_refused(prefect, worker, server):
    flow_run = prefect.submit("generate/math", in_temporary_folder=True, **on(server))
    state = prefect.ended(flow_run)["state"]
    assert state["type"] == "FAILED" and "job variable working_dir" in state["message"]
    assert not server.bodies


def test_rollmill_run_is_crashed_by_a_signal_or_else_when_its_folder_is_resumed(
    prefect, server, on_server, tmp_path
):
    arguments = ["run", *on_server, "--no-train", "--groups", 9, "--out", tmp_path / "run"]
    flow_runs = []
    for sent in (signal.SIGKILL, signal.SIGTERM):
        is_stalled = stall_after(server, 1)
        process = start(*arguments, "--set", "policy.concurrency=1", env=prefect.env)
        wait_until(is_stalled)
        flow_runs.append(prefect.newest()["id"])
        os.kill(process.pid, sent)
        process.communicate(timeout=60)
    killed, terminated = (prefect.ended(own)["state"] for own in flow_runs)
    assert killed["type"] == terminated["type"] == "CRASHED"
    assert "was killed" in killed["message"] and "termination signal" in terminated["message"]
