"""A curated run is an ordinary one: its files, its ids, and what other commands make of it."""

import json
import os
import shutil
import threading
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq
import pytest

import rollmill
from rollmill.pipeline.datasets.curate import database, parents
from rollmill.pipeline.hashing import file_sha256
from rollmill.pipeline.store import bulk
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.writer import RunWriter
from rollmill.pipeline.training.selection import CHOSEN
from rollmill.schemas.records import Rollout
from rollmill.schemas.tables import SCHEMAS
from support.dataset_hub import COMMIT, DatasetHub
from support.runs import finish, groups_of, read, snapshot, start, stop_once_busy, wait_until
from support.scripted_server import counts_with

MIXED = [("right", 1), ("wrong", 0), ("right", 1)]
CHANGED = ("run_id", "rollout_id", "group_id", "group_seq", "parent_rollout_id")
MARKS = ("kept", "removed", "drop_reason")
ODD = ("--where", "sample_index % 2 = 1")


@pytest.fixture
def generate(cli, on_server, server):
    server.reply = counts_with(0.6)
    return lambda out, *more: cli("generate", *on_server, "--groups", 6, "--out", out, *more)


def description(run):
    return json.loads(Path(run, "run.json").read_text())


def without(rows, *names):
    return [{name: row[name] for name in row if name not in names} for row in rows]


def test_every_row_of_several_runs_arrives_once_with_its_task(cli, generate):
    generate("a")
    generate("b", "--groups", 8)
    before = snapshot("a")
    cli("curate", "a", "b", *ODD, "--out", "new")
    old, new = read("a") + read("b"), read("new")
    assert without(new, *CHANGED, *MARKS) == without(old, *CHANGED, *MARKS)
    assert [row["parent_rollout_id"] for row in new] == [row["rollout_id"] for row in old]
    assert len({row["rollout_id"] for row in old + new}) == 2 * len(old)
    assert [row["group_seq"] for row in new] == [n // 16 for n in range(14 * 16)]
    assert len(groups_of(new)) == 14
    tasks, own = read("new", "tasks"), description("new")
    assert sorted(row["task_hash"] for row in tasks) == sorted({row["task_hash"] for row in old})
    assert {row["run_id"] for row in new + tasks + read("new", "metrics")} == {own["run_id"]}
    assert [parent["run_id"] for parent in own["parents"]] == [old[0]["run_id"], old[-1]["run_id"]]
    assert snapshot("a") == before


def test_files_hold_whole_groups_of_one_round_and_are_in_the_manifest(cli, make_run, monkeypatch):
    make_run((f"p{n % 50}", MIXED, {"round": n // 70}) for n in range(100))
    cli("curate", "run", "--exact-duplicates", "--looping", "--out", "large")
    monkeypatch.setattr(bulk, "FILE_BYTES", 10_000)
    monkeypatch.setattr(parents, "_MAX_BATCH_ROWS", 7)
    monkeypatch.setattr(database, "_BATCH_ROWS", 11)
    cli("curate", "run", "--exact-duplicates", "--looping", "--out", "new")
    assert read("new") == read("large")
    listed = json.loads(Path("new/manifest.json").read_text())["files"]
    assert {Path("new", name) for name in listed} == set(Path("new").rglob("*.parquet"))
    groups = []
    for name, entry in listed.items():
        rows = pq.read_table(file := Path("new", name))
        assert entry == {
            "rows": len(rows),
            "bytes": file.stat().st_size,
            "sha256": file_sha256(file),
        }
        assert rows.schema == SCHEMAS[name.split("/")[0]]
        if name.startswith("rollouts"):
            assert {f"round-{n:04d}" for n in rows["round"].to_pylist()} == {file.parent.name}
            groups.append(set(rows["group_id"].to_pylist()))
    assert len(groups) > 5 and sum(map(len, groups)) == 100


def test_the_same_input_gives_the_same_output_anywhere(cli, generate):
    generate("run")
    shutil.copytree("run", moved := "it's [a] copy*")
    flags = ["--near-duplicates", "--max-per-task", 2, "--balance", "level"]
    cli("curate", "run", *flags, "--out", "a")
    finish(start("curate", moved, *flags, "--out", "b"))
    outcome = rollmill.curate(
        Path("run"), near_duplicates=True, max_per_task=2, balance="level", out="c"
    )
    assert read("a") == read("b") == read(outcome.out)
    assert read("a", "tasks") == read("b", "tasks")


def test_the_same_out_is_never_written_again(cli, make_run):
    make_run([("p", MIXED)])
    Path("new").mkdir()
    first, before = cli("curate", "run", *ODD, "--out", "new").out, snapshot(".")
    assert cli("curate", "run", *ODD, "--out", "new").out == first
    assert cli("curate", "run", "--out", "new").out == first
    assert "other steps" in cli("curate", "run", "--looping", "--out", "new", code=2).message
    assert "generate" in cli("curate", "run", "--out", "run", code=2).message
    assert "not a run" in cli("curate", "run", "--out", "run/rollouts", code=2).message
    assert snapshot(".") == before


def test_a_killed_curation_leaves_no_run_and_can_be_repeated(cli, make_run):
    make_run([("p", MIXED)])
    os.mkfifo("pipe")  # reading it holds the command up in the middle of its work
    waits = (
        "completion IN (SELECT * FROM read_csv('pipe', columns = {a: TEXT}, auto_detect = false))"
    )
    process = start("curate", "run", "--where", waits, "--out", "new")
    try:
        wait_until(Path(".new.draft/scratch/0").exists)
        assert "Another rollmill" in cli("curate", "run", "--out", "new", code=2).message
    finally:
        process.kill()
        process.communicate()
    assert not Path("new").exists()
    cli("curate", "run", "--out", "new")
    assert len(read("new")) == 3 and not Path(".new.draft").exists()


def test_a_full_disk_leaves_nothing(cli, make_run, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    make_run([("p", MIXED)])
    monkeypatch.setattr(pq.ParquetWriter, "write_table", fail)
    assert "No space left" in cli("curate", "run", "--out", "new", code=1).message
    assert [path.name for path in Path().iterdir()] == ["run"]


def test_a_live_runs_journalled_rows_are_curated_too(cli, make_run):
    make_run([("p", MIXED)])
    writer = RunWriter(RunFolder(Path("run").absolute()))
    later = [
        row | {"group_id": "later", "rollout_id": f"x{n}"} for n, row in enumerate(read("run"))
    ]
    writer.commit(Rollout(**row) for row in later)
    wait_until(
        lambda: cli("query", "run", "funnel", "--format", "json").json()[0]["remaining"] == 6
    )
    assert "running or was killed" in cli("curate", "run", "--out", "live").err
    writer.close()
    cli("curate", "run", "--out", "ended")
    assert read("live") == read("ended")
    assert [row["removed"] for row in read("live")] == [False] * 3 + [True] * 3


def test_curating_again_keeps_the_earlier_reasons(cli, make_run):
    make_run([("p", MIXED * 2)])
    cli("curate", "run", *ODD, "--cut-off", "--out", "once")
    figures = cli("curate", "once", "--exact-duplicates", "--out", "twice", "--json").json()
    assert [row["drop_reason"] for row in read("twice")] == [
        *("condition", None, "condition", None, "condition", "duplicate")
    ]
    counts = {"condition": 3, "cut_off": 0, "duplicate": 1}
    assert {step["step"]: step["dropped"] for step in figures["funnel"][1:]} == counts
    noted = {row["name"]: row["value"] or row["text"] or 0 for row in read("twice", "metrics")}
    assert noted == counts | {"kept": read("twice")[0]["group_id"]}


def test_rescoring_revives_no_removed_row(cli, generate):
    generate("run", "--set", "filter.max_pass_rate=0.3", "--set", "filter.min_pass_rate=0")
    cli("curate", "run", *ODD, "--out", "new")
    cli("rescore", "new", "--set", "filter.max_pass_rate=1", "--out", "again")
    groups = groups_of(read("again"))
    assert len(groups) == 6
    for group in groups:
        assert {(r["removed"], r["kept"], r["drop_reason"]) for r in group[::2]} == {
            (True, False, "condition")
        }
        assert group[1]["pass_rate"] == sum(row["score"] for row in group) / 16
    assert sum(row["kept"] for row in read("again")) > sum(row["kept"] for row in read("new"))


def test_runs_of_several_kinds_are_joined_with_a_warning_and_not_rescored(cli, generate, make_run):
    generate("letters")
    make_run([("p", MIXED)])
    warnings = cli("curate", "letters", "run", "--out", "new").err
    assert "different models" in warnings and "different environments" in warnings
    assert {row["task_hash"] for row in read("new", "tasks")} == {
        r["task_hash"] for r in read("new")
    }
    assert "letter-counting, math" in cli("rescore", "new", "--out", "again", code=2).message


def test_judgements_name_the_new_rows_and_are_not_paid_for_again(cli, server, new_server):
    judge = new_server("the-judge")
    judge.reply = lambda prompt, rng: rf"\boxed{{{rng.choice('AB')}}}"
    server.reply = lambda prompt, rng: f"thought {rng.random()}"
    flags = ["--engine", "openai", "--model", "scripted", "--base-url", server.url, "--out", "run"]
    flags += ["--judge-url", judge.url, "--judge-model", "the-judge", "--groups", 2]
    cli("generate", "philosophy", *flags)
    cli("curate", "run", "--where", "sample_index > 0", "--out", "new")
    rows = {row["rollout_id"]: row for row in read("new")}
    pairs = list(zip(read("run", "judgements"), read("new", "judgements"), strict=True))
    for old, new in pairs:
        assert [rows[own]["parent_rollout_id"] for own in new["rollout_ids"]] == old["rollout_ids"]
        assert {rows[own]["group_id"] for own in new["rollout_ids"]} == {new["group_id"]}
        assert new["judgement_id"] != old["judgement_id"]
    cli("rescore", "new", "--out", "again")
    assert pairs and not read("again", "judgements")
    assert cli("query", "new", "rounds").out == cli("query", "run", "rounds").out


def test_no_trainer_reads_a_removed_row_and_training_starts_from_the_same_policy(cli, counter):
    sample = ["generate", "letter-counting", "--small", "--level", 1, "--model", counter]
    cli(*sample, "--groups", 8, "--out", "first")
    cli("train", "first", "--algo", "sft", "--out", "policy")
    cli(*sample, "--groups", 8, "--policy", "policy", "--out", "run")
    cli("curate", "run", *ODD, "--out", "new")
    assert list(snapshot("new/policies").values()) == list(snapshot("run/policies").values())

    rows = pl.read_parquet("new/rollouts/*/*.parquet")
    for chosen in CHOSEN.values():
        assert set(rows.filter(chosen)["sample_index"] % 2) == {1}
    for algo in ("grpo", "dpo", "sft"):
        cli("train", "new", "--algo", algo, "--set", "train.epochs=1", "--out", algo)
        assert description(algo)["adapter_hash"] == description("run")["adapter_hash"]
    steps = json.loads(Path("sft/policies/0001/policy.json").read_text())["steps"]
    assert sum(step["rollouts"] for step in steps) == len(rows.filter(CHOSEN["sft"]))
    cli("curate", "run", "--where", "NOT correct", "--out", "wrong")
    assert "no right answer" in cli("train", "wrong", "--algo", "sft", code=2).message


def test_a_dataset_on_the_hub_is_curated_as_its_folder_is(cli, generate):
    generate("run")
    hub = DatasetHub("run")
    threading.Thread(target=hub.serve_forever, daemon=True).start()
    own = {"HF_ENDPOINT": hub.url, "HF_HOME": str(Path("hf").absolute()), "HF_HUB_OFFLINE": "0"}
    try:
        finish(start("curate", "hf://datasets/me/data", *ODD, "--out", "a", env=os.environ | own))
    finally:
        hub.shutdown()
        hub.server_close()
    cli("curate", "run", *ODD, "--out", "b")
    assert without(read("a"), *CHANGED[:3]) == without(read("b"), *CHANGED[:3])
    assert description("a")["parents"][0]["path"] == f"hf://datasets/me/data@{COMMIT}"


def test_bare_shards_must_hold_whole_rollouts_in_groups(cli, make_run):
    make_run([("p", MIXED), ("q", MIXED)])
    rows = pq.read_table(next(Path("run/rollouts").rglob("*.parquet")))
    Path("shards").mkdir()
    for table, cause in [
        (rows.drop_columns("kept"), "no column kept"),
        (rows.sort_by("sample_index"), "do not lie together"),
        (rows[:0], "no rollouts"),
    ]:
        pq.write_table(table, "shards/train.parquet")
        assert cause in cli("curate", "shards", "--out", "new", code=2).message
    pl.DataFrame(rows).write_parquet("shards/train.parquet")
    cli("curate", "shards", "--out", "new")
    assert (len(read("new")), len(read("new", "tasks"))) == (6, 2)


def test_a_stop_in_the_middle_of_a_query_is_one_message_and_leaves_nothing(cli, make_run):
    make_run([("p", MIXED)])
    endless = "score > (SELECT sum(hash(range)) FROM range(1000000000000000))"
    process = start("curate", "run", "--where", endless, "--out", "new")
    ending = stop_once_busy(process, lambda: "Reading" in process.stderr.readline())
    assert ending == (1, "rollmill: Stopped.")
    assert [path.name for path in Path().iterdir()] == ["run"]
