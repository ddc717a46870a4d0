"""The training loop: makes one policy from another and a set of Parquet files.

Every process of the process group runs it, and rank 0 writes.
"""

import itertools
import shutil
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

import torch
from safetensors import SafetensorError

from rollmill.pipeline.durable import publish, write_json
from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.models import gpus
from rollmill.pipeline.models.devices import find_device
from rollmill.pipeline.models.loading import (
    choose_dtype,
    declared_context_length,
    release_gpu_cache,
    release_memory,
)
from rollmill.pipeline.models.logprobs import LogprobModel
from rollmill.pipeline.models.micro_batches import MicroBatch, micro_batches
from rollmill.pipeline.models.policy import RECORD_FILE, Policy
from rollmill.pipeline.models.probe import Probe, probe_tokens, read_probe, windows
from rollmill.pipeline.processes import shutdown
from rollmill.pipeline.training import checkpoints
from rollmill.pipeline.training.cache import TrainerCache
from rollmill.pipeline.training.distributed import ProcessGroup, WrappedModel
from rollmill.pipeline.training.example_loader import ExampleLoader
from rollmill.pipeline.training.examples import Example, Unit
from rollmill.pipeline.training.job import (
    EventCallback,
    StepMetrics,
    TrainingEvent,
    TrainingJob,
    scheduled_share,
)
from rollmill.pipeline.training.logprob_store import LogprobStore, store_entries
from rollmill.pipeline.training.losses import UpdateLoss
from rollmill.pipeline.training.memory import Workload, refuse_too_large
from rollmill.pipeline.training.networks import load_reference, meta_policy
from rollmill.pipeline.training.stopping import is_stop, saving_after_stop
from rollmill.pipeline.training.train_state import TrainState

# A process with less to do than another runs this, since all must take part in every pass.
_DUMMY_BATCH = MicroBatch([Example([1], [1], [True])], tree_budget=None)


def train(
    job: TrainingJob,
    processes: ProcessGroup,
    report: EventCallback,
    cache: TrainerCache | None = None,
    should_stop: Callable[[], bool] = lambda: False,
) -> None:
    """Saves the policy, unless the files hold nothing to train on.

    A stop drops the update in hand, saves those before it, and is raised again. Several processes
    must stop at one place, so they get no signal: `should_stop` has them raise KeyboardInterrupt.
    """
    try:
        with closing(_open_store(job, processes)) as store:
            _Trainer(job, processes, store, report, cache, should_stop).train()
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
        if cache and cache.is_full:
            release_gpu_cache()
        else:
            release_memory()


def _open_store(job: TrainingJob, processes: ProcessGroup) -> LogprobStore:
    """Other machines work on copies, as SQLite is not safe to share over a network."""
    if processes.rank == 0:
        LogprobStore(job.checkpoint_folder).close()  # which undoes a write that was cut off
    processes.all_gather(None)
    if processes.node_folder and processes.is_first_of_node:
        shutil.copy(job.checkpoint_folder / checkpoints.LOGPROBS_FILE, processes.node_folder)
    processes.all_gather(None)
    return LogprobStore(processes.node_folder or job.checkpoint_folder)


class _Trainer:
    def __init__(
        self,
        job: TrainingJob,
        processes: ProcessGroup,
        store: LogprobStore,
        report: EventCallback,
        cache: TrainerCache | None,
        should_stop: Callable[[], bool],
    ) -> None:
        self._job, self._settings, self._processes = job, job.settings, processes
        self._store, self._report, self._cache = store, report, cache
        self._should_stop = should_stop
        self._context_length = declared_context_length(job.base)
        self._loader = ExampleLoader(job, self._context_length)
        self._checkpoint = checkpoints.latest(job.checkpoint_folder)
        if self._checkpoint:
            self._loader.even_end = self._checkpoint.even_end
        self._started = time.monotonic() - (self._checkpoint.seconds if self._checkpoint else 0)
        # Before any model is loaded, so that unusable rows are refused at once.
        self._counts = self._checkpoint.counts if self._checkpoint else self._count_updates()

    def train(self) -> None:
        job, settings = self._job, self._settings
        if not (total := sum(self._counts)):
            return
        self._refuse_too_large()
        probe = _ProbeWriter(job, self._processes, self._context_length)
        state = self._prepare(total, probe)
        steps = list(self._checkpoint.steps) if self._checkpoint else []
        self._report(TrainingEvent("", len(steps), total))
        peak = settings.peak_rate(state.model.network.config.get_text_config().hidden_size)
        last_saved, stop_saves = time.monotonic(), False
        try:
            for update in itertools.islice(self._updates(), len(steps), None):
                rate = peak * scheduled_share(settings, len(steps), total, job.schedule_position)
                metrics = self._backward(state, update, is_first=not steps)
                with shutdown.postponed():
                    stop_saves = False  # a second Ctrl-C may leave the step half taken
                    grad_norm = state.step(rate, metrics["loss"])
                    steps.append(metrics | {"grad_norm": grad_norm, "learning_rate": rate})
                    is_due = time.monotonic() - last_saved >= settings.checkpoint_every_s
                    if saves := len(steps) < total and self._processes.all_gather(is_due)[0]:
                        self._save_checkpoint(state, steps)
                        last_saved = time.monotonic()
                    stop_saves = not saves
                self._report(TrainingEvent("", len(steps), total, steps[-1], checkpointed=saves))
            with shutdown.postponed():
                stop_saves = False
                policy_id = self._save_policy(state, steps, probe)
        except BaseException as error:
            if stop_saves and is_stop(error):
                with saving_after_stop():
                    self._save_checkpoint(state, steps)
                    self._report(TrainingEvent("", len(steps), total, checkpointed=True))
            raise
        if self._cache and settings.weights == "lora" and not job.needs_reference:
            self._cache.put((self._processes.all_gather(policy_id)[0], settings), state)

    def _backward(self, state: TrainState, update: list[Unit], *, is_first: bool) -> StepMetrics:
        """Accumulates one update's gradients over its micro-batches."""
        processes = self._processes
        loss = UpdateLoss(self._job, update, self._store.get, is_first=is_first)
        batches, local, stops = self._micro_batches(state.model, update), Counter[str](), False
        for number, own in enumerate(batches, 1):
            # Agreeing on a stop here would make every pass wait for the slowest process.
            batch = _DUMMY_BATCH if (stops := self._should_stop()) else own
            with processes.no_sync(state.wrapped) if 1 < number < len(batches) else nullcontext():
                logprobs_T, entropy_T = state.wrapped(batch)
                if batch is _DUMMY_BATCH:
                    metrics = {"loss": 0 * logprobs_T.sum()}
                else:
                    metrics = loss.micro_batch(batch.examples, logprobs_T, entropy_T)
                (metrics["loss"] * processes.world_size).backward()  # DDP and FSDP take the mean
            local.update({name: value.item() for name, value in metrics.items()})

        totals = Counter(loss=0)
        for sums, has_stopped in processes.all_gather((local, stops)):
            if has_stopped:
                raise KeyboardInterrupt
            totals.update(sums)
        return {**totals, **loss.data_metrics()}

    def _updates(self) -> Iterator[list[Unit]]:
        for epoch in range(self._settings.epochs):
            yield from self._loader.updates(epoch)

    def _micro_batches(self, model: LogprobModel, units: list[Unit]) -> list[MicroBatch[Example]]:
        """This process's. Every process gets the same number."""
        local = self._processes.local_units([unit for unit in units if unit[0].trained_tokens])
        budget = self._settings.micro_batch_tokens
        batches = list(micro_batches(local, budget, trees=model.supports_trees))
        most = max(self._processes.all_gather(len(batches)))
        return batches + [_DUMMY_BATCH] * (most - len(batches))

    def _count_updates(self) -> list[int]:
        total, read = len(self._job.files) * self._settings.epochs, itertools.count()

        def before_file() -> None:
            self._report(TrainingEvent("reading", next(read), total, unit="files"))

        epochs = range(self._settings.epochs)
        counts = [sum(1 for _ in self._loader.updates(epoch, before_file)) for epoch in epochs]
        before_file()
        if count := self._loader.too_long:
            warning = f"{count:,} rollouts are longer than the model's context, and are left out."
            self._report(TrainingEvent("", 0, 0, warning=warning))
        if count := self._loader.without_signal:
            warning = f"{count:,} groups are left out: their rewards are equal, so give no signal."
            self._report(TrainingEvent("", 0, 0, warning=warning))
        return counts

    def _refuse_too_large(self) -> None:
        if gpu := gpus.gpu_of_device(str(self._processes.device)):
            network, dtype = meta_policy(self._job.base, self._job.start, self._settings)
            refuse_too_large(
                network, self._settings, Workload(self._loader.longest_row), dtype, gpu
            )

    def _prepare(self, total: int, probe: "_ProbeWriter") -> TrainState:
        """Loads the policy. A new training also precomputes the log-probabilities that it needs."""
        job, settings, processes = self._job, self._settings, self._processes
        state = self._cache.take((job.start.policy_id, settings)) if self._cache else None
        if self._checkpoint:
            state = TrainState(job, processes)
            probe.before_training(state.wrapped)
            state.restore(self._checkpoint.path)
            return state
        torch.manual_seed(job.seed)
        if job.needs_reference:
            reference = load_reference(job, processes)
            self._precompute("reference", reference, processes.wrap(reference), skip=0)
            del reference  # the two models are never in memory together
            release_memory()
        if state:
            state.reuse_for(job)
        else:
            state = TrainState(job, processes)
            state.inherit_optimizer()
        probe.before_training(state.wrapped)
        if settings.is_policy_gradient and total > 1 and not self._sampler_is_proximal():
            # The first update's own pass gives its values, unless a later epoch needs them too.
            self._precompute("proximal", state.model, state.wrapped, skip=int(settings.epochs == 1))
        return state

    def _sampler_is_proximal(self) -> bool:
        """The same weights in the same code and in float32 give the same log-probabilities."""
        sampler = self._job.embedded_sampler
        if sampler is None or not self._loader.are_on_policy:
            return False
        device = torch.device(find_device(sampler.device, "policy.device"))
        theirs = choose_dtype(sampler.dtype, device)
        return theirs == choose_dtype(self._settings.dtype, self._processes.device) == "float32"

    @torch.no_grad()
    def _precompute(self, kind: str, model: LogprobModel, wrapped: WrappedModel, skip: int) -> None:
        processes, total = self._processes, self._counts[0]
        self._report(TrainingEvent(f"{kind} pass", skip, total))
        updates = itertools.islice(self._loader.updates(0), skip, None)
        for done, update in enumerate(updates, skip + 1):
            missing = [unit for unit in update if not self._store.has(kind, unit[0])]
            entries = []
            for batch in self._micro_batches(model, missing):
                logprobs_T, _ = wrapped(batch)
                if batch is not _DUMMY_BATCH:
                    entries += store_entries(batch.examples, logprobs_T)
            gathered = processes.all_gather(entries)
            if processes.is_first_of_node:
                self._store.add(kind, itertools.chain.from_iterable(gathered))
            self._report(TrainingEvent(f"{kind} pass", done, total))
        processes.all_gather(None)  # nobody reads the store before it is written

    def _save_checkpoint(self, state: TrainState, steps: list[StepMetrics]) -> None:
        with self._staging_in(self._job.checkpoint_folder) as staging:
            state.write_checkpoint(staging)
            if self._processes.rank == 0:
                seconds = time.monotonic() - self._started
                checkpoint = checkpoints.Checkpoint(
                    staging, steps, seconds, self._counts, self._loader.even_end
                )
                checkpoints.commit(checkpoint, self._settings.keep_checkpoints)

    def _save_policy(
        self, state: TrainState, steps: list[StepMetrics], probe: "_ProbeWriter"
    ) -> str | None:
        """The folder appears atomically. Rank 0 returns the policy's id."""
        job, version, policy_id = self._job, self._job.start.version + 1, None
        with self._staging_in(job.policy_folder.parent) as staging:
            state.write_policy(staging)
            logprobs = probe.logprobs(state.wrapped)
            if self._processes.rank == 0:
                policy_id = Policy.of(version, job.base.revision, staging).policy_id
                probe.write(staging, policy_id, logprobs)
                record = {
                    "version": version,
                    "policy_id": policy_id,
                    "round": job.round,
                    "algo": self._settings.algo,
                    "parent_policy_id": job.start.policy_id,
                    "seconds": time.monotonic() - self._started,
                    "steps": steps,
                }
                write_json(staging / RECORD_FILE, record)
                publish(staging, job.policy_folder)
        return policy_id

    @contextmanager
    def _staging_in(self, folder: Path) -> Iterator[Path]:
        """An empty folder for rank 0 to write in."""
        try:
            yield checkpoints.staging_folder(folder) if self._processes.rank == 0 else folder
        except (torch.OutOfMemoryError, torch.distributed.DistError):
            raise
        except (OSError, RuntimeError, SafetensorError) as error:  # torch.save's is a RuntimeError
            raise RollmillError(
                f"Cannot save to {folder}: {error}. If the disk is full, free some room or lower "
                "train.keep_policies and train.keep_checkpoints. The same command resumes."
            ) from error


class _ProbeWriter:
    """Makes the new policy's `Probe`, by which an engine checks that it serves these weights.

    It is created before the policy is loaded, since it may have to load the base model.
    """

    def __init__(
        self, job: TrainingJob, processes: ProcessGroup, context_length: int | None
    ) -> None:
        self._tokens = probe_tokens(job.chat, context_length)
        device = processes.device
        self._device_and_dtype = device.type, choose_dtype(job.settings.dtype, device)
        # These show how much a server's rounding differs from this trainer's.
        self._base_logprobs: list[float] = []
        parent = read_probe(job.start, self._tokens)
        if parent and (parent.device, parent.dtype) == self._device_and_dtype:
            self._base_logprobs = parent.base_logprobs
        elif job.start.folder is not None:
            self._base_logprobs = self.logprobs(processes.wrap(load_reference(job, processes)))
            release_memory()

    def before_training(self, policy: WrappedModel) -> None:
        """A policy that starts from the base model equals it, as a new adapter changes nothing."""
        self._base_logprobs = self._base_logprobs or self.logprobs(policy)

    @torch.no_grad()
    def logprobs(self, model: WrappedModel) -> list[float]:
        parts = windows(self._tokens)
        examples = [Example([first], rest, [True] * len(rest)) for first, *rest in parts]
        return model(MicroBatch(examples, tree_budget=None))[0].tolist()

    def write(self, folder: Path, policy_id: str, logprobs: list[float]) -> None:
        base = self._base_logprobs
        Probe(policy_id, *self._device_and_dtype, self._tokens, base, logprobs).write(folder)
