import asyncio
import errno
import json
import os
import shutil
import signal
import threading

import pytest

from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.hashing import file_sha256
from rollmill.pipeline.store import backlog, journal, notes, sealer
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.views import connect
from rollmill.pipeline.store.writer import RunWriter
from rollmill.schemas.records import Metric, Rollout
from support.disks import disk_held_until_work_waits, held_disk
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
    monkeypatch.setattr(sealer, "ROW_GROUP_BYTES", 1)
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


@pytest.mark.parametrize("backed_up", ["rows", "notes", "unsealed rows"])
def test_new_work_waits_for_a_held_disk_and_the_loop_goes_on(
    folder, monkeypatch, caplog, backed_up
):
    is_sealer = backed_up == "unsealed rows"
    monkeypatch.setattr(backlog, f"MOST_UN{'SEALED' if is_sealer else 'WRITTEN'}_BYTES", 1000)
    writer = RunWriter(folder, seal_bytes=1000)

    async def fill_and_wait(first):
        with held_disk(*(sealer.SegmentSealer, "finish") * is_sealer):
            for _ in range(1000):
                writer.hold("replaced", first)
            await writer.wait_for_disk()
            if backed_up == "notes":
                writer.hold(str(first), [0.5] * 500)
            else:
                writer.commit(metrics(*range(first, first + 100)))
            if is_sealer:
                writer.flush()
            assert not writer.is_behind
            cancelled, waiting = (asyncio.create_task(writer.wait_for_disk()) for _ in range(2))
            await asyncio.sleep(0)
            assert writer.is_behind and not waiting.done()
            cancelled.cancel()
            await asyncio.wait([cancelled])
        await waiting
        assert not writer.is_behind

    for first in (0, 100):
        asyncio.run(fill_and_wait(first))
    writer.close()
    assert caplog.text.count("is the limit") == 1
    assert steps_in(folder) == list(range(0 if backed_up == "notes" else 200))


def test_a_run_starts_no_group_while_its_disk_is_behind(cli, on_server, server):
    command = ["generate", *on_server, "--groups", 30, "--group-size", 2, "--out", "run"]
    with disk_held_until_work_waits(server) as requests_meanwhile:
        said = cli(*command, "--set", "policy.concurrency=4").err
    assert requests_meanwhile.result() <= 4
    assert len(read("run")) == server.answered == 60 and said.count("is the limit") == 1


def test_a_disk_that_fails_ends_the_wait_with_its_error(folder, monkeypatch):
    monkeypatch.setattr(backlog, "MOST_UNWRITTEN_BYTES", 1)
    writer = RunWriter(folder)

    async def wait():
        with held_disk(error=OSError(errno.ENOSPC, "No space left on device")) as goes_on:
            writer.hold("a", 1)
            asyncio.get_running_loop().call_soon(goes_on.set)
            await writer.wait_for_disk()

    for step in (lambda: asyncio.run(wait()), writer.close):
        with pytest.raises(RollmillError, match="No space left"):
            step()


def test_many_held_notes_make_no_small_files_and_only_their_taker_decodes_them(folder, monkeypatch):
    monkeypatch.setattr("rollmill.pipeline.store.writer._FLUSH_BYTES", 50_000)
    monkeypatch.setattr(notes, "decode_note", None)
    held = {f"reply/{n}": [n] * 2000 for n in range(100)}
    writer = RunWriter(folder, seal_bytes=50_000)
    for key, note in held.items():
        writer.hold(key, note)
    for step in range(6):
        writer.commit(metrics(step))
        writer.seal() if step == 2 else writer.flush()
    killed = as_if_killed(folder)
    writer.close()
    assert len(folder.parts("metrics")) == 2

    writer = RunWriter(killed)
    assert {key: writer.take_resumed(key) for key in writer.resumed()} == held
    writer.close()
    assert steps_in(killed) == list(range(6))


def test_a_journal_of_notes_alone_does_not_grow_without_end(folder):
    writer = RunWriter(folder, seal_bytes=1000)
    writer.hold("kept", 1)
    for step in range(30):
        writer.hold("replaced", [step] * 500)
        writer.flush()
    writer.seal()
    assert sum(path.stat().st_size for path in folder.journal.iterdir()) < 8000
    writer.close()
    writer = RunWriter(folder)
    assert writer.resumed() == {"kept": 1, "replaced": [29] * 500}
    writer.close()
