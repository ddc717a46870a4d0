"""A script: imports rollmill once, and then runs each command that it is sent in a forked process.

It adopts whatever a command leaves running, so it can tell whether anything outlives a run.
"""

import contextlib
import ctypes
import gc
import importlib
import json
import os
import pkgutil
import resource
import signal
import sys
import time
import traceback
from pathlib import Path
from unittest.mock import patch

import psutil

from rollmill.pipeline.curriculum.ladder import Ladder
from rollmill.pipeline.envs.episode import Episode
from rollmill.pipeline.envs.letter_counting import LetterCounting, word_pool
from rollmill.pipeline.recipe.files import read_recipe
from rollmill.pipeline.rollouts.budget import BudgetTracker
from rollmill.pipeline.store import journal, writer
from support.kills.steps import STEPS, inject

REACHED = "The step was reached at "
_PR_SET_CHILD_SUBREAPER = 36
_ORPHANS_END_WITHIN_S = 10
_SEAL_BYTES = 1 << 17


def skip_prefect():
    from rollmill.flows.commands.run import RunCommand
    from rollmill.flows.commands.shared import RunFolderCommand
    from rollmill.flows.display import CommandOutput
    from rollmill.pipeline.run.rounds import run_rounds

    def work(_, context):
        run_rounds(context)
        return CommandOutput([])

    RunCommand.execute, RunCommand.work = RunFolderCommand.execute, work


# Faults that a test plants in the command, to show that the checks notice them.


def journals_rarely():
    patch.object(writer, "_FLUSH_INTERVAL_S", 60).start()


def resumes_at_another_level():
    # Two levels off, which no single move makes right. The start level is sometimes the true one.
    restore = Ladder.restore
    Ladder.restore = lambda self, level, _: restore(self, level + (2 if level < 3 else -2), [])


def hurry_batches():
    from rollmill.pipeline.engines.batch import submissions, waves

    waves.TICK_S, submissions.FIRST_POLL_S, submissions.APPEARS_WITHIN_S = 0.01, 0.01, 0.5


def never_finds_a_batch():
    patch("rollmill.pipeline.engines.batch.client.BatchClient.find", return_value=None).start()


def replays_nothing():
    Episode.has_state = False


def forgets_what_was_spent():
    patch.object(BudgetTracker, "_note").start()


def seals_again_under_a_new_number():
    recover = writer.RunWriter._recover

    def renumbered(self):
        folder = self._folder.journal
        for number in journal.segment_numbers(folder):
            journal.segment_path(folder, number).rename(journal.segment_path(folder, number + 100))
        recover(self)

    writer.RunWriter._recover = renumbered


def _fill_disk(filler):
    if filler is None:
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        return
    with contextlib.suppress(OSError), Path(filler).open("ab", buffering=0) as file:
        while True:
            file.write(bytes(1 << 16))


def _run_command(request):
    from rollmill.flows.cli.main import main
    from rollmill.pipeline.store.writer import RunWriter

    def fail():
        os.write(2, f"\n{REACHED}{time.monotonic()}\n".encode())
        if request["fills_disk"]:
            _fill_disk(request["filler"])
        else:
            os.kill(os.getpid(), signal.SIGKILL)

    assert "seal_bytes" in RunWriter.__init__.__kwdefaults__
    RunWriter.__init__.__kwdefaults__["seal_bytes"] = _SEAL_BYTES
    for name in request["patches"]:
        pkgutil.resolve_name(name)()
    if request["step"]:
        inject(STEPS[request["step"]], request["nth"], request["share"], fail)
    elif request["fills_disk"]:
        fail()
    return main(request["command"])


def _fork(request):
    reading, writing = os.pipe()
    if pid := os.fork():
        os.close(writing)
        return pid, reading
    code = 70
    try:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(writing, 1)
        os.dup2(writing, 2)
        code = _run_command(request)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _survivors():
    deadline = time.monotonic() + _ORPHANS_END_WITHIN_S
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                time.sleep(0.02)
        left = psutil.Process().children(recursive=True)
        names = [" ".join(process.cmdline()) for process in left]
        for process in left:
            process.kill()
        return names
    return []


def _fill_caches():
    """What each command would otherwise spend a second on."""
    settings = LetterCounting.Settings(**read_recipe("letter-counting", small=False)["env"])
    for level in settings.levels[:4]:
        word_pool(level.length, "train", settings.eval_share)


def serve(modules):
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for name in modules:
        importlib.import_module(name)
    _fill_caches()
    gc.freeze()  # or each fork would copy these pages on its first collection
    print("{}", flush=True)
    for line in sys.stdin:
        pid, output = _fork(json.loads(line))
        print(json.dumps({"pid": pid}), flush=True)
        with os.fdopen(output, errors="replace") as pipe:
            said = pipe.read()
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        print(json.dumps({"code": code, "output": said, "survivors": _survivors()}), flush=True)


if __name__ == "__main__":
    serve(sys.argv[1:])
