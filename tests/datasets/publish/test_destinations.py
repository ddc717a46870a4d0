import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support.published import files_of
from support.runs import SHORT, finish, read, start
from support.training import steps_of
from support.writable_hub import BREAK, LOSE_ANSWER, READ_ONLY_TOKEN

TINY_SHARDS = ("--shard-mb", 0.001)


def dataset(hub):
    return hub.repositories["dataset", "me/data"]


def first(count, method, part, fault):
    """A fault for the first so many requests of one kind."""
    left = [fault] * count
    return lambda own, path: left.pop() if left and own == method and part in path else None


def test_the_hub_gets_the_files_of_a_dry_run_privately_in_one_commit(cli, run, hub):
    cli("publish", run, "me/data", "--dry-run", "preview")
    assert not hub.repositories
    figures = cli("publish", run, "me/data", "--json").json()
    assert dataset(hub).private and len(dataset(hub).commits) == 2
    assert figures["commit"] == dataset(hub).head and figures["rows"]["rollouts"] == 48
    sent = dict(dataset(hub).files)
    del sent[".gitattributes"]
    assert sent == files_of("preview")

    uploads = len(hub.uploads)
    assert "private dataset" in cli("publish", run, "hf://datasets/me/data").out
    assert len(dataset(hub).commits) == 2 and len(hub.uploads) == uploads


def test_visibility_is_asked_for_and_never_changed(cli, run, hub):
    cli("publish", run, "me/open", "--public")
    assert not hub.repositories["dataset", "me/open"].private
    assert "Add --public" in cli("publish", run, "me/open", code=2).message
    hub.create("me/data")
    assert "is private" in cli("publish", run, "me/data", "--public", code=2).message
    assert dataset(hub).private and len(dataset(hub).commits) == 1


def test_publishing_again_deletes_stale_shards_and_nothing_else(cli, run, hub, on_server, server):
    cli("publish", run, "me/data")
    others = {"LICENSE": b"mine", "sft/notes.md": b"mine", "extra/part-000009.parquet": b"mine"}
    dataset(hub).commit(dataset(hub).files | others)
    server.reply = lambda prompt, rng: "no idea"
    cli("generate", *on_server, "--groups", 2, "--out", "wrong")
    deleted = cli("publish", "wrong", "me/data", "--json").json()["deleted"]
    assert deleted == ["dpo/part-000001.parquet", "sft/part-000001.parquet"]
    cli("publish", "wrong", "me/data", "--dry-run", "preview")
    expected = files_of("preview") | others
    assert dataset(hub).files == expected | {".gitattributes": dataset(hub).files[".gitattributes"]}


@pytest.mark.parametrize("name", ["README.md", "manifest.json", "rollouts/old/train.parquet"])
def test_a_file_of_someone_else_is_neither_replaced_nor_mixed_in(cli, run, hub, name):
    hub.create("me/data", {name: b'{"files": {}}'})
    assert name in cli("publish", run, "me/data", code=2).message
    assert len(dataset(hub).commits) == 1 and not hub.uploads


@pytest.mark.parametrize("token", ["", "hf_" + "x" * 34, READ_ONLY_TOKEN])
def test_a_refused_token_is_named_as_the_cause_and_not_shown(cli, run, hub, monkeypatch, token):
    monkeypatch.setenv("HF_TOKEN", token)
    result = cli("publish", run, "me/data", code=2)
    assert "HF_TOKEN" in result.message and "hf_" not in result.err and not hub.repositories


def test_a_licence_that_the_hub_refuses_stops_before_any_upload(cli, run, hub):
    assert "must be one of" in cli("publish", run, "me/data", "--license", "mine", code=2).message
    assert not hub.uploads


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr(time, "sleep", (waited := []).append)
    return waited


@pytest.mark.parametrize(
    "request_", [("POST", "/create"), ("PUT", "/storage"), ("POST", "/commit")]
)
def test_a_rate_limit_is_waited_out(cli, run, hub, waits, request_):
    hub.fault = first(2, *request_, (429, {"RateLimit": '"api";r=0;t=40'}))
    cli("publish", run, "me/data")
    assert [wait >= 40 for wait in waits] == [True, True] and "run.json" in dataset(hub).files


def test_a_long_rate_limit_ends_with_its_length(cli, run, hub, waits):
    hub.fault = first(1, "POST", "/commit", (429, {"Retry-After": "3600"}))
    assert "rate limit is reached, for 3600 s" in cli("publish", run, "me/data", code=1).message
    assert not waits


@pytest.mark.parametrize(
    "fault",
    [("PUT", "/storage", BREAK), ("POST", "/commit", BREAK), ("POST", "/commit", LOSE_ANSWER)],
)
def test_one_broken_connection_is_got_over(cli, run, hub, waits, fault):
    hub.fault = first(1, *fault)
    cli("publish", run, "me/data")
    assert waits and len(dataset(hub).commits) == 2 and "run.json" in dataset(hub).files
    assert len(hub.uploads) == len(set(hub.uploads))


def test_a_broken_upload_shows_nothing_new_and_goes_on_when_repeated(
    cli, run, hub, on_server, monkeypatch
):
    cli("publish", run, "me/data")
    before = dataset(hub).head
    cli("generate", *on_server, "--groups", 24, "--out", run)
    files = cli("publish", run, "me/data", *TINY_SHARDS, "--dry-run", "new", "--json").json()
    manifest = json.loads(Path("new/manifest.json").read_text())
    doomed = manifest["published"]["sft/part-000001.parquet"]["sha256"]
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    hub.fault = first(99, "PUT", doomed, BREAK)
    message = cli("publish", run, "me/data", *TINY_SHARDS, code=1).message
    assert "connection" in message and "Repeat the command" in message
    assert dataset(hub).head == before

    hub.fault, sent = first(0, "", "", None), len(hub.uploads)
    cli("publish", run, "me/data", *TINY_SHARDS)
    assert hub.uploads[sent:] == [doomed]
    assert sorted(dataset(hub).files) == [".gitattributes", *files["files"]]


def test_what_is_on_the_hub_is_loaded_queried_and_trained_on(cli, hub, counter):
    cli("generate", *SHORT, "--model", counter, "--groups", 8, "--out", "run")
    rows = cli("publish", "run", "me/data", "--json").json()["rows"]
    assert rows["rollouts"] == len(read("run"))
    script = (
        "import datasets\nfor config in ('rollouts', 'sft', 'dpo'):\n"
        "    print(len(datasets.load_dataset('me/data', config)['train']))"
    )
    loaded = subprocess.run([sys.executable, "-c", script], env=hub.env, capture_output=True)
    assert loaded.stdout.split() == [b"%d" % rows[own] for own in ("rollouts", "sft", "dpo")], (
        loaded.stderr.decode()
    )
    place = "hf://datasets/me/data"
    finish(start("train", place, "--model", counter, "--out", "trained", env=hub.env))
    assert steps_of("trained")
    asked = finish(start("query", place, "funnel", env=hub.env))
    assert asked == cli("query", "run", "funnel").out
    finish(start("report", place, "--out", "report.html", env=hub.env))
    assert read("run")[0]["group_id"] in Path("report.html").read_text()
