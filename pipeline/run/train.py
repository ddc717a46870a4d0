"""Trains the next policy, from the newest one and a set of Parquet files."""

import logging
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.hashing import stable_seed
from rollmill.pipeline.models.requirements import require_torch
from rollmill.pipeline.progress import Progress
from rollmill.pipeline.recipe.files import lookup
from rollmill.pipeline.recipe.training import TrainSettings
from rollmill.pipeline.rollouts.activity import TRAINER
from rollmill.pipeline.run import health, preflight, trends
from rollmill.pipeline.run.context import RunContext
from rollmill.pipeline.run.train_defaults import store_defaults, with_first_defaults
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.journal import has_unsealed_rows
from rollmill.pipeline.store.policies import remove_old_optimizer, saved_policies
from rollmill.pipeline.store.sources import RolloutFile, RunSource, rollout_files, scan_table
from rollmill.pipeline.training import checkpoints
from rollmill.pipeline.training.job import SchedulePosition, StepMetrics, TrainingEvent, TrainingJob
from rollmill.pipeline.training.launch import launch
from rollmill.pipeline.training.selection import template_of

log = logging.getLogger(__name__)

_MetricsByStep = dict[int | None, Mapping[str, float | str]]


_WHY_DROPPED = "`rollmill query RUN drop_reasons` says why groups were dropped; try --algo sft"
_MISSING_DATA = {
    "grpo": f"no kept group whose rewards differ. {_WHY_DROPPED}",
    "dpo": f"no kept group with two scores at least train.min_margin apart. {_WHY_DROPPED}",
    "sft": "no right answer",
    "distill": f"no kept row. {_WHY_DROPPED}",
}


@dataclass(frozen=True)
class Trained:
    version: int
    path: Path
    algo: str
    seconds: float
    steps: list[StepMetrics]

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
    schedule_position: SchedulePosition = SchedulePosition()  # noqa: RUF009
    other_template: frozenset[str] = frozenset()
    """The names of the files that are not known to have been sampled with this run's template."""


def train_on_parents(context: RunContext) -> Trained:
    parents, settings = context.invocation.parents, context.recipe.train
    for parent in parents:
        if isinstance(parent, RunFolder) and has_unsealed_rows(parent.journal):
            log.warning("%s is running or was killed: only its sealed rows are read.", parent.path)
    if trained_in(context, 0) is None:
        preflight.check_devices(context)
    files, other, template = [], set[str](), template_of(context.folder.description())
    for parent in parents:
        files += (own := rollout_files(parent))
        if template_of(parent.description()) != template:
            other.update(file.name for file in own)
    title = f"Training ({settings.algo})"
    request = TrainingRequest(0, files, settings, title, other_template=frozenset(other))
    if trained := train(context, request):
        health.TrainingMonitor(context).after_training(0)
        return trained
    missing = _MISSING_DATA[settings.algo]
    if settings.algo != "sft" and all(map(_is_only_examples, parents)):
        missing = "no `chosen` and `rejected`, and no scored groups; try --algo sft"
    raise InputError(f"Nothing to train on: the data has {missing}.")


def _is_only_examples(parent: RunSource) -> bool:
    counts = lookup(parent.description(), "import.counts")
    return bool(counts) and counts["groups"] == counts["rollouts"]


def train(context: RunContext, request: TrainingRequest) -> Trained | None:
    """None if the files hold nothing that this algorithm trains on."""
    if request.files and trained_in(context, request.round) is None:
        _make_policy(context, request)
    checkpoints.clear(context.folder.checkpoints)
    if trained := trained_in(context, request.round):
        # From the policy's own record, so that a kill right after saving it loses none.
        values: _MetricsByStep = dict(enumerate(trained.steps))
        values[None] = {"algo": trained.algo, "seconds": trained.seconds, "updates": len(values)}
        remove_old_optimizer(context.folder, trained.version)
        _store_metrics(context, request.round, trained.version, values)
    return trained


def trained_in(context: RunContext, round_number: int) -> Trained | None:
    for record in saved_policies(context.folder):
        if record["round"] == round_number:
            path = context.folder.policy(record["version"])
            return Trained(
                record["version"], path, record["algo"], record["seconds"], record["steps"]
            )
    return None


def _make_policy(context: RunContext, request: TrainingRequest) -> None:
    require_torch("Training")
    context.budget.check_time()
    start, folder = context.policies.newest(), context.folder
    sampler = context.recipe.policy
    is_embedded = "policy" in context.engines.by_role and sampler.engine == "embedded"
    job = TrainingJob(
        files=request.files,
        other_template=request.other_template,
        base=context.policies.base_model,
        chat=context.policies.chat_format,
        start=start,
        settings=request.settings,
        seed=stable_seed(context.recipe.seed, request.round),
        round=request.round,
        max_tokens=context.recipe.sampling.max_tokens,
        oldest_version=request.oldest_version,
        schedule_position=request.schedule_position,
        policy_folder=folder.policy(start.version + 1),
        checkpoint_folder=folder.checkpoints,
        embedded_sampler=sampler if is_embedded and context.remote_executor is None else None,
    )
    job = checkpoints.resume_or_start(job)
    store_defaults(context, job.settings)
    job = replace(job, settings=with_first_defaults(context, job.settings))
    if checkpoint := checkpoints.latest(folder.checkpoints):
        log.info("Going on from the checkpoint after update %d", len(checkpoint.steps))
    callback = _ProgressCallback(context, request, start.version + 1)
    try:
        with context.loading(TRAINER), context.engines.asleep(), callback.training:
            launch(job, callback.on_event, context.trainer_workers, context.trainer_cache)
    finally:
        callback.end_phase()


class _ProgressCallback:
    """Turns the trainer's events into progress, warnings and metrics."""

    def __init__(self, context: RunContext, request: TrainingRequest, version: int) -> None:
        self._context, self._request, self._version = context, request, version
        earlier, algo = saved_policies(context.folder), request.settings.algo
        self._updates_before = sum(len(own["steps"]) for own in earlier)
        alike = (step for own in earlier if own["algo"] == algo for step in own["steps"])
        self._latest = deque(alike, trends.UPDATES_FOR_ENTROPY)
        self._rates = health.learning_rates(context)
        self._last: TrainingEvent | None = None
        self._progress: Progress | None = None
        self._rollouts = 0.0
        self._steps: _MetricsByStep = {}
        self._has_warned = self._is_loaded = False
        self.training = ExitStack()
        """The time counts as training once the rows are read and the model is loaded."""

    def on_event(self, event: TrainingEvent) -> None:
        if event.warning:
            log.warning("%s", event.warning)
            return
        if event.phase != "reading" and not self._is_loaded:
            self._is_loaded = True
            self.training.enter_context(self._context.activity.doing("training"))
        if self._progress is None or self._last is None or event.phase != self._last.phase:
            self.end_phase()
            title = ", ".join(filter(None, [self._request.title, event.phase]))
            self._progress = Progress(title, event.total, event.unit, done=event.done)
        self._last, details = event, ""
        if metrics := event.metrics:
            self._context.budget.count_time()
            self._log_step(event.done - 1, metrics)
            rate = self._rollouts / self._progress.elapsed_s
            details = f"{rate:.1f} rollouts/s, loss {metrics['loss']:.3f}"
        if event.checkpointed:
            _store_metrics(self._context, self._request.round, self._version, self._steps)
            self._steps = {}
        self._progress.update(event.done, details)
        if event.done < event.total:
            self._context.budget.check_time()

    def end_phase(self) -> None:
        if self._progress is not None and self._last is not None:
            self._progress.close(finished=self._last.done == self._last.total)

    def _log_step(self, step: int, metrics: StepMetrics) -> None:
        context, number = self._context, self._request.round
        self._steps[step] = metrics
        self._rollouts += metrics["rollouts"]
        if context.tracker:
            records = context.metrics("train", number, metrics)
            context.tracker.log(records, self._updates_before + step + 1)
        if not self._has_warned and (text := health.gap_warning(metrics)):
            health.warn(context, number, "logprob_gap", text)
            self._has_warned = True
        self._latest.append(metrics)
        is_watched = self._request.settings.is_policy_gradient  # SFT may change entropy by design
        if is_watched and (text := trends.entropy_exploded(self._latest, self._rates)):
            health.warn_once(context, number, "unstable", text)


def _store_metrics(
    context: RunContext, round_number: int, version: int, steps: _MetricsByStep
) -> None:
    """Only those that are not stored yet."""
    stored = scan_table("metrics", context.folder.parts("metrics"))
    these = stored.filter(stage="train", version=version).select("step", "name", "value", "text")
    known = set(these.collect().iter_rows())
    context.writer.commit(
        metric
        for step, values in steps.items()
        for metric in context.metrics("train", round_number, values, version=version, step=step)
        if (metric.step, metric.name, metric.value, metric.text) not in known
    )
    context.writer.seal()
