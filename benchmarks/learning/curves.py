"""An arm's result on one seed, as it is stored, and the clock that both trainers go by."""

import fcntl
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from pydantic import BaseModel

from rollmill.pipeline.durable import publish

log = logging.getLogger(__name__)

Scores = list[float]
"""One for each held-out task."""


class Seconds(BaseModel):
    wall: float = 0
    cpu: float = 0

    def __add__(self, other: "Seconds") -> "Seconds":
        return Seconds(wall=self.wall + other.wall, cpu=self.cpu + other.cpu)

    def __sub__(self, other: "Seconds") -> "Seconds":
        return Seconds(wall=self.wall - other.wall, cpu=self.cpu - other.cpu)


class Point(BaseModel):
    """The state after so many rounds. Rollouts, updates and seconds are totals so far."""

    round: int = 0
    rollouts: int = 0
    updates: int = 0
    seconds: Seconds = Seconds()
    policy: str | None = None
    """Its folder, within the job's. None while nothing has been learnt."""
    pass_rate: float | None = None
    """Of this round's own rollouts."""
    accuracy: float | None = None
    interval: tuple[float, float] | None = None
    scores: Scores = []


class HeldOut(BaseModel):
    name: str
    """The same for two results whose scores can be paired."""
    prompts: list[int]
    """For each task, the number of its prompt. Games with different secrets share one."""
    baseline: str
    baseline_scores: Scores


class Curve(BaseModel):
    task: str
    arm: str
    seed: int
    settings: dict[str, Any]
    start_up: Seconds
    """From the start of the process until the model is loaded and sampling can begin."""
    figures: dict[str, float]
    held_out: HeldOut
    points: list[Point]

    @property
    def evaluated(self) -> list[Point]:
        return [point for point in self.points if point.scores]

    def write(self, path: Path) -> None:
        draft = path.with_suffix(".draft")
        draft.write_text(self.model_dump_json(exclude_defaults=True) + "\n", encoding="utf-8")
        publish(draft, path)


def read_curve(path: Path) -> Curve | None:
    return Curve.model_validate_json(path.read_bytes()) if path.exists() else None


@contextmanager
def exclusively(folder: Path) -> Iterator[None]:
    """Waits while another process makes the result that goes in this folder."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name(f".{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


class Recorder:
    """Times a training, and collects its points."""

    def __init__(self, launched_at: float) -> None:
        """`launched_at` is the `time.time()` at which this process was started."""
        self._zero = Seconds(wall=time.monotonic() - (time.time() - launched_at))
        self.start_up = Seconds()
        self.points = [Point()]
        self.figures: dict[str, float] = {}

    def end_start_up(self) -> None:
        self.start_up = _now() - self._zero
        self._zero += self.start_up

    @contextmanager
    def new_point(self, number: int) -> Iterator[Point]:
        """The clock stands still while the caller fills it in."""
        stopped = _now()
        yield (point := Point(round=number, seconds=stopped - self._zero))
        self.points.append(point)
        rate = "" if point.pass_rate is None else f", pass rate {point.pass_rate:.1%}"
        wall, cpu = point.seconds.wall, point.seconds.cpu
        log.info(
            f"round {number}: {point.rollouts:,} rollouts, {wall:.0f} s, {cpu:.0f} CPU s{rate}"
        )
        self._zero += _now() - stopped


def _now() -> Seconds:
    """With the CPU time of worker processes, such as a verifier's."""
    process = psutil.Process()
    ended = process.cpu_times()
    cpu = time.process_time() + ended.children_user + ended.children_system
    for child in process.children(recursive=True):
        with suppress(psutil.Error):
            cpu += sum(child.cpu_times()[:4])
    return Seconds(wall=time.monotonic(), cpu=cpu)
