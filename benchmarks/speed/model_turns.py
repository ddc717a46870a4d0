"""Two processes load a model each, and then take turns to do one step of the same work."""

import dataclasses
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

from speed.model_work import Work

Figures = dict[str, float]

_MARK = "turn: "


def side_by_side(work: Work, warm_ups: int = 0) -> tuple[Figures, Figures]:
    """Our figures and the peer's: the medians of the steps, and the peak of memory."""
    with ExitStack() as cleanup:
        sides = [_Side(name, work, cleanup) for name in ("our_steps", "peer_steps")]
        for side in sides:
            side.listen()
        turns = [[side.step() for side in sides] for _ in range(work.steps)]
    for ours, theirs in turns:
        same = ["threads", "rollouts", "prompt_token_sum", *["reply_tokens"] * work.fills_limit]
        if any(ours[name] != theirs[name] for name in same) or ours["rollouts"] != work.rollouts:
            raise RuntimeError(f"The two sides did different work: {ours} and {theirs}")
    ours, theirs = map(_summary, zip(*turns[warm_ups:], strict=True))
    return ours, theirs


def _summary(steps: tuple[Figures, ...]) -> Figures:
    medians = {name: statistics.median(step[name] for step in steps) for name in steps[0]}
    return medians | {"peak_mib": max(step["peak_mib"] for step in steps)}


class _Side:
    def __init__(self, module: str, work: Work, cleanup: ExitStack) -> None:
        self._module = module
        scratch = cleanup.enter_context(tempfile.TemporaryDirectory())
        self._errors = Path(scratch, "errors.log")
        paths = [Path(__file__).parents[1], *filter(None, [os.environ.get("PYTHONPATH")])]
        own = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PREFECT_HOME": scratch}
        process = subprocess.Popen(
            [sys.executable, "-m", f"speed.{module}", json.dumps(dataclasses.asdict(work))],
            env=os.environ | own | {"HF_HUB_DISABLE_TELEMETRY": "1"},
            cwd=scratch,
            text=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=cleanup.enter_context(self._errors.open("w")),
        )
        self._process = cleanup.enter_context(process)

    def step(self) -> Figures:
        print(file=self._process.stdin, flush=True)
        return self.listen()

    def listen(self) -> Figures:
        for line in self._process.stdout:
            if line.startswith(_MARK):
                return json.loads(line.removeprefix(_MARK))
        raise RuntimeError(f"{self._module} failed:\n{self._errors.read_text()[-3000:]}")


class Turns:
    """A side's own end. It ends when its input does."""

    def __init__(self) -> None:
        self.work = Work(**json.loads(sys.argv[1]))

    def loaded(self) -> None:
        self._pass({})

    def stop_clock(self) -> None:
        if self.work.device.startswith("cuda"):
            import torch

            torch.cuda.synchronize(self.work.device)
        self._seconds = time.monotonic() - self._started
        self._cpu_seconds = time.process_time() - self._cpu_started

    def report(self, prompts: list[list[int]], reply_tokens: int) -> None:
        import torch

        self._pass(
            {
                "seconds": self._seconds,
                "cpu_seconds": self._cpu_seconds,
                "peak_mib": self._peak_bytes() / 2**20,
                "threads": torch.get_num_threads(),
                "rollouts": len(prompts),
                "prompt_token_sum": sum(map(sum, prompts)),
                "reply_tokens": reply_tokens,
            }
        )

    def _pass(self, figures: Figures) -> None:
        print(f"\n{_MARK}{json.dumps(figures)}", flush=True)
        if not sys.stdin.readline():
            raise KeyboardInterrupt
        self._started, self._cpu_started = time.monotonic(), time.process_time()

    def _peak_bytes(self) -> int:
        """On a CPU with the processes that this one started, such as Prefect's server."""
        if self.work.device.startswith("cuda"):
            import torch

            return torch.cuda.max_memory_allocated(self.work.device)
        unit = 1 if sys.platform == "darwin" else 1024
        children = psutil.Process().children(recursive=True)
        own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        return own + sum(child.memory_info().rss for child in children)
