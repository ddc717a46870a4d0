"""Runs a training in this process, or in one worker process for each of `train.devices`.

torch is imported only in a process that trains.
"""

import json
import pickle
import time
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from rollmill.pipeline.errors import InputError, RollmillError, StoppedShortError
from rollmill.pipeline.models.gpus import Gpu
from rollmill.pipeline.processes import shutdown
from rollmill.pipeline.training.cache import TrainerCache
from rollmill.pipeline.training.job import EventCallback, TrainingEvent, TrainingJob
from rollmill.pipeline.training.stopping import is_stop, saving_after_stop
from rollmill.pipeline.training.workers import POLL_S, NodeNews, NodePlace, NodeWorkers


def launch(
    job: TrainingJob, report: EventCallback, workers: "TrainerWorkers", cache: TrainerCache | None
) -> None:
    """`cache` is given only if the trainer may keep its memory, and its workers, afterwards."""
    with shutdown.unwound_on_sigterm():
        if job.settings.devices:
            workers.run(job, report, may_stay=cache is not None)
            return
        from rollmill.pipeline.training.distributed import ProcessGroup
        from rollmill.pipeline.training.trainer import train

        train(job, ProcessGroup(job.settings.device), report, cache)


class TrainerWorkers:
    """Those of this machine. They start with the first training that needs them."""

    remote_gpu: Gpu | None = None
    """The smallest, where they are on other machines."""

    def __init__(self, logs: Path) -> None:
        self._logs = logs
        self._local: NodeWorkers | None = None
        self._positions: list[int] = []

    def run(self, job: TrainingJob, report: EventCallback, *, may_stay: bool) -> None:
        self._report, self._running = report, job.settings.process_count
        self._updates_have_begun = self._is_stopping = has_ended = False
        try:
            if not self._positions:
                self._positions = [0] * (job.settings.nodes or 1)
                self._open()
            self._submit(job)
            self._wait()
            has_ended = True
        except BaseException as error:
            if is_stop(error) and self._updates_have_begun:
                with saving_after_stop():
                    self._is_stopping = True
                    self._call("ask_to_stop")
                    self._wait()
            raise
        finally:
            if not (has_ended and may_stay):
                self._end_processes()

    def close(self) -> None:
        self._end_processes()

    def _open(self) -> None:
        self._local = NodeWorkers(self._logs, NodePlace())

    def _call(self, method: str, *arguments: object) -> list[Any]:
        """Of each machine's `NodeWorkers`."""
        return [getattr(self._local, method)(*arguments)] if self._local else []

    def _submit(self, job: TrainingJob) -> None:
        self._call("submit", pickle.dumps(job), job.settings.devices)

    def _end_processes(self) -> None:
        if self._positions:
            self._positions = []
            self._call("close")

    def _wait(self) -> None:
        """It can be called again after an interruption."""
        while True:
            failed = self._read_news()
            if not self._running:
                return
            if failed.exit_code:
                # The cause may be on a machine that had answered a moment before.
                raise RollmillError(self._read_news().failure)
            time.sleep(POLL_S)

    def _read_news(self) -> NodeNews:
        """Returns that of the machine with the worst failure."""
        found: list[NodeNews] = self._call("news", self._positions)
        for number, news in enumerate(found):
            for line in news.lines:
                self._positions[number] += len(line)
                self._handle(json.loads(line))
        return max(found, key=lambda news: news.exit_code)

    def _handle(self, message: dict[str, Any]) -> None:
        if "error" in message:
            raise (InputError if message["is_input"] else RollmillError)(message["error"])
        if "ended" in message:
            self._running -= 1
        elif "meet_at" in message:
            self._call("meet_at", *message["meet_at"])
        else:
            event = TrainingEvent(**message)
            self._updates_have_begun |= not (event.phase or event.warning)
            # Once the budget is spent, every event says so.
            with suppress(StoppedShortError) if self._is_stopping else nullcontext():
                self._report(event)
