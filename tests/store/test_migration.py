"""The folder of format 1, as it is read and as a resume rewrites it."""

import errno
import itertools
import json
import shutil
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollmill.pipeline.datasets.parts import parts_of
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.store import check as checking
from rollmill.pipeline.store import manifest, migration
from rollmill.pipeline.store.check import UNMIGRATED, check
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.formats import is_migrated
from rollmill.pipeline.store.journal import Destination, Frame, SegmentWriter
from rollmill.pipeline.store.migration import migrate
from rollmill.pipeline.store.mirror import Mirror, read_mirror, restore
from rollmill.pipeline.store.remote import Remote
from rollmill.pipeline.store.repair import repair
from rollmill.pipeline.store.sources import open_source, rollout_files, scan_table
from rollmill.pipeline.store.views import connect
from rollmill.pipeline.store.writer import RunWriter
from rollmill.schemas.tables import SCHEMAS
from support.paths import FIXTURES
from support.runs import read, snapshot

OLD = FIXTURES / "format-1/run"
PART = "rollouts/round-0000/part-000003.parquet"
NAMES = SCHEMAS["rollouts"].names


class Killed(BaseException):
    pass


@pytest.fixture
def run(tmp_path):
    return RunFolder(shutil.copytree(OLD, tmp_path / "run"))


@pytest.fixture
def remote(run, tmp_path):
    """The mirror that the first release would have kept."""
    place = shutil.copytree(OLD, tmp_path / "mirror", ignore=shutil.ignore_patterns("journal"))
    listed = manifest.manifest_in(place) | {"mirrored": {}}
    for path in place.glob("policies/*/*"):
        with path.open("rb") as file:
            listed["mirrored"][str(path.relative_to(place))] = manifest.manifest_entry(file)
    (place / "manifest.json").write_text(json.dumps(listed))
    return Remote(str(place))


def expected():
    for row in read(OLD):
        said = [*row["prompt"], {"role": "assistant", "content": row["completion"]}]
        tokens = len(row["completion_token_ids"])
        segment = {"length": tokens, "origin": "sampled", "version": 0}
        yield (dict.fromkeys(NAMES) | row) | {
            "messages": [own | {"tool_calls": None, "tool_call_id": None} for own in said],
            "turns": 1,
            "stop_reason": {"length": "max_tokens", "stop": "done"}[row["finish_reason"]],
            "tool_call_count": 0,
            "tool_error_count": 0,
            "loss_mask": [True] * tokens,
            "segments": [segment | {"policy_id": row["policy_id"]}],
        }


def viewed(*sources):
    with connect(*sources) as database:
        return database.sql("FROM rollouts").to_arrow_table().to_pylist()


def globbed(run):
    return duckdb.sql(f"FROM '{run.path}/rollouts/*/*.parquet'").to_arrow_table().to_pylist()


def fail_at(monkeypatch, step, failure, *functions):
    calls = itertools.count()
    for owner, name in functions:
        real = getattr(owner, name)

        def failing(*arguments, real=real):
            if next(calls) == step:
                raise failure
            return real(*arguments)

        monkeypatch.setattr(owner, name, failing)


def test_every_reader_gives_the_same_derived_rows_and_changes_nothing(run):
    before, rows = snapshot(run.path), list(expected())
    assert viewed(run) == rows
    assert scan_table("rollouts", run.parts("rollouts")).collect().to_dicts() == rows
    assert next(rollout_files(run)[0].batches(NAMES)).to_dicts() == rows
    for name in ("messages", "tool_call_count"):
        [batch] = parts_of([run], "rollouts")[0].batches([name], 1 << 20, 100)
        assert batch.to_pylist() == [{name: row[name]} for row in rows]
    assert snapshot(run.path) == before


def test_a_users_file_needs_only_the_columns_that_it_needed(tmp_path):
    pq.write_table(
        pq.read_table(OLD / PART, columns=["task_prompt", "completion"]), tmp_path / "a.parquet"
    )
    [file] = rollout_files(open_source(str(tmp_path)))
    rows = next(file.batches(["messages", "turns", "segments"])).to_dicts()
    assert rows == [{"messages": r["messages"], "turns": 1, "segments": None} for r in expected()]
    with pytest.raises(InputError, match="no column reward"):
        next(file.batches(["messages", "reward"]))


def test_journalled_rows_are_read_and_sealed_in_the_new_format(run):
    segment = SegmentWriter(run.journal / "000007.journal")
    [batch] = pq.ParquetFile(OLD / PART).iter_batches()
    segment.append(Frame({Destination("rollouts", 1): batch}))
    segment.close()
    twice = list(expected()) * 2
    assert viewed(run) == twice
    assert pa.Table.from_batches(parts_of([run], "rollouts")[1].journalled).to_pylist() == twice[4:]
    RunWriter(run).close()
    assert globbed(run) == twice


@pytest.mark.parametrize("failure", [Killed(), OSError(errno.ENOSPC, "full")], ids=["kill", "full"])
def test_a_migration_that_stops_at_any_write_loses_nothing_and_is_finished(tmp_path, failure):
    for step in itertools.count():
        run = RunFolder(shutil.copytree(OLD, tmp_path / str(step)))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(migration, "SCHEMAS", {"rollouts": SCHEMAS["rollouts"]})  # one file
            writes = (
                [(Path, "replace")]
                if isinstance(failure, Killed)
                else [(Path, "write_text"), (pq.ParquetWriter, "write_table")]
            )
            fail_at(patch, step, failure, *writes)
            try:
                migrate(run)
                break
            except type(failure):
                pass
        assert viewed(RunFolder.existing(run.path)) == list(expected())
        RunWriter(run).close()
        assert globbed(RunFolder.existing(run.path)) == list(expected())
        assert is_migrated(run.description()) and not list(run.path.glob(".*"))
    assert step == 4


@pytest.mark.parametrize(
    ("reader", "before"),
    [(check, (checking, "_file_fault")), (lambda run: RunFolder.existing(run.path), None)],
    ids=["check", "any command"],
)
def test_a_reader_that_a_migration_overtakes_sees_no_damage(run, monkeypatch, reader, before):
    owner, name = before or (manifest, "refuse_wrong_size")
    real = getattr(owner, name)

    def overtaken(*arguments):
        monkeypatch.undo()
        migrate(run)
        return real(*arguments)

    monkeypatch.setattr(owner, name, overtaken)
    with connect(run) as database:
        assert not getattr(reader(run), "problems", None) and is_migrated(run.description())
        assert database.sql("FROM rollouts").to_arrow_table().to_pylist() == list(expected())


def test_a_damaged_file_gets_no_new_checksum(run):
    content = bytearray((run.path / PART).read_bytes())
    content[100] ^= 1
    (run.path / PART).write_bytes(content)
    with pytest.raises(InputError, match=f"{PART} is damaged"):
        migrate(run)
    assert check(run).problems == {PART: "does not match its checksum"}


def test_the_mirror_is_whole_wherever_its_migration_stops(run, remote, tmp_path):
    migrate(run)
    for step in itertools.count():
        with pytest.MonkeyPatch.context() as patch:
            (mirror := Mirror(run, remote)).claim()
            fail_at(patch, step, Killed(), (Remote, "write"), (Remote, "put"))
            try:
                mirror.push()
                break
            except Killed:
                pass
        if step == 4:
            assert viewed(open_source(remote.url)) == list(expected())
            (copy := RunFolder(tmp_path / f"restored-{step}")).path.mkdir()
            assert restore(copy, remote, *read_mirror(remote)) == []
            RunWriter(copy).close()
            assert globbed(RunFolder.existing(copy.path)) == list(expected())
        open_source(remote.url)
    assert step >= 6 and is_migrated(remote.description())
    assert read(remote.url.removeprefix("file://")) == list(expected())
    assert remote.manifest()["files"] == manifest.manifest_in(run.path)["files"]


@pytest.mark.parametrize("old_copy", ["mirror", "backup"])
def test_a_repair_migrates_a_copy_of_the_earlier_format(run, remote, old_copy):
    migrate(run)
    if old_copy == "mirror":
        (run.path / PART).unlink()
    else:
        shutil.copy(OLD / PART, run.path / PART)
    repaired = repair(run, remote.url)
    assert repaired.before.problems[PART] == ("is missing" if old_copy == "mirror" else UNMIGRATED)
    assert not repaired.after.problems and not (run.path / "damaged").exists()
    assert globbed(run) == list(expected())
