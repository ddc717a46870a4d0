"""An HTTP server on loopback that we start, wait for and always stop."""

import http.client
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.processes import watchdog

HOST = "127.0.0.1"
_TAIL_LINES = 25


class LocalServer:
    def __init__(
        self,
        name: str,
        command_for_port: Callable[[int], list[str]],
        *,
        log: Path,
        env: Mapping[str, str],
    ) -> None:
        self._name, self._log = name, log
        with socket.socket() as probe:
            probe.bind((HOST, 0))
            self._port = probe.getsockname()[1]
        self.url = f"http://{HOST}:{self._port}"
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as output:
            self._log_start = output.tell()
            self._process = subprocess.Popen(
                [sys.executable, "-I", watchdog.__file__, *command_for_port(self._port)],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                env={**os.environ, **env},
                start_new_session=True,  # Ctrl-C is for us, who then stop it in good order
            )

    def wait_until_ready(self, health_path: str, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while not self._answers(health_path):
            self.raise_if_dead()
            if time.monotonic() > deadline:
                raise self._failure(f"was not ready after {timeout_s:g} s")
            time.sleep(0.2)

    def raise_if_dead(self) -> None:
        if (code := self._process.poll()) is not None:
            raise self._failure(f"ended with exit code {code}")

    def stop(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()
        self._process.wait()

    def _answers(self, path: str) -> bool:
        connection = http.client.HTTPConnection(HOST, self._port, timeout=5)
        try:
            connection.request("GET", path)
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False
        finally:
            connection.close()

    def _failure(self, what: str) -> RollmillError:
        with self._log.open("rb") as log:
            log.seek(max(self._log_start, self._log.stat().st_size - 16_000))
            lines = log.read().decode(errors="replace").splitlines()[-_TAIL_LINES:]
        tail = "".join(f"\n  | {line}" for line in lines)
        return RollmillError(f"{self._name} {what}. The end of its log, {self._log}:{tail}")
