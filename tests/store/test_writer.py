import errno
import json
import os
import shutil
import signal
import threading

import pytest

from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.hashing import file_sha256
from rollmill.pipeline.store import journal, sealer
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.views import connect
from rollmill.pipeline.store.writer import RunWriter
from rollmill.schemas.records import Metric, Rollout
from support.runs import read, snapshot, wait_until


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "run").mkdir()
    return RunFolder(tmp_path / "run")


def metrics(*steps):
    return [Metric(run_id="r", stage="s", round=0, name="n", step=step) for step in steps]


def steps_in(folder):
    return [row["step"] for row in read(folder.path, "metrics")]


def journalled(folder):
    frames = (f for path in folder.journal.glob("*.journal") for f in journal.read_frames(path))
    return sum(batch.num_rows for frame in frames for batch in frame.batches.values())


def as_if_killed(folder, name="killed"):
    return RunFolder(shutil.copytree(folder.path, folder.path.with_name(name)))


def test_a_row_that_fits_no_column_is_refused_and_costs_no_other(folder):
    writer = RunWriter(folder)
    writer.commit(metrics(1))
    with pytest.raises(RollmillError, match="surrogates not allowed"):
        writer.commit([*metrics(2), Metric(run_id="r", stage="s", round=0, name="\ud800")])
    writer.close()
    assert steps_in(folder) == [1]


def test_so_is_a_lone_reply_which_is_converted_later(folder):
    names = ("run_id", "rollout_id", "group_id", "task_id", "task_hash", "prompt_hash", "env")
    numbers = dict.fromkeys(("task_index", "sample_index", "group_size", "round"), 0)
    writer = RunWriter(folder)
    with pytest.raises(RollmillError, match="surrogates not allowed"):
        for text in ("good", "\ud800"):
            texts = dict.fromkeys(names, text)
            writer.commit([Rollout(**texts, **numbers, prompt=[], task_prompt=[])])
        writer.close()
    assert connect(folder).sql("SELECT env FROM rollouts").fetchall() == [("good",)]


def test_closing_seals_buffered_rows_and_lists_their_checksums(folder):
    writer = RunWriter(folder)
    writer.commit(metrics(1, 2, 3))
    writer.close()
    assert steps_in(folder) == [1, 2, 3]
    [(name, entry)] = json.loads(folder.manifest_file.read_text())["files"].items()
    assert (entry["rows"], entry["sha256"]) == (3, file_sha256(folder.path / name))
    assert not any(folder.journal.iterdir())


@pytest.mark.parametrize("limit", [{"seal_bytes": 1}, {"seal_after_s": 0}])
def test_size_and_age_each_seal_and_no_file_is_rewritten(folder, limit):
    writer = RunWriter(folder, **limit)
    writer.commit(metrics(1))
    wait_until(lambda: steps_in(folder) == [1])
    first = snapshot(folder.path / "metrics")
    writer.commit(metrics(2))
    writer.close()
    assert steps_in(folder) == [1, 2]
    assert first.items() < snapshot(folder.path / "metrics").items()


@pytest.mark.parametrize("damage", ["cut", "flipped", "zeros"])
def test_a_torn_tail_loses_only_its_own_frame(folder, damage):
    writer = RunWriter(folder)
    writer.commit(metrics(1, 2))
    wait_until(lambda: journalled(folder) == 2)
    whole = next(folder.journal.iterdir()).read_bytes()
    writer.commit(metrics(3))
    wait_until(lambda: journalled(folder) == 3)
    killed = as_if_killed(folder)
    writer.close()

    [segment] = killed.journal.iterdir()
    tail = segment.read_bytes()[len(whole) :]
    torn = {"cut": tail[:-9], "flipped": tail[:-1] + b"\x01", "zeros": bytes(len(tail))}[damage]
    segment.write_bytes(whole + torn)
    RunWriter(killed).close()
    assert steps_in(killed) == [1, 2]


@pytest.mark.parametrize("step", ["publish", "write_json", "sync"])
def test_a_failure_at_any_step_of_sealing_leaves_every_row_once(folder, monkeypatch, step):
    def disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    writer = RunWriter(folder)
    writer.commit(metrics(1, 2))
    with monkeypatch.context() as patch:
        patch.setattr(sealer, step, disk_full)
        with pytest.raises(RollmillError, match="No space left"):
            writer.close()
    assert connect(folder).sql("SELECT step FROM metrics").fetchall() == [(1,), (2,)]
    RunWriter(folder).close()
    assert steps_in(folder) == [1, 2]
    assert len(json.loads(folder.manifest_file.read_text())["files"]) == 1


def test_a_segment_that_is_drafted_as_it_grows_gives_every_row_once(folder, monkeypatch):
    monkeypatch.setattr(sealer, "_ROW_GROUP_BYTES", 1)
    writer = RunWriter(folder, seal_bytes=1 << 20)
    writer.commit(metrics(*range(2000)))
    wait_until(lambda: any(folder.journal.glob("*.draft")))
    writer.commit(metrics(*range(2000, 4000)))
    wait_until(lambda: journalled(folder) == 4000)
    killed = as_if_killed(folder)
    assert not folder.parts("metrics")
    writer.close()
    RunWriter(killed).close()
    assert steps_in(folder) == steps_in(killed) == list(range(4000))
    assert not any(folder.journal.iterdir()) and not any(killed.journal.iterdir())


def test_held_notes_outlive_sealing_until_they_are_released(folder):
    writer = RunWriter(folder)
    writer.hold("a", {"paid": 1})
    writer.hold("b", {"paid": 2})
    writer.commit(metrics(1))
    writer.seal()
    writer.commit(metrics(2), release=["a"])
    writer.close()
    RunWriter(folder).close()

    writer = RunWriter(folder)
    assert (writer.take_resumed("a"), writer.take_resumed("b")) == (None, {"paid": 2})
    writer.commit([], release=["b"])
    writer.close()
    assert steps_in(folder) == [1, 2]
    assert not any(folder.journal.iterdir())


def test_many_rows_are_journalled_without_waiting_for_the_clock(folder, monkeypatch):
    monkeypatch.setattr("rollmill.pipeline.store.writer._FLUSH_INTERVAL_S", 3600)
    monkeypatch.setattr("rollmill.pipeline.store.writer._FLUSH_BYTES", 1000)
    writer = RunWriter(folder)
    for total in (100, 200):
        writer.commit(metrics(*range(total - 100, total)))
        wait_until(lambda total=total: journalled(folder) == total)
    writer.close()
    assert steps_in(folder) == list(range(200))


def test_ctrl_c_in_the_middle_of_a_write_loses_nothing(folder, monkeypatch):
    def interrupted_once(descriptor):
        monkeypatch.undo()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        os.fsync(descriptor)

    monkeypatch.setattr("rollmill.pipeline.store.writer._FLUSH_INTERVAL_S", 60)
    writer = RunWriter(folder)
    writer.commit(metrics(1))
    monkeypatch.setattr(os, "fsync", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        writer.seal()
    writer.commit(metrics(2))
    writer.close()
    assert steps_in(folder) == [1, 2]
