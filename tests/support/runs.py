"""Reads run folders as a user would, and runs commands in processes of their own."""

import hashlib
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pyarrow.parquet as pq

from rollmill.pipeline.store.journal import read_frames

ROLLMILL = str(Path(sys.executable).with_name("rollmill"))
SHORT = ("letter-counting", "--small", "--level", 1)  # one letter, and only the answer
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def read(run, table="rollouts"):
    files = sorted(Path(run, table).rglob("*.parquet"))
    return [row for file in files for row in pq.read_table(file).to_pylist()]


def journalled_segments(run):
    """How many the journal holds, of replies that are under way."""
    notes = {}
    for path in sorted(Path(run, "journal").glob("*.journal")):
        with suppress(FileNotFoundError):  # it was sealed this moment
            for frame in read_frames(path):
                notes |= frame.held.encoded
    return sum("/at/" in key for key, note in notes.items() if note)


def groups_of(rows):
    groups = {}
    for row in rows:
        groups.setdefault(row["group_id"], []).append(row)
    return sorted(groups.values(), key=lambda group: group[0]["group_seq"])


def snapshot(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def start(*arguments, **options):
    if arguments[0] in ("run", "generate", "evaluate"):
        arguments = (arguments[0], "--seed=0", *arguments[1:])
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([ROLLMILL, *map(str, arguments)], **(pipes | options))


def finish(process, timeout_s=300):
    try:
        output, errors = process.communicate(timeout=timeout_s)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output


def stop_once_busy(process, has_begun):
    """Sends SIGTERM a moment into the work. Gives the exit code and the rest of stderr."""
    try:
        assert has_begun()
        time.sleep(0.3)
        process.terminate()
        errors = process.communicate(timeout=120)[1]
    finally:
        process.kill()
    return process.returncode, errors.strip()


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while True:
        cpu_before = time.thread_time()
        if result := condition():
            return result
        assert time.monotonic() < deadline, "the condition never held"
        # A costly condition would take the CPU from the command that it waits for.
        time.sleep(min(0.5, 0.05 + 4 * (time.thread_time() - cpu_before)))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
