"""A process that we start and always stop, with its output in a log."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.processes import watchdog
from rollmill.pipeline.processes.forks import not_inherited_by_forks

_TAIL_LINES = 25


class Child:
    def __init__(
        self,
        name: str,
        command: Sequence[str],
        *,
        log: Path,
        env: Mapping[str, str],
        scratch: Path | None = None,
    ) -> None:
        """The folder `scratch` is removed when the process ends, even if we were killed."""
        self._name, self._log = name, log
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as output:
            self._log_start = output.tell()
            self._process = subprocess.Popen(
                [sys.executable, "-I", watchdog.__file__, scratch or "", *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                env={**os.environ, **env},
                start_new_session=True,  # Ctrl-C is for us, who then stop it in good order
            )
        assert self._process.stdin is not None
        self._lifeline = not_inherited_by_forks(self._process.stdin)

    def exit_code(self) -> int | None:
        return self._process.poll()

    def raise_if_dead(self) -> None:
        if (code := self.exit_code()) is not None:
            raise self._failure(f"ended with exit code {code}")

    def stop(self) -> None:
        self._lifeline.close()
        self._process.wait()

    def _failure(self, what: str) -> RollmillError:
        with self._log.open("rb") as log:
            log.seek(max(self._log_start, self._log.stat().st_size - 16_000))
            lines = log.read().decode(errors="replace").splitlines()[-_TAIL_LINES:]
        tail = "".join(f"\n  | {line}" for line in lines)
        return RollmillError(f"{self._name} {what}. The end of its log, {self._log}:{tail}")
