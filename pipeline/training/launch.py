"""Runs a training in this process, or in one worker process for each of `train.devices`.

A worker is this module, run as a script. It reads the job from a temporary folder, and appends its
events to a file there. Another file there asks it to save its updates and stop. torch is imported
only in a process that trains.
"""

import dataclasses
import json
import os
import pickle
import sys
import tempfile
import time
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from typing import Any

from rollmill.pipeline.errors import InputError, RollmillError, StoppedShortError
from rollmill.pipeline.processes import shutdown
from rollmill.pipeline.processes.child import ChildProcess
from rollmill.pipeline.training.cache import TrainerCache
from rollmill.pipeline.training.job import EventCallback, TrainingEvent, TrainingJob
from rollmill.pipeline.training.stopping import is_stop, saving_after_stop

_JOB_FILE, _EVENTS_FILE, _STOP_FILE = "job.pickle", "events.jsonl", "stop"
_POLL_S = 0.05


def launch(job: TrainingJob, report: EventCallback, logs: Path, cache: TrainerCache | None) -> None:
    """`cache` is given only if the model may stay in this process's memory afterwards."""
    with shutdown.unwound_on_sigterm():
        if job.settings.devices:
            _run_workers(job, report, logs)
            return
        from rollmill.pipeline.training.distributed import ProcessGroup
        from rollmill.pipeline.training.trainer import train

        train(job, ProcessGroup(job.settings.device), report, cache)


def _run_workers(job: TrainingJob, report: EventCallback, logs: Path) -> None:
    with ExitStack() as cleanup:
        # Private to this user, and never part of a run folder that someone hands on.
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="rollmill-")))
        (folder / _JOB_FILE).write_bytes(pickle.dumps(job))
        events, workers = _EventFile(folder / _EVENTS_FILE, report), []
        for rank in range(len(job.settings.devices)):
            worker = ChildProcess(
                f"The trainer's process {rank}",
                [sys.executable, "-P", "-m", "rollmill.pipeline.training.launch", str(folder)],
                log=logs / f"trainer-{rank}.log",
                env=_environment(job.settings.devices, rank),
                ignores_sigterm=True,
            )
            cleanup.callback(worker.stop)
            workers.append(worker)
        try:
            _wait_for(workers, events)
        except BaseException as error:
            if is_stop(error) and events.updates_have_begun:
                with saving_after_stop():
                    (folder / _STOP_FILE).touch()
                    events.is_stopping = True
                    _wait_for(workers, events)
            raise


class _EventFile:
    def __init__(self, path: Path, report: EventCallback) -> None:
        path.touch()
        self._path, self._report, self._position = path, report, 0
        self.updates_have_begun = self.is_stopping = False

    def forward(self) -> None:
        """Reports those that are new. It can be called again after an interruption."""
        with self._path.open("rb") as file:
            file.seek(self._position)
            while (line := file.readline()).endswith(b"\n"):
                self._position += len(line)
                message = json.loads(line)
                if "error" in message:
                    raise (InputError if message["is_input"] else RollmillError)(message["error"])
                event = TrainingEvent(**message)
                self.updates_have_begun |= not (event.phase or event.warning)
                # Once the budget is spent, every event says so.
                with suppress(StoppedShortError) if self.is_stopping else nullcontext():
                    self._report(event)


def _wait_for(workers: list[ChildProcess], events: _EventFile) -> None:
    while True:
        codes = [worker.exit_code() for worker in workers]
        events.forward()
        # One that was killed, as for memory, is the cause of the others' errors.
        for code, worker in sorted(zip(codes, workers, strict=True), key=lambda c: -(c[0] or 0)):
            if code:
                worker.raise_if_dead()
        if None not in codes:
            return
        time.sleep(_POLL_S)


def _environment(devices: list[str], rank: int) -> dict[str, str]:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    cores = getattr(os, "sched_getaffinity", lambda _: range(os.cpu_count() or 1))(0)
    defaults = {
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "OMP_NUM_THREADS": str(max(1, len(cores) // len(devices))),
    }
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | {
        "RANK": str(rank),
        "WORLD_SIZE": str(len(devices)),
        "LOCAL_WORLD_SIZE": str(len(devices)),
        "LOCAL_RANK": devices[rank].partition(":")[2] or str(rank),  # accelerate's choice of GPU
    }


def _worker_main(folder: Path, rank: int) -> int:
    import torch

    from rollmill.pipeline.training.distributed import DistributedProcessGroup
    from rollmill.pipeline.training.trainer import train

    def send(message: dict[str, Any]) -> None:
        with (folder / _EVENTS_FILE).open("a") as events:
            events.write(json.dumps(message) + "\n")

    def report(event: TrainingEvent) -> None:
        if rank == 0:
            send(dataclasses.asdict(event))

    job: TrainingJob = pickle.loads((folder / _JOB_FILE).read_bytes())
    devices, parallel = job.settings.devices, job.settings.parallel
    try:
        processes = DistributedProcessGroup(devices, rank, parallel, folder / "store")
        train(job, processes, report, should_stop=(folder / _STOP_FILE).exists)
    except KeyboardInterrupt:
        if not (folder / _STOP_FILE).exists():
            raise
    except RollmillError as error:
        send({"error": str(error), "is_input": isinstance(error, InputError)})
        return error.exit_code
    torch.distributed.destroy_process_group()
    return 0


if __name__ == "__main__":
    sys.exit(_worker_main(Path(sys.argv[1]), int(os.environ["RANK"])))
