"""One sandbox as rollmill sees it, and the clock of the jobs that run in it."""

import contextlib
import ctypes
import fcntl
import json
import os
import selectors
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from typing import IO, Any

from rollmill.pipeline.sandbox.inside.supervisor import TICK_S
from rollmill.pipeline.sandbox.launcher import Launcher, SandboxError

_PATIENCE_S = 120
_LONGEST_SLOWDOWN = 20
_EXIT_WAIT_S = 10
# From Linux's headers, since conda's Python is built without these and without `os.memfd_create`.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_GROW, _F_SEAL_WRITE = 1033, 4, 8
_memfd_create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)


@dataclass(frozen=True)
class JobResult:
    exit_code: int | None = None
    exceeded: str | None = None
    """Which limit, if any: `time`, `memory`, `process` or `output`."""
    stdout: str = ""
    stderr: str = ""
    is_paused: bool = False
    """A job that `pauses` has stopped itself, and waits to be resumed."""
    seconds: float = field(default=0.0, compare=False)
    """On the clock of the time limit."""


class Sandbox:
    """Runs one job at a time, each in a fresh process."""

    def __init__(self, launcher: Launcher) -> None:
        self._unread = bytearray()
        self._ready = False
        with contextlib.ExitStack() as stack:
            self.control, theirs = socket.socketpair()
            stack.enter_context(self.control).settimeout(_PATIENCE_S)
            with theirs:
                self._errors = stack.enter_context(tempfile.TemporaryFile())
                self._process = launcher.start(theirs.fileno(), self._errors, stack)
            self._resources = stack.pop_all()

    def submit(self, job: dict[str, Any], stdin: str = "", pipes: tuple[int, ...] = ()) -> None:
        while not self._ready:
            self._ready = bool(self.reports())
        with _input_file(stdin) as file:
            socket.send_fds(self.control, [b"j"], [file.fileno(), *pipes])
        self.control.sendall(json.dumps(job).encode() + b"\n")

    def resume(self) -> None:
        self.control.sendall(b"r")

    def reports(self) -> list[dict[str, Any]]:
        """Waits for some bytes, and returns the reports that they complete."""
        if not (chunk := self.control.recv(1 << 20)):
            self._errors.seek(0)
            said = self._errors.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise SandboxError(said or "the sandbox ended unexpectedly")
        self._unread += chunk
        if b"\n" not in chunk:
            return []
        *lines, self._unread = self._unread.split(b"\n")
        return [json.loads(line) for line in lines]

    def hang_up(self) -> None:
        """Makes the supervisor exit. Any thread may call it."""
        with contextlib.suppress(OSError):
            self.control.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._resources:
            self.hang_up()
            try:
                self._process.wait(_EXIT_WAIT_S)
            except subprocess.TimeoutExpired:
                self._process.kill()
                self._process.wait()


def wait_for_results(sandboxes: list[Sandbox], time_s: float) -> list[JobResult]:
    """Waits for one job in each sandbox. They share a clock, which a busy machine does not move.

    It counts their CPU time, and the time in which all of them sleep. After a timeout the
    sandboxes are of no further use.
    """
    done: dict[Sandbox, JobResult] = {}
    cpu_s, idle, slept_s = dict.fromkeys(sandboxes, 0.0), dict.fromkeys(sandboxes, False), 0.0
    give_up_at = time.monotonic() + _PATIENCE_S + _LONGEST_SLOWDOWN * time_s
    with selectors.DefaultSelector() as selector:
        for sandbox in sandboxes:
            selector.register(sandbox.control, selectors.EVENT_READ, sandbox)
        while idle:
            if slept_s + sum(cpu_s.values()) > time_s:
                late = JobResult(exceeded="time", seconds=time_s)
                return [done.get(sandbox, late) for sandbox in sandboxes]
            if (left_s := give_up_at - time.monotonic()) < 0:
                raise SandboxError("the machine is too busy to give the program its time")
            for key, _ in selector.select(left_s):
                sandbox = key.data
                for report in sandbox.reports():
                    if "idle" in report:
                        idle[sandbox] = report["idle"]
                        cpu_s[sandbox] = max(cpu_s[sandbox], report["cpu_s"])
                        slept_s += TICK_S / len(idle) * all(idle.values())
                    else:
                        done[sandbox] = JobResult(**report, seconds=slept_s + cpu_s[sandbox])
                        selector.unregister(sandbox.control)
                        del idle[sandbox]
    return [done[sandbox] for sandbox in sandboxes]


def _input_file(text: str) -> IO[bytes]:
    """A file and not a pipe, since contest programs ask for the size of their input."""
    file: IO[bytes]
    create_sealable = _memfd_create if sys.platform == "linux" else None
    if create_sealable:
        if (number := create_sealable(b"stdin", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)) < 0:
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
        file = os.fdopen(number, "r+b")
    else:
        file = tempfile.TemporaryFile()  # noqa: SIM115
    file.write(text.encode(errors="replace"))
    file.flush()
    file.seek(0)
    if create_sealable:
        fcntl.fcntl(file, _F_ADD_SEALS, _F_SEAL_WRITE | _F_SEAL_GROW)
    return file
