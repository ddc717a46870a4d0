"""The train stage: the next policy, from the newest one and a set of Parquet files."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakKeyDictionary

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.hashing import stable_seed
from rollmill.pipeline.models.requirements import require_torch
from rollmill.pipeline.progress import Progress
from rollmill.pipeline.recipe.training import TrainSettings
from rollmill.pipeline.run import health, preflight
from rollmill.pipeline.run.context import RunContext
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.frames import scan
from rollmill.pipeline.store.journal import has_unsealed_rows
from rollmill.pipeline.store.policies import remove_old_optimizer, saved_policies
from rollmill.pipeline.store.sources import RolloutFile, rollout_files
from rollmill.pipeline.training import checkpoints
from rollmill.pipeline.training.cache import TrainerCache
from rollmill.pipeline.training.job import Measurements, TrainingEvent, TrainingJob
from rollmill.pipeline.training.launch import launch
from rollmill.pipeline.training.schedule import Stretch

log = logging.getLogger(__name__)

_BySteps = dict[int | None, Mapping[str, float | str]]

_shelves: WeakKeyDictionary[RunContext, TrainerCache] = WeakKeyDictionary()

_WHY_DROPPED = "`rollmill query RUN drop_reasons` says why groups were dropped; try --algo sft"
_LACKS = {
    "grpo": f"no kept group. {_WHY_DROPPED}",
    "dpo": f"no kept group with two scores at least train.min_margin apart. {_WHY_DROPPED}",
    "sft": "no right answer",
}


@dataclass(frozen=True)
class Trained:
    version: int
    path: Path
    algo: str
    seconds: float
    steps: list[Measurements]

    @property
    def rollouts(self) -> int:
        return int(sum(step["rollouts"] for step in self.steps))


@dataclass(frozen=True)
class TrainingRequest:
    """One round's training."""

    round: int
    files: Sequence[RolloutFile]
    settings: TrainSettings
    title: str
    oldest_version: int | None = None
    stretch: Stretch = Stretch()  # noqa: RUF009


def train_on_parents(context: RunContext) -> Trained:
    parents, settings = context.invocation.parents, context.recipe.train
    for parent in parents:
        if isinstance(parent, RunFolder) and has_unsealed_rows(parent.journal):
            log.warning("%s is running or was killed: only its sealed rows are read.", parent.path)
    if trained_in(context, 0) is None:
        preflight.check_devices(context)
    files = [file for parent in parents for file in rollout_files(parent)]
    if trained := train(
        context, TrainingRequest(0, files, settings, f"Training ({settings.algo})")
    ):
        return trained
    raise InputError(f"Nothing to train on: the data has {_LACKS[settings.algo]}.")


def train(context: RunContext, lesson: TrainingRequest) -> Trained | None:
    """None if the files hold nothing that this algorithm learns from."""
    if lesson.files and trained_in(context, lesson.round) is None:
        _make_policy(context, lesson)
    checkpoints.clear(context.folder.checkpoints)
    if trained := trained_in(context, lesson.round):
        # From the policy's own record, so that a kill right after saving it loses none.
        values: _BySteps = dict(enumerate(trained.steps))
        values[None] = {"algo": trained.algo, "seconds": trained.seconds, "updates": len(values)}
        remove_old_optimizer(context.folder, trained.version)
        _store_metrics(context, lesson.round, trained.version, values)
    return trained


def trained_in(context: RunContext, round_number: int) -> Trained | None:
    for record in saved_policies(context.folder):
        if record["round"] == round_number:
            path = context.folder.policy(record["version"])
            return Trained(
                record["version"], path, record["algo"], record["seconds"], record["steps"]
            )
    return None


def _make_policy(context: RunContext, lesson: TrainingRequest) -> None:
    require_torch("Training")
    context.meter.check_time()
    start, folder = context.policy(), context.folder
    job = TrainingJob(
        files=lesson.files,
        base=context.base_model,
        chat=context.chat_format,
        start=start,
        settings=lesson.settings,
        seed=stable_seed(context.recipe.seed, lesson.round),
        round=lesson.round,
        max_tokens=context.recipe.sampling.max_tokens,
        oldest_version=lesson.oldest_version,
        stretch=lesson.stretch,
        policy_folder=folder.policy(start.version + 1),
        checkpoint_folder=folder.checkpoints,
        shelf=_shelf_of(context),
    )
    job = checkpoints.resumed_or_new(job)
    if checkpoint := checkpoints.newest(folder.checkpoints):
        log.info("Going on from the checkpoint after update %d", len(checkpoint.steps))
    watcher = _Watcher(context, lesson, start.version + 1)
    try:
        with context.engines.asleep():
            launch(job, watcher.hear, folder.logs)
    finally:
        watcher.end_phase()


def _shelf_of(context: RunContext) -> TrainerCache | None:
    """None where a sampler needs the trainer's memory back, or the trainer's processes end."""
    if context.engines.takes_turns or context.recipe.train.devices:
        return None
    if context not in _shelves:
        _shelves[context] = shelf = TrainerCache()
        context.at_exit(shelf.clear)
    return _shelves[context]


class _Watcher:
    """Turns the trainer's reports into progress, warnings and metrics."""

    def __init__(self, context: RunContext, lesson: TrainingRequest, version: int) -> None:
        self._context, self._lesson, self._version = context, lesson, version
        self._updates_before = sum(len(p["steps"]) for p in saved_policies(context.folder))
        self._last: TrainingEvent | None = None
        self._progress: Progress | None = None
        self._rollouts = 0.0
        self._steps: _BySteps = {}
        self._has_warned = False

    def hear(self, report: TrainingEvent) -> None:
        if report.warning:
            log.warning("%s", report.warning)
            return
        if self._progress is None or self._last is None or report.phase != self._last.phase:
            self.end_phase()
            title = ", ".join(filter(None, [self._lesson.title, report.phase]))
            self._progress = Progress(title, report.total, report.unit, done=report.done)
        self._last, details = report, ""
        if measured := report.measurements:
            self._context.meter.count_time()
            self._note(report.done - 1, measured)
            rate = self._rollouts / self._progress.elapsed_s
            details = f"{rate:.1f} rollouts/s, loss {measured['loss']:.3f}"
        if report.checkpointed:
            _store_metrics(self._context, self._lesson.round, self._version, self._steps)
            self._steps = {}
        self._progress.update(report.done, details)
        if report.done < report.total:
            self._context.meter.check_time()

    def end_phase(self) -> None:
        if self._progress is not None and self._last is not None:
            self._progress.close(finished=self._last.done == self._last.total)

    def _note(self, step: int, measured: Measurements) -> None:
        context, number = self._context, self._lesson.round
        self._steps[step] = measured
        self._rollouts += measured["rollouts"]
        if context.tracker:
            metrics = context.metrics("train", number, measured)
            context.tracker.log(metrics, self._updates_before + step + 1)
        if not self._has_warned and (text := health.gap_warning(measured)):
            health.warn(context, number, "logprob_gap", text)
            self._has_warned = True


def _store_metrics(context: RunContext, round_number: int, version: int, steps: _BySteps) -> None:
    """Only those that are not stored yet."""
    stored = scan("metrics", context.folder.parts("metrics"))
    these = stored.filter(stage="train", version=version).select("step", "name", "value", "text")
    known = set(these.collect().iter_rows())
    context.writer.commit(
        metric
        for step, values in steps.items()
        for metric in context.metrics("train", round_number, values, version=version, step=step)
        if (metric.step, metric.name, metric.value, metric.text) not in known
    )
    context.writer.seal()
