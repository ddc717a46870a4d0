import asyncio
import itertools
import json
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

import pytest

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.store import mirror
from rollmill.pipeline.store.check import check, run_to_check
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.mirror import Mirror
from rollmill.pipeline.store.remote import Remote
from support.object_store import SECRET, ObjectStore
from support.runs import read, snapshot, start, wait_until
from support.training import settings, weights_of

FIRST = "rollouts/round-0000/part-000001.parquet"


@pytest.fixture(autouse=True)
def store(tmp_path_factory, monkeypatch):
    s3fs = pytest.importorskip("s3fs")
    store = ObjectStore(tmp_path_factory.mktemp("store"))
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    for name, value in store.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    monkeypatch.setattr(mirror, "POLL_S", 0.05)
    s3fs.S3FileSystem.clear_instance_cache()
    yield store
    store.stop()


@pytest.fixture
def url():
    return "s3://runs/first"


@pytest.fixture
def generate(on_server, url):
    return ["generate", *on_server, "--level", 2, "--group-size", 4, "--mirror", url]


def ids(cli, run):
    sql = "SELECT rollout_id FROM rollouts ORDER BY ALL"
    return cli("query", run, sql, "--format", "json").json()


def fail_at(monkeypatch, method, count, failure):
    """From its call with this number on."""
    calls, real = itertools.count(), getattr(Remote, method)

    def failing(*arguments):
        if next(calls) >= count:
            raise failure
        return real(*arguments)

    monkeypatch.setattr(Remote, method, failing)


@pytest.mark.parametrize("url", ["s3://runs/first", "shared disk"])
def test_a_run_is_read_and_resumed_from_its_mirror_alone(cli, generate, server, url):
    cli(*generate, "--groups", 6, "--out", "run")
    stored, description = ids(cli, "run"), Path("run/run.json").read_text()
    assert SECRET not in description
    url = json.loads(description)["recipe"]["mirror"]
    shutil.rmtree("run")

    assert ids(cli, url) == stored
    assert cli("check", url, "--json").json()["rows"]["rollouts"] == 24
    cli("export", url, "--format", "kto", "--out", "kto.jsonl")
    assert len(Path("kto.jsonl").read_text().splitlines()) == 24
    assert cli("report", url, "--json").json()["groups"] == 6
    cli("curate", url, "--out", "curated")
    assert len(read("curated")) == 24

    cli(*generate, "--groups", 10, "--out", "run")
    assert server.answered == 40 and len(ids(cli, url)) == 40 and ids(cli, url) == ids(cli, "run")


def test_a_training_goes_on_from_the_mirrors_checkpoint(
    cli, generate, url, tiny_model, monkeypatch
):
    from rollmill.pipeline.training import checkpoints

    cli(*generate, "--groups", 6, "--out", "run")
    train = ["train", url, "--algo", "sft", "--model", tiny_model()]
    train += settings(batch_size=2, checkpoint_every_s=0)
    cli(*train, "--out", "straight")
    finish = checkpoints.commit

    def stop_after_one(*arguments):
        finish(*arguments)
        raise KeyboardInterrupt

    train += ["--out", "trained", "--mirror", "s3://runs/trained"]
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "commit", stop_after_one)
        cli(*train, code=1)
    shutil.rmtree("trained")
    assert "Going on from the checkpoint after update 1" in cli(*train).err
    assert not [name for name in Remote("s3://runs/trained").sizes() if "checkpoints" in name]
    shutil.rmtree("trained")
    assert "Going on" not in cli(*train).err
    straight = weights_of("straight")
    assert all(straight[name].equal(own) for name, own in weights_of("trained").items())

    Path("trained/policies/0001/adapter_model.safetensors").write_text("torn")
    assert "fetched from the mirror" in cli("check", "trained", "--repair").out


def test_the_mirror_is_a_whole_run_wherever_an_upload_ends(cli, generate, url, monkeypatch):
    cli(*generate[:-2], "--groups", 2, "--out", "run")
    step = Path("run/checkpoints/step-00000002")
    step.mkdir(parents=True)
    writes = []

    def checked(real):
        def write(remote, name, *rest):
            if real.__name__ == "put":  # what a kill leaves on a store that writes in place
                remote.files.pipe_file(f"{url}/{name}", b"half")
                assert check(run_to_check(url)).problems == {}, name
            real(remote, name, *rest)
            if name != ".writer":
                assert check(run_to_check(url)).problems == {}, name
            writes.append(name)

        return write

    for method in ("put", "write", "remove"):
        monkeypatch.setattr(Remote, method, checked(getattr(Remote, method)))
    for number in (1, 2):
        (step / "weights.safetensors").write_text(f"of round {number}")
        assert Mirror(RunFolder(Path("run")), Remote(url)).push()
    assert (
        writes.count(FIRST) == 1
        and Remote(url).read(f"checkpoints/{step.name}/weights.safetensors") == b"of round 2"
    )


def test_what_a_killed_upload_left_is_not_read_and_then_goes(cli, generate, url, store):
    cli(*generate, "--groups", 2, "--out", "run")
    shutil.copy(Path("run", FIRST), left := store.bucket / "first" / FIRST.replace("01.", "09."))
    assert len(ids(cli, url)) == 8
    cli(*generate, "--out", "elsewhere")
    assert len(read("elsewhere")) == 8 and not left.exists()


def test_an_outage_stops_no_sampling_and_is_no_success(cli, generate, url, store, monkeypatch):
    cli(*generate, "--groups", 2, "--out", "run")
    store.stop()
    assert "Cannot use" in cli(*generate, "--groups", 2, "--out", "new", code=2).message
    monkeypatch.setattr(mirror, "RETRY_AT_END_S", 0)
    assert "mirror is behind" in cli(*generate, "--groups", 5, "--out", "run", code=1).message
    assert len(read("run")) == 20

    monkeypatch.setattr(mirror, "RETRY_AT_END_S", 60)
    monkeypatch.setattr(mirror.log, "warning", lambda *_: store.start())
    assert "answers again" in cli(*generate, "--groups", 6, "--out", "run").err
    assert len(ids(cli, url)) == 24


def test_another_history_is_never_overwritten(cli, generate, url, store):
    cli(*generate, "--groups", 2, "--out", "run")
    shutil.copytree("run", "old")
    cli(*generate, "--groups", 4, "--out", "run")
    cli(*generate[:-2], "--groups", 2, "--out", "other")
    (store.bucket / "notes").mkdir()
    (store.bucket / "notes/mine.txt").write_text("mine")
    before = snapshot(store.bucket)

    assert "another run" in cli(*generate, "--out", "other", code=2).message
    assert "holds another run" in cli(*generate, "--seed", 7, "--out", "new", code=2).message
    assert "mine.txt" in cli(*generate[:-1], "s3://runs/notes", "--out", "new", code=2).message
    assert "is ahead of" in cli(*generate, "--out", "old", code=2).message
    cli(*generate[:-2], "--set", "mirror=null", "--groups", 5, "--out", "old")
    assert "has diverged" in cli(*generate, "--out", "old", code=2).message
    assert snapshot(store.bucket) == before and not Path("new").exists()


def test_of_two_writers_the_earlier_is_turned_away(cli, generate, url):
    cli(*generate, "--groups", 2, "--out", "run")
    (earlier := Mirror(RunFolder(Path("run")), Remote(url))).claim()
    cli(*generate, "--groups", 3, "--out", "second")
    cli(*generate[:-2], "--set", "mirror=null", "--groups", 4, "--out", "run")
    with pytest.raises(InputError, match="taken over"):
        earlier.push()
    assert ids(cli, url) == ids(cli, "second")


def test_an_interrupted_restore_is_not_taken_for_the_run(cli, generate, server, monkeypatch):
    cli(*generate, "--groups", 4, "--out", "run")
    with monkeypatch.context() as patch:
        fail_at(patch, "fetch", 1, KeyboardInterrupt())
        cli(*generate, "--out", "new", code=1)
    for command in (["query", "new", "pass_rate"], ["check", "new", "--repair"]):
        assert "partly restored" in cli(*command, code=2).message
    cli(*generate, "--out", "new")
    assert read("new") == read("run") and server.answered == 16


def test_a_repair_fetches_what_the_mirror_has_and_the_mirror_follows_it(cli, generate, url, store):
    cli(*generate, "--groups", 4, "--out", "run")
    rows = read("run")
    for name in (FIRST, "manifest.json", "run.json"):
        Path("run", name).write_text("torn")
    repairs = cli("check", "run", "--repair", "--mirror", url, "--json").json()["repairs"]
    assert [own["action"] for own in repairs] == ["fetched from the mirror"] * 3
    assert read("run") == rows

    (store.bucket / "first" / FIRST).write_text("torn")
    assert FIRST in cli("check", url, code=1).out
    assert "rollmill check" in cli("query", url, "pass_rate", code=2).message
    assert "rollmill check" in cli(*generate, "--out", "new", code=2).message
    cli("check", "new", "--repair")
    cli(*generate, "--out", "new")
    assert cli("check", url, "--json").json()["rows"]["rollouts"] == 16


def test_a_url_with_a_key_or_inside_the_run_is_refused(cli, generate):
    for url in ("s3://me:hunter2@runs/first", "s3://runs/first?secret=hunter2"):
        for command in ("generate", "run"):
            message = cli(command, *generate[1:-1], url, "--out", "run", code=2).message
            assert "environment" in message and "hunter2" not in message
    assert "apart" in cli(*generate[:-1], "run/copy", "--out", "run", code=2).message
    assert not Path("run").exists()


def test_a_lost_machine_loses_only_what_was_not_sealed(cli, generate, url, server, store):
    async def hang(request, body):
        if len(server.bodies) > 5:
            await asyncio.sleep(200)

    def rollouts_listed():
        """Unlike S3, rclone shows an object while it is being replaced."""
        with suppress(FileNotFoundError, json.JSONDecodeError):
            files = json.loads((store.bucket / "first/manifest.json").read_text())["files"]
            return sum(own["rows"] for name, own in files.items() if name.startswith("rollouts/"))

    server.intercept = hang
    command = [*generate, "--groups", 8, "--out", "run", "--set", "seal_after_s=0.3"]
    process = start(*command, "--set", "policy.concurrency=1")
    try:
        wait_until(lambda: server.answered == 20 == rollouts_listed())
        time.sleep(0.1)  # rclone's listings are cached for 20 ms
        assert len(ids(cli, url)) == 20
    finally:
        process.kill()
        process.communicate()
    shutil.rmtree("run")
    server.intercept = None
    cli(*command)
    assert server.answered == 32 == cli("check", url, "--json").json()["rows"]["rollouts"]


def test_a_derived_run_has_no_mirror_and_none_is_published(cli, generate, url):
    cli(*generate, "--groups", 2, "--out", "run")
    cli("rescore", "run", "--out", "rescored")
    cli("curate", "run", "--out", "curated")
    cli("publish", "run", "me/data", "--dry-run", "published")
    for file in ("rescored/run.json", "curated/run.json", "published/run.json"):
        assert url not in Path(file).read_text()
    assert url not in Path("published/README.md").read_text()
