"""Ctrl-C, SIGTERM and a spent budget save the whole updates, and never a part of one."""

import itertools
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

import rollmill
from rollmill.pipeline.processes.child import ChildProcess
from rollmill.pipeline.rollouts.budget import BudgetSpentError, BudgetTracker
from rollmill.pipeline.training import checkpoints, workers
from rollmill.pipeline.training.losses import UpdateLoss
from support.forked_trainers import ForkedTrainer
from support.runs import wait_until
from support.training import settings, stale_rows, steps_of, weights_of, write_rows

CTRL_C, SIGTERM = signal.SIGINT, signal.SIGTERM
# Four updates, each of four passes.
FIELDS = {"batch_size": 4, "micro_batch_tokens": 1, "schedule": "cosine", "learning_rate": 0.003}
COMMAND = ["train", "data", *settings(**FIELDS), "--out"]
_unbroken = {}


@pytest.fixture
def data(cli, tiny_model):
    write_rows("data/rows.parquet", stale_rows(tiny_model(), groups=4))


@pytest.fixture
def resumes_whole(cli, data):
    if not _unbroken:
        cli(*COMMAND, "unbroken")
        _unbroken.update(weights=weights_of("unbroken"), steps=steps_of("unbroken"))

    def check():
        cli(*COMMAND, "run")
        torch.testing.assert_close(weights_of("run"), _unbroken["weights"], atol=0, rtol=0)
        assert steps_of("run") == _unbroken["steps"]

    return check


def before_call(patch, owner, name, nth, *actions):
    calls, real = itertools.count(1), getattr(owner, name)

    def counted(*given, **named):
        for action in actions if next(calls) == nth else ():
            action() if callable(action) else signal.raise_signal(action)
        return real(*given, **named)

    patch.setattr(owner, name, counted)


def updates_saved():
    checkpoint = checkpoints.latest(Path("run/checkpoints"))
    return len(checkpoint.steps) if checkpoint else 0


def spend_the_budget():
    raise BudgetSpentError("The budget is spent.")


IN_THIRD_UPDATE = (UpdateLoss, "micro_batch", 11)
IN_THIRD_STEP = (torch.optim.AdamW, "step", 3)
IN_THE_SAVE = (checkpoints, "publish", 1)


@pytest.mark.parametrize(
    ("stops", "saved", "code"),
    [
        ([(*IN_THIRD_UPDATE, SIGTERM), (*IN_THE_SAVE, SIGTERM)], 2, 1),
        ([(*IN_THIRD_STEP, CTRL_C)], 3, 1),
        ([(*IN_THIRD_STEP, CTRL_C, CTRL_C)], 0, 1),
        ([(*IN_THIRD_UPDATE, CTRL_C), (*IN_THE_SAVE, CTRL_C)], 0, 1),
        ([(BudgetTracker, "count_time", 2, spend_the_budget)], 2, 3),
    ],
    ids=["sigterm twice", "in a step", "twice in a step", "again in the save", "budget"],
)
def test_a_stop_saves_whole_updates_and_the_same_command_resumes(
    cli, resumes_whole, monkeypatch, stops, saved, code
):
    with monkeypatch.context() as patch:
        for stop in stops:
            before_call(patch, *stop)
        cli(*COMMAND, "run", code=code)
    assert updates_saved() == saved
    resumes_whole()


def test_from_python_the_callers_handler_decides_and_is_back_afterwards(data, monkeypatch):
    def only_the_second_stops(*_):
        heard.append(None)
        if len(heard) == 2:
            sys.exit(7)

    heard = []
    signal.signal(SIGTERM, only_the_second_stops)
    before_call(monkeypatch, torch.optim.AdamW, "step", 1, SIGTERM)
    before_call(monkeypatch, *IN_THIRD_UPDATE, SIGTERM)
    with pytest.raises(SystemExit, match="7"):
        rollmill.train("data", out="run", set={f"train.{k}": v for k, v in FIELDS.items()})
    assert updates_saved() == 2 and signal.getsignal(SIGTERM) is only_the_second_stops


def test_two_processes_stop_at_one_whole_update(cli, data, monkeypatch):
    def worker(*arguments, ignores_sigterm, **options):
        assert ignores_sigterm
        return ForkedTrainer(*arguments, **options)

    monkeypatch.setattr(workers, "ChildProcess", worker)
    before_call(monkeypatch, BudgetTracker, "count_time", 2, SIGTERM)
    endless = settings(epochs=200, schedule="constant", devices="[cpu, cpu]")
    assert "To resume" in cli(*COMMAND, "run", *endless, code=1).err
    assert 2 <= updates_saved() < 800
    steps = checkpoints.latest(Path("run/checkpoints")).steps
    # An update that lacked some of its passes would have less than the entropy of its tokens.
    assert steps[-1]["entropy"] == pytest.approx(steps[-2]["entropy"], rel=0.1)


def test_a_worker_outlives_a_schedulers_sigterm_to_every_process(tmp_path):
    script = "touch up; until [ -e go ]; do sleep 0.02; done; touch alive; sleep 600"
    command = ["sh", "-c", f"cd '{tmp_path}'; {script}"]
    others = set(psutil.Process().children())
    worker = ChildProcess("It", command, log=tmp_path / "log", env={}, ignores_sigterm=True)
    try:
        wait_until((tmp_path / "up").exists)
        [watchdog] = set(psutil.Process().children()) - others
        [shell] = watchdog.children()
        watchdog.terminate()
        shell.terminate()
        (tmp_path / "go").touch()
        wait_until(lambda: (tmp_path / "alive").exists() or worker.exit_code() is not None)
        assert worker.exit_code() is None
    finally:
        worker.stop()
    assert not shell.is_running()


@pytest.mark.parametrize(
    ("script", "code"),
    [
        (  # from Python, SIGTERM still ends the process
            """with shutdown.unwound_on_sigterm():
    try:
        signal.raise_signal(signal.SIGTERM)
    finally:
        print("saved", flush=True)""",
            -SIGTERM,
        ),
        (  # a save outlasts the grace period, but not a second Ctrl-C, even if Python hears none
            """shutdown.GRACE_PERIOD_S = shutdown._AFTER_SECOND_CTRL_C_S = 0.05
with shutdown.on_signals(lambda: os._exit(9)), shutdown.postponed():
    signal.raise_signal(signal.SIGINT)
    time.sleep(0.4)
    print("saved", flush=True)
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.raise_signal(signal.SIGINT)
    time.sleep(600)""",
            9,
        ),
    ],
    ids=["default handler", "stuck"],
)
def test_how_the_process_ends(script, code):
    start = "import os, signal, time\nfrom rollmill.pipeline.processes import shutdown\n"
    command = [sys.executable, "-c", start + script]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (ended.stdout, ended.stderr, ended.returncode) == ("saved\n", "", code)
