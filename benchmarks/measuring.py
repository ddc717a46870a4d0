"""Runs a command, and gives its seconds and peak memory."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROLLMILL = str(Path(sys.executable).with_name("rollmill"))


class Cost(NamedTuple):
    seconds: float
    peak_mib: float
    output: str


def measure(*command: object, **options: object) -> Cost:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        # A child's peak starts at its parent's size, so callers keep themselves small.
        started = time.monotonic()
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=errors, **options)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.monotonic() - started, os.waitstatus_to_exitcode(status)
        output.seek(0), errors.seek(0)
        if process.returncode:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{errors.read()[-3000:]}")
        return Cost(seconds, usage.ru_maxrss / 1024, output.read())
