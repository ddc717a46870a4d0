import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollmill.pipeline.hashing import file_sha256
from rollmill.pipeline.store import manifest, sealer
from rollmill.pipeline.store.check import check
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.lock import locked
from rollmill.schemas import FORMAT_VERSION
from support.rounds import opened, play
from support.runs import groups_of, read, snapshot

COIN = """
from rollmill import Environment, Task, Verdict

class Coin(Environment):
    def task(self, key):
        return Task([{"role": "user", "content": f"{key.split} {key.index}"}])

    def score(self, task, reply):
        return Verdict(float(ord(reply.text[-1]) % 2))
"""


@pytest.fixture
def generate(cli, on_server):
    """A run of 9 groups, in three files."""
    command = ["generate", *on_server, "--level", 2, "--group-size", 4, "--out", "run"]
    for groups in (3, 6, 9):
        cli(*command, "--groups", groups)
    return command


def part(number):
    return str(sorted(Path("run/rollouts").glob("*/part-*"))[number].relative_to("run"))


def problems(run="run"):
    return check(RunFolder(Path(run).absolute())).problems


def state(cli):
    return cli("runs", "run", "--json").json()["runs"][0]["state"]


def flip(path):
    content = bytearray(Path(path).read_bytes())
    content[len(content) // 2] ^= 1
    Path(path).write_bytes(content)


def cut(path):
    Path(path).write_bytes(Path(path).read_bytes()[:100])


def reseal(name, table):
    """As a faulty writer would have: with a checksum that fits."""
    pq.write_table(table, path := Path("run", name))
    listed = json.loads(Path("run/manifest.json").read_text())
    own = {"rows": len(table), "bytes": path.stat().st_size, "sha256": file_sha256(path)}
    Path("run/manifest.json").write_text(json.dumps({"files": listed["files"] | {name: own}}))


def content(run):
    return sorted((row["rollout_id"], row["task_hash"], row["completion"]) for row in read(run))


def test_valid_runs_pass_and_are_not_touched(cli, generate):
    before = snapshot("run")
    figures = cli("check", "run", "--json").json()
    assert figures["ok"] and (figures["rows"]["rollouts"], figures["rows"]["tasks"]) == (36, 9)
    assert "is sound" in cli("check", "run", "--repair").out and snapshot("run") == before

    cli("curate", "run", "--where", "sample_index < 3", "--out", "curated")
    cli("publish", "curated", "me/data", "--dry-run", "published")
    assert len(read("published")) == 27
    cli("curate", "published", "--out", "again")
    cli("rescore", "run", "--out", "rescored")
    cli("export", "run", "--format", "sft", "--out", "sft.jsonl")
    line = {"tokens": [[1, 2], [1, 3]], "masks": [[-100, 2], [-100, 3]], "scores": [0, 1]}
    Path("groups.jsonl").write_text(f"{json.dumps(line)}\n" * 2)
    cli("import", "groups.jsonl", "--out", "imported")
    for run in ("curated", "published", "again", "rescored", "imported"):
        cli("check", run)
    Path("published/README.md").unlink()
    assert problems("published") == {"README.md": "is missing"}


@pytest.mark.parametrize("damage", [flip, cut, Path.unlink])
def test_a_damaged_file_is_named_and_its_groups_are_made_again(cli, generate, server, damage):
    whole, file = content("run"), Path("run", name := part(1))
    damage(file)
    left = file.exists() and file.read_bytes()
    assert name in cli("check", "run", code=1).out
    assert cli("check", "run", "--json", code=1).json()["problems"][0]["file"] == name
    export = ["export", "run", "--format", "sft", "--out", "sft.jsonl"]
    for command in (generate, ["query", "run", "pass_rate"], export, ["rescore", "run"]):
        message = cli(*command, code=2).message
        assert name in message and "rollmill check" in message

    cli("check", "run", "--repair")
    assert [path.read_bytes() for path in Path("run/damaged").rglob("*.parquet")] == [left] * bool(
        left
    )
    assert state(cli) == "stopped"
    cli(*generate)
    assert state(cli) == "finished"
    assert content("run") == whole and server.answered == (9 + 3) * 4
    assert len({group[0]["group_seq"] for group in groups_of(read("run"))}) == 9
    assert not file.exists() and not problems()


def test_damage_that_the_quick_look_misses_gives_no_traceback(cli, generate, monkeypatch):
    monkeypatch.setattr(manifest, "_QUICKLY_HASHED_BYTES", 0)
    file = Path("run", part(1))
    file.write_bytes(bytes(file.stat().st_size))
    for command in (generate, ["query", "run", "pass_rate"]):
        assert "rollmill check" in cli(*command, code=2).message


def test_rows_are_checked_though_the_checksums_fit(generate):
    rows = pq.read_table(Path("run", part(1)))
    first = pq.read_table(Path("run", part(0)))

    def with_column(name, values):
        return rows.set_column(rows.schema.names.index(name), name, values)

    faults = {
        "not whole": rows.slice(1),
        "repeats the rollout": pa.concat_tables([rows, first]),
        "repeats the group_seq": with_column("group_seq", first["group_seq"]),
        "another run": with_column("run_id", rows["group_id"]),
        "columns": rows.drop_columns("reward"),
    }
    for words, table in faults.items():
        reseal(part(1), table)
        [(name, fault)] = problems().items()
        assert name == part(1) and words in fault


@pytest.mark.parametrize("damage", [cut, Path.unlink])
def test_a_lost_manifest_is_written_again(cli, generate, damage):
    listed = json.loads(Path("run/manifest.json").read_text())
    damage(Path("run/manifest.json"))
    assert "manifest.json" in problems()
    cli("check", "run", "--repair")
    assert json.loads(Path("run/manifest.json").read_text()) == listed


def test_a_stray_copy_is_set_aside_and_not_its_original(cli, generate):
    before = content("run")
    shutil.copy(Path("run", part(1)), "run/rollouts/round-0000/copy.parquet")
    assert list(problems()) == ["rollouts/round-0000/copy.parquet"]
    cli("check", "run", "--repair")
    assert content("run") == before and state(cli) == "finished"


def test_a_lost_tasks_file_is_made_again_without_sampling(cli, generate, server):
    sums = ["generate", "code", *generate[2:8], "--groups", 3, "--group-size", 2, "--out", "code"]
    server.reply = lambda prompt, rng: "no program"
    cli(*sums)
    for run, command in (("run", None), ("code", sums)):
        tasks, paid = sorted(map(str, read(run, "tasks"))), server.answered
        cut(next(Path(run, "tasks").iterdir()))
        figures = cli("check", run, "--repair", "--json").json()
        assert figures["lost_tasks"] == (3 if command else 0)  # only `tasks` has a program's tests
        if command:
            cli(*command)
        assert sorted(map(str, read(run, "tasks"))) == tasks and server.answered == paid


def test_a_file_that_is_being_sealed_is_no_alarm(cli, generate, monkeypatch):
    seen, write_json = [], sealer.write_json

    def check_first(path, listed):
        seen.append(problems())
        write_json(path, listed)

    monkeypatch.setattr(sealer, "write_json", check_first)
    cli(*generate, "--groups", 12)
    assert seen and not any(seen)
    with locked(RunFolder(Path("run"))):
        cli("check", "run")
        assert "Another rollmill" in cli("check", "run", "--repair", code=2).message


def test_a_damaged_description_is_named(cli, generate):
    cut("run/run.json")
    assert list(problems()) == ["run.json"]
    assert "rollmill check" in cli(*generate, code=2).message
    before = snapshot("run")
    assert "--mirror" in cli("check", "run", "--repair", code=2).message
    assert snapshot("run") == before


def test_every_command_refuses_a_newer_format(cli, generate):
    Path("run/run.json").write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    before = snapshot("run")
    commands = [generate, ["run", *generate[1:]], ["query", "run", "pass_rate"]]
    commands += [
        [name, "run"] for name in ("check", "train", "rescore", "curate", "report", "merge")
    ]
    commands += [["check", "run", "--repair"], ["publish", "run", "me/data", "--dry-run", "out"]]
    commands += [["export", "run", "--format", "sft", "--out", "sft.jsonl"]]
    for command in commands:
        assert "Upgrade rollmill" in cli(*command, code=2).message, command
    assert snapshot("run") == before


def test_the_newest_policy_is_trained_again_and_an_older_one_keeps_its_record(cli, tiny_model):
    fields = {"policy.model": str(tiny_model()), "policy.engine": "embedded", "rounds": 3}
    fields |= {"env.name": str(Path("coin.py").absolute()), "groups": 4}
    Path("coin.py").write_text(COIN)
    with opened("run", fields) as plan:
        play(plan)
    assert cli("check", "run", "--json").json()["policies"] == 3
    rows = content("run")
    for version in (1, 3):
        flip(f"run/policies/000{version}/adapter_model.safetensors")
    assert list(problems()) == ["policies/0001", "policies/0003"]
    with pytest.raises(manifest.DamagedRunError, match="policies/0003"), opened("run", fields):
        pass
    cli("check", "run", "--repair")
    with opened("run", fields) as plan:
        assert plan.unfinished() == range(2, 3)
        play(plan)
    assert cli("check", "run", "--json").json()["policies"] == 3 and content("run") == rows
    shutil.rmtree("run/policies/0003")
    assert problems() == {"policies/0003": "is missing"}
