"""Makes one policy from another and a set of Parquet files. Every process of a team runs this."""

import itertools
import sqlite3
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

import torch
from safetensors import SafetensorError

from rollmill.pipeline.durable import publish, write_json
from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.models import gpus
from rollmill.pipeline.models.loading import (
    declared_context_length,
    release_gpu_cache,
    release_memory,
    release_threads,
)
from rollmill.pipeline.models.policy import RECORD_FILE, Policy
from rollmill.pipeline.training import checkpoints
from rollmill.pipeline.training.examples import Example, Examples, Unit
from rollmill.pipeline.training.job import Measurements, Reporter, TrainingEvent, TrainingJob
from rollmill.pipeline.training.learner import Learner
from rollmill.pipeline.training.logprobs import Scorer
from rollmill.pipeline.training.losses import UpdateLoss
from rollmill.pipeline.training.memory import Workload, refuse_too_large
from rollmill.pipeline.training.micro_batches import MicroBatch, micro_batches
from rollmill.pipeline.training.networks import policy_outline, reference_scorer
from rollmill.pipeline.training.probe import Prober
from rollmill.pipeline.training.recorded import RecordedLogprobs, entries_of
from rollmill.pipeline.training.schedule import learning_rate
from rollmill.pipeline.training.team import Spread, Team

# A process with less to do than another runs this, since all must take part in every pass.
_FILLER = MicroBatch([Example([1], [1], [False])], tree_budget=None)
# To hand the host's memory back and fetch it again takes a second or two.
_SHORT_TRAINING_S = 20


def train(job: TrainingJob, team: Team, report: Reporter) -> None:
    """Saves the policy, unless the files hold nothing to learn from."""
    started = time.monotonic()
    try:
        with closing(RecordedLogprobs(job.checkpoint_folder)) as recorded:
            _Trainer(job, team, recorded, report).train()
    except torch.OutOfMemoryError as error:
        raise RollmillError(
            "The trainer ran out of memory; the rollouts are safe. Lower "
            "train.micro_batch_tokens, set train.gradient_checkpointing, or choose a free "
            "train.device, and repeat the command."
        ) from error
    except sqlite3.OperationalError as error:
        raise RollmillError(
            f"Cannot save to {job.checkpoint_folder}: {error}. If the disk is full, free some "
            "room. The same command resumes."
        ) from error
    finally:
        release_threads()
        if job.shelf and job.shelf.is_full and time.monotonic() - started < _SHORT_TRAINING_S:
            release_gpu_cache()
        else:
            release_memory()


class _Trainer:
    def __init__(
        self, job: TrainingJob, team: Team, recorded: RecordedLogprobs, report: Reporter
    ) -> None:
        self._job, self._settings, self._team = job, job.settings, team
        self._recorded, self._report = recorded, report
        self._context_length = declared_context_length(job.base)
        self._examples = Examples(job, self._context_length)
        self._checkpoint = checkpoints.newest(job.checkpoint_folder)
        self._started = time.monotonic() - (self._checkpoint.seconds if self._checkpoint else 0)
        # Before any model is loaded, so that unfit rows are refused at once.
        self._counts = self._checkpoint.counts if self._checkpoint else self._count_updates()

    def train(self) -> None:
        if count := self._examples.too_long:
            warning = f"{count:,} rollouts are longer than the model's context, and are left out."
            self._report(TrainingEvent("", 0, 0, warning=warning))
        if not (total := sum(self._counts)):
            return
        self._refuse_too_large()
        prober = Prober(self._job, self._team, self._context_length)
        learner = self._ready_learner(total, prober)
        steps = list(self._checkpoint.steps) if self._checkpoint else []
        self._report(TrainingEvent("", len(steps), total))
        last_saved = time.monotonic()
        for update in itertools.islice(self._updates(), len(steps), None):
            rate = learning_rate(self._settings, len(steps), total, self._job.stretch)
            steps.append(self._update(learner, update, rate))
            is_due = time.monotonic() - last_saved >= self._settings.checkpoint_every_s
            if saves := len(steps) < total and self._team.gather(is_due)[0]:
                self._save_checkpoint(learner, steps)
                last_saved = time.monotonic()
            self._report(TrainingEvent("", len(steps), total, steps[-1], checkpointed=saves))
        policy_id = self._save_policy(learner, steps, prober)
        if self._job.shelf and self._settings.weights == "lora" and not self._needs_reference:
            self._job.shelf.put((policy_id, self._settings), learner)

    @property
    def _needs_reference(self) -> bool:
        settings = self._settings
        return settings.algo == "dpo" or (settings.algo == "grpo" and settings.kl_weight > 0)

    def _refuse_too_large(self) -> None:
        if gpu := gpus.gpu_of_device(str(self._team.device)):
            network, compute_in = policy_outline(self._job.base, self._job.start, self._settings)
            work = Workload(self._examples.longest_row)
            refuse_too_large(network, self._settings, work, compute_in, gpu)

    def _count_updates(self) -> list[int]:
        total, read = len(self._job.files) * self._settings.epochs, itertools.count()

        def before_file() -> None:
            self._report(TrainingEvent("reading", next(read), total, unit="files"))

        epochs = range(self._settings.epochs)
        counts = [sum(1 for _ in self._examples.updates(epoch, before_file)) for epoch in epochs]
        before_file()
        return counts

    def _updates(self) -> Iterator[list[Unit]]:
        for epoch in range(self._settings.epochs):
            yield from self._examples.updates(epoch)

    def _ready_learner(self, total: int, prober: Prober) -> Learner:
        job, settings, team = self._job, self._settings, self._team
        learner = job.shelf.take((job.start.policy_id, settings)) if job.shelf else None
        if self._checkpoint:
            learner = Learner(job, team)
            prober.before_training(learner.spread)
            learner.restore(self._checkpoint.path)
            return learner
        torch.manual_seed(job.seed)
        if self._needs_reference:
            scorer = reference_scorer(job, team)
            self._record("reference", scorer, team.spread(scorer), skip=0)
            del scorer  # the two models are never in memory together
            release_memory()
        if learner:
            learner.go_on(job)
        else:
            learner = Learner(job, team)
            learner.inherit_optimizer()
        prober.before_training(learner.spread)
        if settings.algo == "grpo" and total > 1:
            # The first update's own pass gives its values, unless a later epoch needs them too.
            self._record("proximal", learner.scorer, learner.spread, skip=settings.epochs == 1)
        return learner

    @torch.no_grad()
    def _record(self, kind: str, scorer: Scorer, spread: Spread, skip: int) -> None:
        team, total = self._team, self._counts[0]
        self._report(TrainingEvent(f"{kind} pass", skip, total))
        updates = itertools.islice(self._examples.updates(0), skip, None)
        for done, update in enumerate(updates, skip + 1):
            missing = [unit for unit in update if not self._recorded.has(kind, unit[0])]
            entries = []
            for batch in self._batches(scorer, missing):
                logprobs_T, _ = spread(batch)
                entries += entries_of(batch.examples, logprobs_T) if batch is not _FILLER else []
            gathered = team.gather(entries)
            if team.rank == 0:
                self._recorded.add(kind, itertools.chain.from_iterable(gathered))
            self._report(TrainingEvent(f"{kind} pass", done, total))
        team.gather(None)

    def _batches(self, scorer: Scorer, units: list[Unit]) -> list[MicroBatch]:
        own = self._team.own_units([unit for unit in units if any(unit[0].mask)])
        budget = self._settings.micro_batch_tokens
        batches = list(micro_batches(own, budget, trees=scorer.takes_trees))
        return batches + [_FILLER] * (max(self._team.gather(len(batches))) - len(batches))

    def _update(self, learner: Learner, update: list[Unit], rate: float) -> Measurements:
        team, loss = self._team, UpdateLoss(self._job, update, self._recorded.get)
        batches, sums = self._batches(learner.scorer, update), Counter[str]()
        for number, batch in enumerate(batches, 1):
            with team.accumulating(learner.spread) if 1 < number < len(batches) else nullcontext():
                logprobs_T, entropy_T = learner.spread(batch)
                if batch is _FILLER:
                    parts = {"loss": 0 * logprobs_T.sum()}
                else:
                    parts = loss.part(batch.examples, logprobs_T, entropy_T)
                (parts["loss"] * team.size).backward()  # the team averages, and we want the sum
            sums.update({name: part.item() for name, part in parts.items()})

        totals = Counter(loss=0)
        for own in team.gather(sums):
            totals.update(own)
        norm = learner.step(rate, totals["loss"])
        return {**totals, "grad_norm": norm, "learning_rate": rate, **loss.data_measurements()}

    def _save_checkpoint(self, learner: Learner, steps: list[Measurements]) -> None:
        with self._draft_in(self._job.checkpoint_folder) as draft:
            learner.write_checkpoint(draft)
            if self._team.rank == 0:
                seconds = time.monotonic() - self._started
                checkpoint = checkpoints.Checkpoint(draft, steps, seconds, self._counts)
                checkpoints.finish(checkpoint, self._settings.keep_checkpoints)

    def _save_policy(
        self, learner: Learner, steps: list[Measurements], prober: Prober
    ) -> str | None:
        """The folder appears whole or not at all. The process that wrote it returns its id."""
        job, version, policy_id = self._job, self._job.start.version + 1, None
        with self._draft_in(job.policy_folder.parent) as draft:
            learner.write_policy(draft)
            logprobs = prober.score(learner.spread)
            if self._team.rank == 0:
                policy_id = Policy.of(version, job.base.revision, draft).policy_id
                prober.probe(policy_id, logprobs).write(draft)
                record = {
                    "version": version,
                    "policy_id": policy_id,
                    "round": job.round,
                    "algo": self._settings.algo,
                    "parent_policy_id": job.start.policy_id,
                    "seconds": time.monotonic() - self._started,
                    "steps": steps,
                }
                write_json(draft / RECORD_FILE, record)
                publish(draft, job.policy_folder)
        return policy_id

    @contextmanager
    def _draft_in(self, folder: Path) -> Iterator[Path]:
        """Only the first process writes."""
        try:
            yield checkpoints.empty_draft(folder) if self._team.rank == 0 else folder
        except (torch.OutOfMemoryError, torch.distributed.DistError):
            raise
        except (OSError, RuntimeError, SafetensorError) as error:  # torch.save's is a RuntimeError
            raise RollmillError(
                f"Cannot save to {folder}: {error}. If the disk is full, free some room or lower "
                "train.keep_policies and train.keep_checkpoints. The same command resumes."
            ) from error
