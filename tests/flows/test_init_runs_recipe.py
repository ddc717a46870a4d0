"""The commands that start a project, list its runs and print its recipes."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

import rollmill
from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.recipe.files import lookup
from rollmill.pipeline.store import run_settings
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.lock import locked
from rollmill.pipeline.store.run_settings import Invocation, resolve
from rollmill.pipeline.store.status import status_recorded
from support.runs import read, snapshot

PRICE = "--set=policy.price={input: 1000, output: 2000}"


@pytest.mark.parametrize(("flags", "reply"), [([], "It is Paris."), (["--environment"], "21")])
def test_what_init_writes_runs_by_the_command_that_it_prints(cli, server, flags, reply):
    server.reply = lambda prompt, rng: reply
    printed = cli("init", "my first", *flags).out.splitlines()[-1]
    cli(*shlex.split(printed)[1:], "--model=scripted", "--base-url", server.url)
    rows = read("runs/my first-api")
    assert len(rows) == 48 and {row["correct"] for row in rows} == {True, False}
    assert all(row["correct"] == (row["answer"] in ("Paris", "21")) for row in rows)


def test_init_overwrites_nothing(cli):
    Path("tasks.jsonl").write_text("mine")
    before = snapshot(".")
    assert "tasks.jsonl exists" in cli("init", ".", code=2).message
    assert "Cannot write" in cli("init", "tasks.jsonl/inner", code=2).message
    assert snapshot(".") == before


def listed():
    result = rollmill.runs()
    return {Path(own["path"]).name: own for own in result.figures["runs"]}, result.summary


def test_runs_gives_each_state_and_changes_nothing(cli, on_server, server):
    generate = ["generate", *on_server, "--groups=4", "--group-size=2", PRICE]
    cli(*generate, "--out=runs/done")
    cli(*generate, "--budget-tokens=1", "--set=policy.concurrency=1", "--out=runs/short", code=3)
    cli("generate", *on_server, "--set=sampling.top_k=3", "--out=runs/done", code=2)
    for name in ("deep/er/no-record", "torn", "nameless", "live", "killed", "failed", "stopped"):
        shutil.copytree("runs/done", f"runs/{name}")
    Path("runs/deep/er/no-record/.lock").unlink()
    next(Path("runs/torn/rollouts").rglob("*.parquet")).write_bytes(b"PAR1")
    Path("runs/nameless/run.json").unlink()
    Path("runs/foreign").mkdir()
    Path("runs/foreign/run.json").write_text("{}")
    for name, error in {"failed": RollmillError("No GPU."), "stopped": KeyboardInterrupt()}.items():
        with pytest.raises(type(error)), status_recorded(folder := RunFolder(Path("runs", name))):
            shutil.copy("runs/done/run.json", "runs/killed")
            shutil.copy(folder.path / ".lock", "runs/killed")
            folder.manifest_file.write_text(folder.manifest_file.read_text() + "\n")
            raise error

    before = snapshot("runs")
    with locked(RunFolder(Path("runs/live"))):
        runs, shown = listed()
    assert snapshot("runs") == before
    assert {name: own["state"] for name, own in runs.items()} == {
        **dict.fromkeys(["done", "no-record"], "finished"),
        **dict.fromkeys(["short", "killed", "stopped"], "stopped"),
        **dict.fromkeys(["torn", "nameless"], "damaged"),
        "live": "running",
        "failed": "failed",
    }
    assert "runs/failed: No GPU." in shown and "runs/short: The budget" in shown
    rows = read("runs/done")
    assert runs["done"]["rollouts"] == len(rows) == 8
    assert runs["done"]["dollars"] == pytest.approx(sum(row["cost_usd"] for row in rows))
    assert runs["done"]["bytes"] == sum(path.stat().st_size for path in snapshot("runs/done"))

    cli(*generate, "--budget-tokens=1000000", "--out=runs/short")
    assert rollmill.runs("runs/short").figures["runs"][0]["state"] == "finished"


def test_an_estimate_is_no_finished_run_and_a_curation_costs_nothing(cli, on_server):
    cli("estimate", *on_server, "--sample=2", "--group-size=2", PRICE, "--out=runs/sample")
    cli("curate", "runs/sample", "--cut-off", "--out=runs/clean")
    runs, _ = listed()
    assert (runs["sample"]["state"], runs["clean"]["state"]) == ("stopped", "finished")
    assert runs["sample"]["dollars"] > runs["clean"]["dollars"] == 0


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("quickstart", "run"),
        ("math", "generate"),
        ("philosophy", "run"),
    ],
)
def test_a_printed_recipe_means_what_its_source_and_flags_did(cli, monkeypatch, name, command):
    fields = {"sampling.prefill": "no: \u202e é\n  007 \n", "groups": 3}
    printed = rollmill.recipe(name, small=True, set=fields, used_by=command).summary
    Path("again.yaml").write_text(printed + "\n")
    monkeypatch.setattr(run_settings, "draw_seed", lambda: 77)
    again = resolve(Invocation(command, "again.yaml"), None)[1]
    assert again == resolve(Invocation(command, name, True, fields), None)[1]
    assert again.sampling.seed == 77


def test_a_runs_recipe_samples_the_same_again_and_shows_no_key(cli, on_server, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-" + "e" * 20)
    flags = ["--groups=2", "--group-size=2", "--set=policy.api_key_env=MY_KEY", "--mirror=copy"]
    cli("generate", *on_server, *flags, "--out=run")
    Path("again.yaml").write_text(cli("recipe", "run").out)
    cli("generate", "again.yaml", "--out=again")
    first, second = (json.loads(Path(run, "run.json").read_text()) for run in ("run", "again"))
    assert first["recipe"] | {"mirror": None} == second["recipe"]
    assert "takes no flags" in cli("recipe", "run", "--groups=3", code=2).message

    first["recipe"]["policy"]["extra_body"] = {"api_key": "hunter2", "user": "me"}
    first["recipe"]["policy"]["server"]["env"] = {"HUB": "hf_" + "a" * 30}
    Path("run/run.json").write_text(json.dumps(first))
    for shown in (cli("recipe", "run").out, cli("recipe", "run", "--json").out):
        assert not any(key in shown for key in ("hunter2", "hf_aaa", "sk-eee"))
        assert lookup(yaml.safe_load(shown), "policy.extra_body") == {"user": "me"}
        assert lookup(yaml.safe_load(shown), "policy.api_key_env") == "MY_KEY"
