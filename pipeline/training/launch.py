"""Runs a training in this process, or in one process for each of `train.devices`."""

import json
import os
import pickle
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.processes.child import Child
from rollmill.pipeline.training.job import Reporter, TrainingEvent, TrainingJob

JOB_FILE, REPORTS_FILE = "job.pickle", "reports.jsonl"
_POLL_S = 0.05


def launch(job: TrainingJob, report: Reporter, logs: Path) -> None:
    if job.settings.devices:
        _in_workers(job, report, logs)
        return
    from rollmill.pipeline.training.team import Team
    from rollmill.pipeline.training.trainer import train

    train(job, Team(job.settings.device), report)


def _in_workers(job: TrainingJob, report: Reporter, logs: Path) -> None:
    with ExitStack() as cleanup:
        # Private to this user, and never part of a run folder that someone hands on.
        meeting = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="rollmill-")))
        (meeting / JOB_FILE).write_bytes(pickle.dumps(job))
        reports = cleanup.enter_context((meeting / REPORTS_FILE).open("a+b"))
        workers = []
        for rank in range(len(job.settings.devices)):
            worker = Child(
                f"The trainer's process {rank}",
                [sys.executable, "-P", "-m", "rollmill.pipeline.training.worker", str(meeting)],
                log=logs / f"trainer-{rank}.log",
                env=_environment(job.settings.devices, rank),
            )
            cleanup.callback(worker.stop)
            workers.append(worker)
        while True:
            codes = [worker.exit_code() for worker in workers]
            _pass_on(reports, report)
            # One that was killed, as for memory, is the cause of the others' errors.
            for code, worker in sorted(
                zip(codes, workers, strict=True), key=lambda c: -(c[0] or 0)
            ):
                if code:
                    worker.raise_if_dead()
            if None not in codes:
                return
            time.sleep(_POLL_S)


def _pass_on(reports: IO[bytes], report: Reporter) -> None:
    while (line := reports.readline()).endswith(b"\n"):
        said = json.loads(line)
        if "error" in said:
            raise (InputError if said["is_input"] else RollmillError)(said["error"])
        report(TrainingEvent(**said))
    reports.seek(-len(line), os.SEEK_CUR)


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
        "LOCAL_RANK": devices[rank].partition(":")[2] or str(rank),  # accelerate's choice of card
    }
