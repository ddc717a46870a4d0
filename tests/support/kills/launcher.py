"""Starts commands through `parent.py`, on the usual disk or on a small one of their own."""

import contextlib
import json
import os
import queue
import re
import shutil
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import psutil

from support.kills.parent import REACHED
from support.paths import TESTS

SAMPLING = (
    "rollmill.flows.cli.main",
    "rollmill.pipeline.run.opening",
    "rollmill.pipeline.run.score",
    "rollmill.pipeline.run.generate",
    "rollmill.pipeline.engines.openai.engine",
    "httpcore2",
    "pandas",
)
TRAINING = (
    *SAMPLING,
    "peft",
    "rollmill.pipeline.run.rounds",
    "rollmill.pipeline.engines.vllm.engine",
    "rollmill.pipeline.training.trainer",
    "transformers.models.llama.modeling_llama",
)
THREADS = 1
_TIMEOUT_S = 300
_ON_TMPFS = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=32m tmpfs "$0" && exec "$@"']


@dataclass(frozen=True)
class Attempt:
    code: int
    output: str
    survivors: list[str]

    @property
    def reached_at(self):
        found = re.search(rf"{REACHED}(\S+)", self.output)
        return found and float(found[1])


class Launcher:
    def __init__(self, folder, modules, *, small_disk=False):
        """Where no tmpfs may be mounted, a limit on the size of files stands in for a full disk."""
        self.disk = self.disk_from_outside = Path(folder, "disk")
        self.disk.mkdir(parents=True)
        mount = [*_ON_TMPFS, str(self.disk)]
        self.has_tmpfs = small_disk and _works([*mount, "true"])
        paths = [str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])]
        own = {"PYTHONPATH": os.pathsep.join(paths), "PREFECT_HOME": str(Path(folder, "prefect"))}
        own |= {"OMP_NUM_THREADS": str(THREADS), "CUDA_VISIBLE_DEVICES": "", "TMPDIR": str(folder)}
        own |= {"PREFECT_API_URL": "", "PREFECT_SERVER_ANALYTICS_ENABLED": "false"}
        self._parent = subprocess.Popen(
            [*mount * self.has_tmpfs, sys.executable, "-m", "support.kills.parent", *modules],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=folder,
            env=os.environ | own | {"DO_NOT_TRACK": "1", "TRANSFORMERS_VERBOSITY": "error"},
        )
        self._process, self._replies = None, queue.Queue()
        threading.Thread(target=self._listen, daemon=True).start()
        self._reply()
        if self.has_tmpfs:
            self.disk_from_outside = Path(f"/proc/{self._parent.pid}/root{self.disk}")

    def start(self, command, patches=(), step=None, nth=1, share=0.5, fills_disk=False):
        request = {"command": list(map(str, command)), "patches": list(patches), "step": step}
        request |= {"nth": nth, "share": share, "fills_disk": fills_disk}
        request["filler"] = str(self.disk / "filler") if self.has_tmpfs else None
        print(json.dumps(request), file=self._parent.stdin, flush=True)
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process = psutil.Process(self._reply()["pid"])

    @property
    def has_ended(self):
        return not self._replies.empty()

    def kill(self):
        if self._process:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._process.kill()

    def wait(self):
        return Attempt(**self._reply())

    def free_disk(self):
        (self.disk_from_outside / "filler").unlink(missing_ok=True)

    def clear(self):
        self.free_disk()
        for run in self.disk_from_outside.iterdir():
            shutil.rmtree(run)

    def close(self):
        self.kill()
        self._parent.stdin.close()
        self._parent.wait(_TIMEOUT_S)

    def _listen(self):
        with self._parent.stdout as lines:
            for line in lines:
                self._replies.put(json.loads(line))
        self._replies.put(None)

    def _reply(self):
        reply = self._replies.get(timeout=_TIMEOUT_S)
        assert reply is not None, "the commands' parent has ended"
        return reply


def _works(command):
    return (
        bool(shutil.which(command[0]))
        and not subprocess.run(command, capture_output=True).returncode
    )
