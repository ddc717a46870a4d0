"""One simulated run, of whichever rollmill is on the path. It writes its figures to a file."""

import asyncio
import json
import logging
import os
import signal
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import polars as pl
import yaml

from rollmill.pipeline.engines.vllm import launcher
from rollmill.pipeline.run import generate, rounds, train
from rollmill.pipeline.run.opening import open_run
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.run_settings import Invocation
from support.simulated_vllm import task
from support.simulated_vllm.machine import fake_gpus

from .clock import CompressedClock
from .stand_ins import Servers, Trainer, write_model

_REAL_TIME_BEFORE_KILL_S = 2  # the journal's thread waits in real time


class Case:
    def __init__(self, folder, checkout, card, gpus, speedup, fields):
        self._folder, self._card, self._gpus, self._fields = Path(folder), card, gpus, fields
        self._clock = CompressedClock(speedup)
        self._servers = launcher.PrivateServer = Servers(self._clock, card, folder)
        if not (model := self._folder / "model").exists():
            write_model(model)
        recipe = yaml.safe_load(Path(checkout, "flows/recipes/letter-counting.yaml").read_text())
        del recipe["curriculum"], recipe["small"]
        recipe |= {"env": {"name": task.__file__}, "evaluation": {"tasks": 1, "every": 1000}}
        recipe["policy"]["model"] = str(model)
        recipe["policy"]["server"]["python"] = sys.executable
        (self._folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))

    def sample(self, first, last):
        """`generate`, measured between two counts of generated tokens, and then killed."""

        async def watch():
            marks = []
            for count in (first, last):
                while (totals := await self._servers.totals())["generated"] < count:
                    await asyncio.sleep(1)
                marks.append(totals)
            self._clock.speedup = 1
            await asyncio.sleep(_REAL_TIME_BEFORE_KILL_S)
            begun = [own for server in self._servers.started for own in server.begun]
            self._end(
                window=marks[1] - marks[0],
                at_kill=await self._servers.totals(),
                replies=[(own.task, own.prompt_length, own.length) for own in begun],
            )

        with self._opened("generate") as context:
            context.loop.submit(watch())
            generate.generate(context)

    def resume(self):
        with self._opened("generate") as context:
            generate.generate(context)
            totals = self._clock.run(self._servers.totals())
        rows = pl.scan_parquet(self._folder / "run/rollouts/**/*.parquet")
        stored = rows.select(pl.col("completion_tokens").sum()).collect().item()
        self._end(generated=totals["generated"], stored=stored)

    def train(self, measured_rounds, tokens_per_gpu_second):
        """`run`, measured from the end of its first training. Its last rounds never come."""
        marks, trained = [], Counter()

        def on_trained(counts, gpus):
            trained.update(counts if marks else {})
            marks.append(self._clock.run(self._servers.totals()))
            if len(marks) > measured_rounds:
                window = marks[-1] - marks[0] + trained
                self._end(window=window, samplers=len(self._servers.started), trainers=gpus)

        train.launch = Trainer(self._clock, tokens_per_gpu_second, on_trained)
        with self._opened("run") as context:
            rounds.run_rounds(context)

    @contextmanager
    def _opened(self, command):
        self._clock.install()
        invocation = Invocation(command, str(self._folder / "recipe.yaml"), fields=self._fields)
        with (
            fake_gpus(self._folder, self._gpus, self._card),
            open_run(invocation, RunFolder(self._folder / "run")) as context,
        ):
            yield context

    def _end(self, **figures):
        (self._folder / "figures.json").write_text(json.dumps(figures))
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("rollmill").setLevel(logging.INFO)
    setting, method, arguments = json.loads(sys.argv[1])
    getattr(Case(**setting), method)(*arguments)
