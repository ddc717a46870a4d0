"""rollmill's side: the rounds of `rollmill run`, or `rollmill train` on another arm's rollouts."""

import importlib
from pathlib import Path
from statistics import fmean
from typing import Any

from rollmill.pipeline.models.policy import OPTIMIZER_FILE
from rollmill.pipeline.run.opening import open_run
from rollmill.pipeline.run.round_summary import summarise_round
from rollmill.pipeline.run.rounds import Rounds
from rollmill.pipeline.run.train import train_on_parents
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.run_settings import Invocation
from rollmill.pipeline.training.job import StepMetrics

from .arms import Job
from .curves import Curve, Recorder

_RUN = "run"
_NEVER_S = 10**6


def run_rounds(job: Job, fields: dict[str, Any], recorder: Recorder) -> None:
    """Without Prefect and evaluations. Sampling never overlaps training.

    At `max_staleness` N, the sampler takes its whole lead before each training. So from round N on,
    every row is exactly N policies old, however fast the machine is.
    """
    folder, steps, sizes = RunFolder(job.folder / _RUN), list[StepMetrics](), list[int]()
    fields = {"take_turns": False, "seal_after_s": _NEVER_S} | fields
    with open_run(job.invocation("run", fields), folder) as context:
        rounds = Rounds(context)
        context.start_engines()
        recorder.end_start_up()
        for number in range(rounds.count):
            sampled = rounds.sample_ahead(number)
            if number:  # only now, as it would seal half a round, and files decide the batches
                rounds.finish(number - 1)
            generated, trained = rounds.generate(number), rounds.train(number)
            with recorder.new_point(number + 1) as point:
                steps += trained.steps if trained else []
                new = range(len(sizes), sampled.stop)
                sizes += [summarise_round(context, own).rollouts for own in new]
                point.rollouts, point.updates = sum(sizes), len(steps)
                point.pass_rate = generated.pass_rate
                point.policy = _within(job, trained.path) if trained else recorder.points[-1].policy
        rounds.finish(rounds.count - 1)
        whole = summarise_round(context, None)
    recorder.figures = _figures(steps) | {"kept_share": whole.kept / max(1, whole.groups)}
    for path in sorted(folder.policies.glob(f"*/{OPTIMIZER_FILE}"))[:-1]:
        path.unlink()  # two thirds of a policy's size, and only the last is read again


def train_again(job: Job, source: Curve, fields: dict[str, Any], recorder: Recorder) -> None:
    """Its one point also has the rollouts and seconds of the run that it reads."""
    assert job.source is not None
    parent, last = RunFolder(job.source.folder / _RUN), source.points[-1]
    invocation = Invocation("train", fields=fields, parents=(parent,))
    with open_run(invocation, RunFolder(job.folder / _RUN)) as context:
        importlib.import_module("rollmill.pipeline.training.trainer")  # as part of the start-up
        recorder.end_start_up()
        trained = train_on_parents(context)
        with recorder.new_point(last.round) as point:
            point.rollouts, point.policy = last.rollouts, _within(job, trained.path)
            point.updates = len(trained.steps) + last.updates * (job.arm.start_from == "last")
            point.seconds += last.seconds
    recorder.figures = _figures(trained.steps)


def _within(job: Job, policy: Path) -> str:
    return str(policy.relative_to(job.folder))


def _figures(steps: list[StepMetrics]) -> dict[str, float]:
    """Over all updates."""
    ways = {"clipped_share": fmean, "staleness": fmean, "highest_staleness": max}
    values = {name: [step[name] for step in steps if name in step] for name in ways}
    return {name: ways[name](own) for name, own in values.items() if own}
