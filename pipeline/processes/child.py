"""Processes and local HTTP servers that we start and always stop, with their output in a log."""

import http.client
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.processes import watchdog
from rollmill.pipeline.processes.forks import not_inherited_by_forks

HOST = "127.0.0.1"

# A socket's path may have 103 bytes, which must leave room for our folder and a UUID in it.
_MAX_TEMP_PATH_BYTES = 48
_HEALTH_TIMEOUT_S = 5
_TAIL_LINES = 25


class ChildProcess:
    """Runs under the watchdog, which ends it when `stop` is called or this process dies."""

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        *,
        log: Path,
        env: Mapping[str, str],
        scratch: Path | None = None,
        ignores_sigterm: bool = False,
    ) -> None:
        """The folder `scratch` is removed when the process ends, even if we were killed.

        Slurm and systemd send SIGTERM to all of a job's processes. One that `ignores_sigterm`
        lives on until we stop it.
        """
        self._name, self._log = name, log
        options = [str(scratch or ""), "ignore-sigterm" * ignores_sigterm]
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as output:
            self._log_start = output.tell()
            self._process = subprocess.Popen(
                [sys.executable, "-I", watchdog.__file__, *options, *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                env={**os.environ, **env},
                start_new_session=True,  # Ctrl-C is for us, who then stop it in good order
            )
        assert self._process.stdin is not None
        self._watchdog_pipe = not_inherited_by_forks(self._process.stdin)

    def exit_code(self) -> int | None:
        return self._process.poll()

    def raise_if_dead(self) -> None:
        if (code := self.exit_code()) is not None:
            raise self._failure(f"ended with exit code {code}")

    def stop(self) -> None:
        self._watchdog_pipe.close()
        self._process.wait()

    def _failure(self, what: str) -> RollmillError:
        with self._log.open("rb") as log:
            log.seek(max(self._log_start, self._log.stat().st_size - 16_000))
            lines = log.read().decode(errors="replace").splitlines()[-_TAIL_LINES:]
        tail = "".join(f"\n  | {line}" for line in lines)
        return RollmillError(f"{self._name} {what}. The end of its log, {self._log}:{tail}")


class _HttpServer(ChildProcess):
    url: str
    _family: socket.AddressFamily
    _address: str | tuple[str, int]

    def wait_until_ready(self, health_path: str, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while not self._is_healthy(health_path):
            self.raise_if_dead()
            if time.monotonic() > deadline:
                raise self._failure(f"was not ready after {timeout_s:g} s")
            time.sleep(0.2)

    def _is_healthy(self, path: str) -> bool:
        connection = http.client.HTTPConnection(HOST)
        connection.sock = sock = socket.socket(self._family)
        try:
            sock.settimeout(_HEALTH_TIMEOUT_S)
            sock.connect(self._address)
            connection.request("GET", path)
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False
        finally:
            connection.close()


class LocalServer(_HttpServer):
    """On a loopback port, which every user of the machine can reach."""

    def __init__(
        self,
        name: str,
        command_for_port: Callable[[int], list[str]],
        *,
        log: Path,
        env: Mapping[str, str],
    ) -> None:
        with socket.socket() as probe:
            probe.bind((HOST, 0))
            port = probe.getsockname()[1]
        self._family, self._address = socket.AF_INET, (HOST, port)
        self.url = f"http://{HOST}:{port}"
        super().__init__(name, command_for_port(port), log=log, env=env)


class PrivateServer(_HttpServer):
    """On a Unix socket, in a folder that only our user can enter and that ends with the server."""

    def __init__(
        self,
        name: str,
        command_for_socket: Callable[[Path], list[str]],
        *,
        log: Path,
        env: Callable[[Path], Mapping[str, str]],
    ) -> None:
        """`env` is given that folder."""
        # Not in the run folder: its path may be long, and network file systems hold no sockets.
        is_short = len(os.fsencode(tempfile.gettempdir())) <= _MAX_TEMP_PATH_BYTES
        folder = Path(tempfile.mkdtemp(prefix="rollmill-", dir=None if is_short else "/tmp"))
        path = folder / "http.sock"
        self._family, self._address, self.url = socket.AF_UNIX, str(path), f"unix:{path}"
        super().__init__(name, command_for_socket(path), log=log, env=env(folder), scratch=folder)
