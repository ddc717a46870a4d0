"""Runs jobs, each in a process of its own: first the training, and then its evaluations."""

import logging
import multiprocessing
import sys
import time
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from statistics import fmean
from typing import Any

from rollmill.pipeline.durable import remove
from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.models.policy import weights_hash
from rollmill.pipeline.store.run_settings import differences

from . import with_rollmill
from .arms import Job
from .curves import Curve, Recorder, exclusively, read_curve
from .held_out import accuracy_interval, by_prompt, held_out_of, policy_scores, start_scores

log = logging.getLogger(__name__)


def run_jobs(jobs: list[Job], at_once: int, *, again: bool) -> bool:
    """Returns whether all have a result. `again` replaces theirs, and not their sources'."""
    named = {str(job) for job in jobs}
    running: dict[str, Future[bool]] = {}

    def run(job: Job) -> bool:
        try:
            if job.source and not running[str(job.source)].result():
                raise RollmillError(f"it needs the result of {job.source}.")
            if again and str(job) in named:
                job.result_file.unlink(missing_ok=True)
            curve = read_curve(job.result_file)
            if curve and str(job) in named:
                _refuse_outdated(job, curve)
            if curve is None or _rounds_to_evaluate(job, curve):
                in_new_process(job)
        except RollmillError as error:
            print(f"{job}: {error}", file=sys.stderr)
            return False
        except Exception:
            log.exception("%s failed", job)
            return False
        return True

    def submit(job: Job) -> None:
        if job.source:
            submit(job.source)
        if str(job) not in running:
            running[str(job)] = threads.submit(run, job)

    threads = ThreadPoolExecutor(at_once)
    try:
        for job in jobs:
            submit(job)
        results = [own.result() for own in running.values()]
    finally:
        threads.shutdown(cancel_futures=True)
    return all(results)


def in_new_process(job: Job) -> None:
    """Spawned, so that each pays for its own start, and as Polars does not survive a fork."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(run_job, job, time.time()).result()


def run_job(job: Job, launched_at: float) -> None:
    """An unfinished training starts afresh, as its timing is lost. A finished one is kept."""
    with exclusively(job.folder), _logging(job):
        if (curve := read_curve(job.result_file)) is None:
            curve = _train(job, Recorder(launched_at))
            curve.write(job.result_file)
        for number in _rounds_to_evaluate(job, curve):
            point = next(own for own in curve.points if own.round == number)
            if point.policy is None:
                point.scores = start_scores(job, curve.held_out)
            else:
                folder = job.folder / "evaluations" / f"round-{number}"
                point.scores = policy_scores(job, curve.held_out, job.folder / point.policy, folder)
            point.accuracy = fmean(point.scores)
            point.interval = accuracy_interval(by_prompt(point.scores, curve.held_out))
            curve.write(job.result_file)
            log.info("round %d: held-out accuracy %.1f%%", number, 100 * point.accuracy)


def _train(job: Job, recorder: Recorder) -> Curve:
    remove(job.folder)
    settings = _settings(job)
    if job.arm.trl is not None:
        from .with_trl import run_trl

        run_trl(job, recorder)
    elif job.arm.train_on:
        with_rollmill.train_again(job, _source_curve(job), _fields(job), recorder)
    else:
        with_rollmill.run_rounds(job, _fields(job), recorder)
    return Curve(
        task=job.task_name,
        arm=job.arm_name,
        seed=job.seed,
        settings=settings,
        start_up=recorder.start_up,
        figures=recorder.figures,
        held_out=held_out_of(job),
        points=recorder.points,
    )


def _fields(job: Job) -> dict[str, Any]:
    """The arm's own, and those that name its source's last policy."""
    if job.source is None or (job.arm.train_on and job.arm.start_from == "start"):
        return job.arm.set
    source = _source_curve(job)
    if (policy := source.points[-1].policy) is None:
        raise RollmillError(f"{job.source} has trained no policy.")
    path = str(job.source.folder / policy)
    if job.arm.train_on:
        return job.arm.set | {"policy.adapter": path}
    model = source.settings["recipe"]["policy"]
    teacher = {f"teacher.{name}": model[name] for name in ("model", "engine")}
    return {"train.algo": "distill", **teacher, "teacher.policy": path} | job.arm.set


def _source_curve(job: Job) -> Curve:
    assert job.source is not None
    curve = read_curve(job.source.result_file)
    assert curve is not None
    return curve


def _settings(job: Job) -> dict[str, Any]:
    """All that a result depends on, the defaults too."""
    settings = job.arm.model_dump(exclude={"set", "evaluate", "trl"})
    settings["trl_kwargs"] = job.arm.trl
    settings["recipe"] = recipe = job.recipe(_fields(job)).model_dump(mode="json")
    if job.arm.trl is not None:
        read = ("lora_rank", "lora_alpha", "lora_layers", "dtype", "device")
        recipe["train"] = {name: recipe["train"][name] for name in read}
        del recipe["filter"], recipe["screen"]
    if job.source and (policy := _source_curve(job).points[-1].policy):
        settings["source_policy"] = weights_hash(job.source.folder / policy)
    return settings


def _refuse_outdated(job: Job, curve: Curve) -> None:
    if changed := list(differences(curve.settings, _settings(job))):
        listed = "; ".join(f"{name} was {old}, and is {new}" for name, old, new in changed[:3])
        raise RollmillError(f"its result has other settings: {listed}. --again replaces it.")


def _rounds_to_evaluate(job: Job, curve: Curve) -> list[int]:
    wanted = [0, *job.evaluated_rounds(curve.points[-1].round)]
    return [own.round for own in curve.points if own.round in wanted and not own.scores]


@contextmanager
def _logging(job: Job) -> Iterator[None]:
    """The benchmark's own lines go to the terminal, and rollmill's to a file as well."""
    file, terminal = logging.FileHandler(job.folder.with_suffix(".log")), logging.StreamHandler()
    terminal.setFormatter(logging.Formatter("%(job)s: %(message)s", defaults={"job": job}))
    ours, rollmill = logging.getLogger(__package__), logging.getLogger("rollmill")
    routes = [(ours, terminal), (ours, file), (rollmill, file)]
    for logger, handler in routes:
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger, handler in routes:
            logger.removeHandler(handler)
        file.close()
