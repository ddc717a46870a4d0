"""Runs whose recipe files extend a built-in recipe, which has changed since.

Commit c98489f made those in first-release/extending on the scripted server, each with
`generate NAME.yaml --small --groups 1`. Of three only run.json is kept. Never make them again.
"""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe import files
from rollmill.pipeline.store import inheritance
from rollmill.pipeline.store.run_settings import Invocation, describe, differences, resolve
from rollmill.pipeline.store.upgrades import upgraded
from support.paths import FIXTURES
from support.runs import groups_of, read


@pytest.fixture(autouse=True)
def copied(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FIXTURES / "first-release/extending", ".", dirs_exist_ok=True)


@pytest.fixture
def release(monkeypatch):
    """Changes settings of every built-in recipe."""

    def change(fields):
        def read_built_in(name):
            return files.with_fields(files.read_built_in(name), fields)

        monkeypatch.setattr(inheritance, "read_built_in", read_built_in)

    return change


def start(name, stored=None, *, small=False, fields=None):
    """The run.json that a start leaves."""
    invocation, recipe = resolve(Invocation("generate", name, small, fields or {}), stored)
    return json.loads(json.dumps(describe(invocation, recipe, {"adapter_hash": None}, stored)))


def first_release(name):
    return json.loads(Path(name, "run.json").read_text())


def edit(name, **settings):
    """A setting of None is taken out."""
    tree = yaml.safe_load(Path(name).read_text()) | settings
    Path(name).write_text(yaml.dump({key: own for key, own in tree.items() if own is not None}))


def changed(description):
    return {change["field"]: change["to"] for change in description["changes"]}


@pytest.mark.parametrize("name", ["math", "code", "infinite-math", "philosophy", "humor"])
def test_the_first_releases_runs_keep_every_value_now_and_after_later_changes(name, release):
    stored = first_release(name)
    once = start(f"{name}.yaml", stored)
    release({"small.sampling.top_k": 5, "small.max_staleness": 4, "policy.timeout_s": 9})
    for resumed in (once, start(f"{name}.yaml", once), start(f"{name}.yaml", stored)):
        assert not [*differences(upgraded(stored)["recipe"], resumed["recipe"])]
        assert resumed["recipe"]["env"].get("system") is None  # which `small` now sets


@pytest.mark.parametrize(("name", "size", "tokens"), [("math", 4, 96), ("humor", 2, 128)])
def test_they_sample_on_as_they_began(cli, server, new_server, name, size, tokens):
    server.reply = lambda *_: r"\boxed{1}"
    (judge := new_server("judge")).reply = server.reply
    flags = ["--base-url", server.url, *["--judge-url", judge.url] * (name == "humor")]
    before = {(row["rollout_id"], row["completion"]) for row in read(name)}
    cli("generate", f"{name}.yaml", "--groups", 2, "--out", name, *flags)
    assert [len(group) for group in groups_of(read(name))] == [size, size]
    assert before < {(row["rollout_id"], row["completion"]) for row in read(name)}
    assert {body["max_tokens"] for body in server.bodies} == {tokens}
    assert {body["max_tokens"] for body in judge.bodies} <= {4}


@pytest.mark.parametrize("was_resumed", [False, True])
@pytest.mark.parametrize(
    ("settings", "outcome"),
    [
        ({"seed": 4}, "its seed is 3, not 4"),
        ({"small": {"sampling": {"max_tokens": 24}}}, "max_tokens is 128, not 24"),
        ({"extends": "philosophy"}, "holds another run"),
        ({"budget": None}, {"budget.tokens": None}),
        ({"policy": {"retries": 1}}, {"policy.retries": 1}),
        ({"small": {"rounds": 9}}, {"rounds": 9}),
    ],
)
def test_the_users_changes_to_such_a_run_apply_or_are_refused(was_resumed, settings, outcome):
    stored = first_release("humor")
    stored = start("humor.yaml", stored) if was_resumed else stored
    edit("humor.yaml", **settings)
    if isinstance(outcome, str):
        with pytest.raises(InputError, match=outcome):
            start("humor.yaml", stored)
    else:
        assert changed(start("humor.yaml", stored)) == outcome


@pytest.mark.parametrize("has_record", [False, True])
def test_server_arguments_are_those_it_began_with_and_the_users(release, has_record):
    edit("math.yaml", policy={"server": {"args": ["--enforce-eager"]}})
    release({"policy.server.args": [], "policy.server.env": {}})
    stored = start("math.yaml", fields={"policy.server.args": ["--seed", "1"]})
    if not has_record:
        del stored["inherited"]
    release({"policy.server.args": ["--max-num-seqs", 8], "policy.server.env": {"A": "1"}})
    stored = start("math.yaml", stored)
    assert not changed(stored)
    edit("math.yaml", policy=None)
    resumed = start("math.yaml", stored, fields={"policy.server.args": ["--block-size", "32"]})
    assert changed(resumed) == {"policy.server.args": ["--block-size", "32"]}


def test_a_new_run_keeps_defaults_and_inherited_values_and_follows_deleted_lines(release):
    edit("math.yaml", rounds=7, wandb={"project": "p"}, filter={"max_pass_rate": 0.9})
    release({"rounds": 50})
    stored = start("math.yaml")
    stored["recipe"]["sampling"]["prefill"] = "an earlier default"
    stored["recipe"]["train"]["lora_alpha"] = 5
    release({"rounds": 60, "filter.min_pass_rate": 0.95, "sampling.top_k": 3, "judge.model": "j"})
    assert start("math.yaml", stored) == stored
    edit("math.yaml", rounds=None, wandb=None)
    assert changed(start("math.yaml", stored)) == {"rounds": 50, "wandb": None}
    edit("math.yaml", filter=None)
    with pytest.raises(InputError, match=r"max_pass_rate is 0\.9, not"):
        start("math.yaml", stored)


def test_a_run_of_a_built_in_recipe_goes_on_under_a_file_that_extends_it(release):
    stored = start("math", start("math", small=True))
    release({"small.sampling.max_tokens": 7})
    edit("math.yaml", budget={"tokens": 5})
    assert changed(start("math.yaml", stored)) == {"budget.tokens": 5}


def test_a_value_that_a_flag_hides_is_not_stored():
    edit("math.yaml", policy={"base_url": "http://me:hunter2@localhost/v1"})
    stored = start("math.yaml", fields={"policy.base_url": ["http://localhost/v1"]})
    assert "hunter2" not in json.dumps(stored)
