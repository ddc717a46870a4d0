"""HTTP servers on this machine that we start, wait for and always stop."""

import http.client
import os
import socket
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from rollmill.pipeline.processes.child import Child

HOST = "127.0.0.1"

# A socket's path may have 103 bytes, which must leave room for our folder and a UUID in it.
_LONGEST_TEMP_PATH = 48
_ANSWER_TIMEOUT_S = 5


class _HttpChild(Child):
    url: str
    _family: socket.AddressFamily
    _address: str | tuple[str, int]

    def wait_until_ready(self, health_path: str, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while not self._answers(health_path):
            self.raise_if_dead()
            if time.monotonic() > deadline:
                raise self._failure(f"was not ready after {timeout_s:g} s")
            time.sleep(0.2)

    def _answers(self, path: str) -> bool:
        connection = http.client.HTTPConnection(HOST)
        connection.sock = own = socket.socket(self._family)
        try:
            own.settimeout(_ANSWER_TIMEOUT_S)
            own.connect(self._address)
            connection.request("GET", path)
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False
        finally:
            connection.close()


class LocalServer(_HttpChild):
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


class PrivateServer(_HttpChild):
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
        is_short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_PATH
        folder = Path(tempfile.mkdtemp(prefix="rollmill-", dir=None if is_short else "/tmp"))
        path = folder / "http.sock"
        self._family, self._address, self.url = socket.AF_UNIX, str(path), f"unix:{path}"
        super().__init__(name, command_for_socket(path), log=log, env=env(folder), scratch=folder)
