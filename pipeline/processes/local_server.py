"""An HTTP server on loopback that we start, wait for and always stop."""

import http.client
import socket
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from rollmill.pipeline.processes.child import Child

HOST = "127.0.0.1"


class LocalServer(Child):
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
            self._port = probe.getsockname()[1]
        self.url = f"http://{HOST}:{self._port}"
        super().__init__(name, command_for_port(self._port), log=log, env=env)

    def wait_until_ready(self, health_path: str, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while not self._answers(health_path):
            self.raise_if_dead()
            if time.monotonic() > deadline:
                raise self._failure(f"was not ready after {timeout_s:g} s")
            time.sleep(0.2)

    def _answers(self, path: str) -> bool:
        connection = http.client.HTTPConnection(HOST, self._port, timeout=5)
        try:
            connection.request("GET", path)
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False
        finally:
            connection.close()
