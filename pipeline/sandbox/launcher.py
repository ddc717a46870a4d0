"""Starts a supervisor: under bubblewrap, or bare for a user who has opted out."""

import inspect
import json
import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import IO, Any

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe.section import Limits
from rollmill.pipeline.sandbox.mounts import (
    PACKAGES_INSIDE,
    interpreter,
    package_paths,
    python_mounts,
)
from rollmill.pipeline.sandbox.seccomp import seccomp_filter

CPUS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_INSIDE = Path(__file__).resolve().with_name("inside")
_MOUNTED_IN = "/runner"
_START = (
    "import sys; sys.path[:0] = sys.argv[1:3]; from inside.supervisor import main; "
    "from {runner} import run_job; del sys.path[:2]; main(run_job)"
)
_NOBODY = 65534
_ENVIRONMENT = {
    "LANG": "C.UTF-8",
    "PYTHONUTF8": "1",
    "PYTHONHASHSEED": "0",  # A result must not depend on the order of a set.
    # Each further arena or thread would reserve address space.
    "MALLOC_ARENA_MAX": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
}


class SandboxError(Exception):
    """The sandbox failed, which says nothing about the program."""


@dataclass(frozen=True)
class Launcher:
    runner: ModuleType
    """Its `run_job(job, pipes)` is called in a new process for each job.

    Its package is mounted in the sandbox, and may import only the standard library and itself.
    """
    limits: Limits
    packages: tuple[str, ...] = ()
    sandboxed: bool = True

    def start(
        self, control_fd: int, errors: IO[bytes], at_end: ExitStack
    ) -> subprocess.Popen[bytes]:
        settings = {
            "limits": self.limits.model_dump(),
            "sandboxed": self.sandboxed,
            "control_fd": control_fd,
        }
        if self.sandboxed:
            return self._start_sandboxed(settings, control_fd, errors)
        folder = at_end.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        settings["folder"] = f"{folder}/work"
        settings["import_paths"] = [str(package_paths(name)[0].parent) for name in self.packages]
        return _spawn(self._python(settings), [control_fd], errors)

    def refusal(self, who_needs: str, problem: str) -> InputError:
        if not self.sandboxed:
            return InputError(f"No program can run here: {problem}.")
        return InputError(
            f"{who_needs} a sandbox, and none works here: {problem.rstrip('.')}. Install "
            "bubblewrap (Linux only: `apt install bubblewrap` or `dnf install bubblewrap`); it "
            "needs user namespaces, which a container may forbid. Or pass "
            "--run-code-without-sandbox, which lets the model's programs use your files and "
            "network."
        )

    def _start_sandboxed(
        self, settings: dict[str, Any], control_fd: int, errors: IO[bytes]
    ) -> subprocess.Popen[bytes]:
        if (bwrap := shutil.which("bwrap")) is None:
            raise SandboxError("bubblewrap (bwrap) is not installed")
        become = _NOBODY if _can_become_nobody() else None
        settings |= {"become": become, "folder": "/tmp/work", "import_paths": [PACKAGES_INSIDE]}
        command, fds = [bwrap, *self._isolation(bwrap)], [control_fd]
        with ExitStack() as pipes:
            if rules := seccomp_filter():
                theirs, ours = _pipe(pipes)
                ours.write(rules)
                ours.close()
                fds.append(theirs.fileno())
                command += ["--seccomp", str(theirs.fileno())]
            if become is None:
                return _spawn([*command, *self._python(settings)], fds, errors)
            # The kernel exempts root from the process limit, and bubblewrap maps only the
            # caller's own id. So it waits while we map the others, and the supervisor changes id.
            (info, their_info), (their_wait, go_on) = _pipe(pipes), _pipe(pipes)
            fds += [their_info.fileno(), their_wait.fileno()]
            command += ["--info-fd", str(fds[-2]), "--userns-block-fd", str(fds[-1])]
            command += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
            process = _spawn([*command, *self._python(settings)], fds, errors)
            their_info.close()
            try:
                if described := info.read():  # If not, bubblewrap has failed, and will say why.
                    _map_ids(json.loads(described)["child-pid"])
                    go_on.write(b"1")
            except OSError:
                go_on.close()
                process.wait()
                raise
            return process

    def _isolation(self, bwrap: str) -> list[str]:
        arguments = ["--unshare-all", "--unshare-user", "--as-pid-1", "--die-with-parent"]
        arguments += ["--new-session", "--cap-drop", "ALL", "--hostname", "sandbox"]
        arguments += ["--proc", "/proc", "--dev", "/dev", "--dir", "/tmp"]
        if _can_limit_folders(bwrap):  # If not, nothing is writable.
            size = str(self.limits.disk_mb << 20)
            for folder in ("/tmp", "/dev/shm"):
                arguments += ["--perms", "1777", "--size", size, "--tmpfs", folder]
        mounts = list(python_mounts(self.packages))
        for package in sorted(set(self._own_packages())):
            mounts += ["--ro-bind", str(package), f"{_MOUNTED_IN}/{package.name}"]
        arguments += [*_open_parents(mounts), *mounts]
        return [*arguments, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp"]

    def _own_packages(self) -> tuple[Path, Path]:
        return _INSIDE, Path(inspect.getfile(self.runner)).resolve().parent

    def _python(self, settings: dict[str, Any]) -> list[str]:
        folders = [_MOUNTED_IN if self.sandboxed else str(p.parent) for p in self._own_packages()]
        start = _START.format(runner=".".join(self.runner.__name__.split(".")[-2:]))
        return [str(interpreter()), "-SBP", "-c", start, *folders, json.dumps(settings)]


def _open_parents(mounts: list[str]) -> list[str]:
    """bubblewrap would make the folders above a mount readable by their owner alone."""
    targets = [mounts[at + 2] for at, word in enumerate(mounts) if word.startswith("--ro-bind")]
    parents = {str(parent) for target in targets for parent in Path(target).parents[:-1]}
    return [word for parent in sorted(parents) for word in ("--dir", parent)]


def _spawn(command: list[str], fds: list[int], errors: IO[bytes]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=errors,
        stderr=errors,
        pass_fds=fds,
        env=_ENVIRONMENT,
        cwd="/",
        start_new_session=True,
    )


def _pipe(stack: ExitStack) -> tuple[IO[bytes], IO[bytes]]:
    reading, writing = os.pipe()
    return (
        stack.enter_context(os.fdopen(reading, "rb", buffering=0)),
        stack.enter_context(os.fdopen(writing, "wb", buffering=0)),
    )


@cache
def _can_limit_folders(bwrap: str) -> bool:
    return b"--size" in subprocess.run([bwrap, "--help"], capture_output=True, check=False).stdout


def _own_ids(kind: str) -> list[range]:
    rows = (line.split() for line in Path(f"/proc/self/{kind}_map").read_text().splitlines())
    return [range(int(first), int(first) + int(count)) for first, _, count in rows]


def _can_become_nobody() -> bool:
    return os.getuid() == 0 and all(
        any(_NOBODY in ids for ids in _own_ids(kind)) for kind in ("uid", "gid")
    )


def _map_ids(pid: int) -> None:
    for kind in ("uid", "gid"):
        rows = (f"{ids.start} {ids.start} {len(ids)}\n" for ids in _own_ids(kind))
        Path(f"/proc/{pid}/{kind}_map").write_text("".join(rows))
