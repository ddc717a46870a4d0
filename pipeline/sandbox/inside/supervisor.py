"""The sandbox's first process: forks once for each job, watches the fork and reports on it.

A job is one byte that carries file descriptors, then a line of JSON. Reports are lines of JSON.
A job that `pauses` gets a report each time that it stops itself, and one more byte resumes it.
When rollmill hangs up or dies, this process exits, and the kernel ends the rest of the sandbox.
"""

# pathlib would add a third to the time that a sandbox takes to start.
# ruff: noqa: PTH208

import contextlib
import json
import os
import resource
import select
import signal
import site
import socket
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")

TICK_S = 0.05
_MB = 1 << 20
_STDERR_KEPT = 2000
_OPEN_FILES = 128
_CONTROL_FD, _HIGHEST_FD = 3, 65536
_PR_SET_DUMPABLE = 4


def main(run_job: Callable[[dict[str, Any], list[int]], None]) -> None:
    settings = json.loads(sys.argv.pop())
    os.dup2(settings["control_fd"], _CONTROL_FD)  # select() cannot watch a high number.
    os.closerange(_CONTROL_FD + 1, _HIGHEST_FD)  # bubblewrap leaves some of its own open.
    sys.path += settings["import_paths"]
    sys.set_int_max_str_digits(0)
    site.setquit()
    if settings["sandboxed"]:
        _give_up_privileges(settings["become"])
    job, fds = _Supervisor(settings).serve()
    # Only a fork gets here. It ends as any script does, waiting for threads and flushing.
    run_job(job, fds)


def _give_up_privileges(become: int | None) -> None:
    import ctypes

    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:  # noqa: PTH123
        file.write("1000")  # Short of memory, the kernel should end us and not the trainer.
    if become is not None:
        os.setgroups([])
        os.setresgid(become, become, become)
        os.setresuid(become, become, become)
    # The program can then neither read this process's memory nor borrow its socket.
    if ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0):
        raise OSError("the supervisor cannot protect itself")


class _Supervisor:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._limits, self._sandboxed = settings["limits"], settings["sandboxed"]
        self._folder = settings["folder"]
        self._control = socket.socket(fileno=_CONTROL_FD)
        self._woken, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        # A namespace's first process gets only those signals that it has a handler for.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        self._own_fds = [self._woken, wake]

    def serve(self) -> tuple[dict[str, Any], list[int]]:
        """Returns in each fork, with its job and any pipes. Never returns in the supervisor."""
        self._report(ready=True)
        while True:
            mark, fds, _, _ = socket.recv_fds(self._control, 1, 3)
            if not mark:
                os._exit(0)
            with self._control.makefile("rb") as lines:
                job = json.loads(lines.readline())
            self._enter_empty_folder()
            (out, their_out), (err, their_err) = os.pipe(), os.pipe()
            if (pid := os.fork()) == 0:
                self._become_program([fds[0], their_out, their_err], [out, err])
                return job, fds[1:]
            with contextlib.suppress(OSError):  # Both sides do it, since either may be first.
                os.setpgid(pid, pid)
            for fd in (*fds, their_out, their_err):
                os.close(fd)
            try:
                own_cpu_s: dict[str, float] = {}
                result = self._watch(pid, out, err, "pauses" in job, own_cpu_s)
                while result["is_paused"]:
                    self._report(**result)
                    if not self._control.recv(1):
                        sys.exit()
                    result = self._watch(pid, out, err, True, own_cpu_s, resumes=True)
            finally:
                self._end_all(pid)
                os.close(out)
                os.close(err)
            self._report(**result)

    def _enter_empty_folder(self) -> None:
        with contextlib.suppress(OSError, RecursionError):
            if os.listdir(self._folder):
                import shutil

                shutil.rmtree(self._folder)
        with contextlib.suppress(OSError):  # It may be there, or nothing may be writable.
            os.mkdir(self._folder)  # noqa: PTH102
        with contextlib.suppress(OSError):
            os.chdir(self._folder)

    def _become_program(self, standard_fds: list[int], unwanted_fds: list[int]) -> None:
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._control.close()
        for number, fd in enumerate(standard_fds):
            os.dup2(fd, number)
        for fd in (*standard_fds, *unwanted_fds, *self._own_fds):
            os.close(fd)
        sys.argv = ["solution.py"]
        caps = {
            resource.RLIMIT_CORE: 0,
            resource.RLIMIT_NOFILE: _OPEN_FILES,
            resource.RLIMIT_FSIZE: self._limits["disk_mb"] * _MB,
        }
        if sys.platform == "linux":
            caps[resource.RLIMIT_AS] = self._limits["memory_mb"] * _MB
        if self._sandboxed:  # Elsewhere it would count all of the user's processes.
            caps[resource.RLIMIT_NPROC] = self._limits["processes"] + 1
        for kind, cap in caps.items():
            # Each thread's stack may be added to the address space.
            most = cap * (self._limits["processes"] + 1) if kind == resource.RLIMIT_AS else cap
            if (hard := resource.getrlimit(kind)[1]) != resource.RLIM_INFINITY:
                most = min(most, hard)
            resource.setrlimit(kind, (min(cap, most), most))

    def _watch(
        self,
        pid: int,
        out: int,
        err: int,
        pauses: bool,
        own_cpu_s: dict[str, float],
        resumes: bool = False,
    ) -> dict[str, Any]:
        written = {out: bytearray(), err: bytearray()}
        open_pipes, exit_code, exceeded = [out, err], None, None
        cpu_s, is_paused = 0.0, False
        if resumes:
            cpu_s = _ResourceUsage(self._pids(pid), own_cpu_s).cpu_s
            self._signal_all(pid, signal.SIGCONT)
        next_tick, cpu_before_s = time.monotonic() + TICK_S, cpu_s
        while exceeded is None and (exit_code is None or open_pipes):
            watched = [*open_pipes, self._woken, self._control.fileno()]
            wait_s = 0 if is_paused else max(0, next_tick - time.monotonic())
            if not (ready := select.select(watched, [], [], wait_s)[0]) and is_paused:
                break
            for fd in ready:
                if fd == self._control.fileno():
                    sys.exit()
                chunk = os.read(fd, 1 << 16)
                if fd in written:
                    written[fd] += chunk
                if not chunk:
                    open_pipes.remove(fd)
            options = os.WNOHANG | os.WUNTRACED * pauses
            if exit_code is None and (changed := os.waitpid(pid, options))[0]:
                if is_paused := os.WIFSTOPPED(changed[1]):
                    self._signal_all(pid, signal.SIGSTOP)  # Nothing may run while none watches.
                else:
                    exit_code = os.waitstatus_to_exitcode(changed[1])
                    self._end_all(pid)
            if sum(map(len, written.values())) > self._limits["output_mb"] * _MB:
                exceeded = "output"
            elif time.monotonic() >= next_tick:
                usage = _ResourceUsage(self._pids(pid), own_cpu_s)
                is_idle = not usage.runnable and usage.cpu_s == cpu_s
                self._report(cpu_s=usage.cpu_s - cpu_before_s, idle=is_idle)
                next_tick, cpu_s = time.monotonic() + TICK_S, usage.cpu_s
                if usage.memory_bytes > self._limits["memory_mb"] * _MB:
                    exceeded = "memory"
                elif usage.threads > self._limits["processes"]:
                    exceeded = "process"
        return {
            "exit_code": exit_code,
            "exceeded": exceeded,
            "is_paused": is_paused and not exceeded,
            "stdout": "" if exceeded else written[out].decode(errors="replace"),
            "stderr": written[err][-_STDERR_KEPT:].decode(errors="replace"),
        }

    def _pids(self, pid: int) -> list[str]:
        if not self._sandboxed:
            return [str(pid)]
        return [name for name in os.listdir("/proc") if name.isdigit() and name != "1"]

    def _signal_all(self, pid: int, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if self._sandboxed and os.getpid() == 1:
                os.kill(-1, number)  # Every other process of this PID namespace.
            else:
                os.killpg(pid, number)

    def _end_all(self, pid: int) -> None:
        self._signal_all(pid, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()

    def _report(self, **fields: object) -> None:
        self._control.sendall(json.dumps(fields).encode() + b"\n")


class _ResourceUsage:
    """What a job's processes are using now, from /proc."""

    def __init__(self, pids: Iterable[str], own_cpu_s: dict[str, float]) -> None:
        """`own_cpu_s` is kept up to date with each process's time, and outlasts the process."""
        self.cpu_s, self.memory_bytes, self.threads, self.runnable = 0.0, 0, 0, False
        for pid in pids:
            try:
                fields = _stat(f"/proc/{pid}")
                self.cpu_s += sum(map(int, fields[11:15])) / _TICKS_PER_S
                own_cpu_s[pid] = sum(map(int, fields[11:13])) / _TICKS_PER_S
                self.threads += int(fields[17])
                self.memory_bytes += int(fields[21]) * _PAGE_BYTES
                self.runnable |= any(
                    _stat(thread.path)[0] in b"RD" for thread in os.scandir(f"/proc/{pid}/task")
                )
            except (OSError, IndexError):  # It has just ended, or this system has no /proc.
                continue
        # The time of a child that nobody waits for is added to no parent's.
        self.cpu_s = max(self.cpu_s, sum(own_cpu_s.values()))


def _stat(folder: str) -> list[bytes]:
    """The fields of proc_pid_stat(5) from the third on."""
    with open(f"{folder}/stat", "rb") as file:  # noqa: PTH123
        return file.read().rpartition(b")")[2].split()
