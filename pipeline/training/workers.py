"""The trainer's worker processes on one machine, which can make one policy after another.

A worker is this module, run as a script. It reads its jobs from a temporary folder, and appends its
messages to a file there. Another file there asks it to save its updates and stop. torch is imported
only in a worker.
"""

import dataclasses
import itertools
import json
import os
import pickle
import socket
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.processes.child import ChildProcess
from rollmill.pipeline.recipe.training import TrainSettings
from rollmill.pipeline.training.cache import TrainerCache
from rollmill.pipeline.training.job import TrainingEvent, TrainingJob

if TYPE_CHECKING:
    from torch.distributed import Store  # type: ignore[attr-defined]

POLL_S = 0.05
_MESSAGES_FILE, _STOP_FILE, _MEETING_FILE = "messages.jsonl", "stop", "meeting"
_ADDRESS = "ROLLMILL_NODE_ADDRESS"


@dataclass(frozen=True)
class NodePlace:
    """A machine's place among those that train. The default is that of the only one."""

    number: int = 0
    address: str = ""
    interface: str = "lo0" if sys.platform == "darwin" else "lo"

    @property
    def words(self) -> str:
        return f" on {self.address}" * bool(self.address)


class NodeNews(NamedTuple):
    lines: list[bytes]
    exit_code: int
    failure: str
    """Of the worker with the highest exit code, if any has ended."""


class NodeWorkers:
    def __init__(self, logs: Path, place: NodePlace) -> None:
        self._logs, self._place = logs, place
        self._workers: list[ChildProcess] = []
        # Private to this user, and never part of a run folder that someone hands on.
        self._temporary = tempfile.TemporaryDirectory(prefix="rollmill-")
        self._folder, self._jobs = Path(self._temporary.name), itertools.count()
        (self._folder / _MESSAGES_FILE).touch()

    def submit(self, job: bytes, devices: Sequence[str]) -> None:
        """The first job starts the workers."""
        self._write(f"job-{next(self._jobs)}", job)
        for index in range(len(self._workers), len(devices)):
            rank = self._place.number * len(devices) + index
            worker = ChildProcess(
                f"The trainer's process {rank}{self._place.words}",
                [sys.executable, "-P", "-m", __name__, str(self._folder)],
                log=self._logs / f"trainer-{rank}.log",
                env=self._environment(rank, len(devices)),
                ignores_sigterm=True,
            )
            self._workers.append(worker)

    def news(self, positions: Sequence[int]) -> NodeNews:
        """`positions` has, for each machine, the bytes of its lines that have been read."""
        # One that was killed, as for memory, is the cause of the others' errors.
        code, worker = max(((own.exit_code() or 0, own) for own in self._workers), key=_severity)
        with (self._folder / _MESSAGES_FILE).open("rb") as file:
            file.seek(positions[self._place.number])
            lines = [line for line in file if line.endswith(b"\n")]
        try:
            if code:
                worker.raise_if_dead()
        except RollmillError as error:
            return NodeNews(lines, abs(code), str(error))
        return NodeNews(lines, 0, "")

    def meet_at(self, address: str, port: int) -> None:
        self._write(_MEETING_FILE, json.dumps([address, port]).encode())

    def ask_to_stop(self) -> None:
        (self._folder / _STOP_FILE).touch()

    def close(self) -> None:
        with self._temporary, ThreadPoolExecutor() as threads:  # each takes seconds to free a GPU
            list(threads.map(lambda worker: worker.stop(), self._workers))

    def _write(self, name: str, content: bytes) -> None:
        (draft := self._folder / "draft").write_bytes(content)
        draft.rename(self._folder / name)

    def _environment(self, rank: int, count: int) -> dict[str, str]:
        cores = getattr(os, "sched_getaffinity", lambda _: range(os.cpu_count() or 1))(0)
        defaults = {
            "GLOO_SOCKET_IFNAME": self._place.interface,
            "NCCL_SOCKET_IFNAME": self._place.interface,
            "OMP_NUM_THREADS": str(max(1, len(cores) // count)),
        }
        own = {"RANK": str(rank), _ADDRESS: self._place.address}
        return {name: os.environ.get(name, value) for name, value in defaults.items()} | own


def _severity(ended: tuple[int, ChildProcess]) -> int:
    return abs(ended[0])


def _send(folder: Path, message: dict[str, Any]) -> None:
    with (folder / _MESSAGES_FILE).open("a") as messages:
        messages.write(json.dumps(message) + "\n")


def _when_written(path: Path) -> bytes:
    while not path.exists():
        time.sleep(POLL_S)
    return path.read_bytes()


def _rendezvous(folder: Path, rank: int, settings: TrainSettings, address: str) -> "Store":
    """torch's own would listen on every interface."""
    from torch.distributed import FileStore, TCPStore  # type: ignore[attr-defined]

    count = settings.process_count
    if not address or settings.nodes == 1:
        return FileStore(str(folder / "store"), count)
    if rank:
        host, port = json.loads(_when_written(folder / _MEETING_FILE))
        return TCPStore(host, port, count)
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family)
    port = listener.getsockname()[1]
    store = TCPStore(
        address, port, count, True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    _send(folder, {"meet_at": [address, port]})
    return store


def _worker_main(folder: Path, rank: int, address: str) -> int:
    from rollmill.pipeline.training.distributed import DistributedProcessGroup
    from rollmill.pipeline.training.trainer import train

    def report(event: TrainingEvent) -> None:
        if rank == 0:
            _send(folder, dataclasses.asdict(event))

    processes, cache = None, TrainerCache()
    for number in itertools.count():
        job: TrainingJob = pickle.loads(_when_written(folder / f"job-{number}"))
        try:
            if processes is None:
                store = _rendezvous(folder, rank, job.settings, address)
                processes = DistributedProcessGroup(job.settings, rank, store, folder)
            train(job, processes, report, cache, should_stop=(folder / _STOP_FILE).exists)
        except KeyboardInterrupt:
            if not (folder / _STOP_FILE).exists():
                raise
        except RollmillError as error:
            where = f"On {address}: " * bool(address)
            _send(folder, {"error": f"{where}{error}", "is_input": isinstance(error, InputError)})
            return error.exit_code
        _send(folder, {"ended": rank})
    return 0


if __name__ == "__main__":
    sys.exit(_worker_main(Path(sys.argv[1]), int(os.environ["RANK"]), os.environ[_ADDRESS]))
