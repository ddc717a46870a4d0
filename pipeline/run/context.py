"""An open run: what the stages of a command share. `open_run` makes one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from rollmill.pipeline.durable import write_json
from rollmill.pipeline.engines.manager import EngineManager
from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.evaluation.held_out import EvaluationSet
from rollmill.pipeline.event_loop import EventLoop
from rollmill.pipeline.models.policy import Policy
from rollmill.pipeline.recipe.files import Tree
from rollmill.pipeline.recipe.schema import Recipe
from rollmill.pipeline.rollouts.activity import Activity
from rollmill.pipeline.rollouts.budget import BudgetTracker
from rollmill.pipeline.rollouts.context import RolloutContext
from rollmill.pipeline.rollouts.executor import Executor, LocalExecutor
from rollmill.pipeline.rollouts.group import Group, GroupRequest, task_columns, task_record
from rollmill.pipeline.rollouts.judge_client import unfinished_replies
from rollmill.pipeline.rollouts.scheduler import run_groups
from rollmill.pipeline.run.policies import Policies
from rollmill.pipeline.run.tracking import Tracker
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.run_settings import Invocation
from rollmill.pipeline.store.tasks import SeenTasks
from rollmill.pipeline.store.writer import RunWriter
from rollmill.pipeline.training.cache import TrainerCache
from rollmill.pipeline.training.launch import TrainerWorkers
from rollmill.schemas.records import Metric, Record, TaskRecord

if TYPE_CHECKING:
    from rollmill.pipeline.engines.batch.waves import Waves


@dataclass(kw_only=True)
class RunContext:
    invocation: Invocation
    recipe: Recipe
    """With the GPUs that the plan chose."""
    folder: RunFolder
    description: Tree
    """What run.json is to hold."""
    loaded_env: Environment | None
    """None for `train`, which only reads files."""
    held_out: EvaluationSet | None
    policies: Policies
    engines: EngineManager
    trainer_workers: TrainerWorkers
    writer: RunWriter
    budget: BudgetTracker
    tracker: Tracker | None
    loop: EventLoop
    cleanup: ExitStack
    gpu_plan: str = ""
    """In words. Empty where no GPU of this machine is used."""
    tasks_hash: str | None = None
    """Of the task file as it is now. Only under `generate` may run.json have another."""
    remote_executor: Executor | None = None
    waves: "Waves | None" = None
    """Where a model's requests go through a batch API."""
    warned: set[str] = field(default_factory=set)
    """The names of the warnings that this command has printed."""
    activity: Activity = field(default_factory=Activity)

    @property
    def run_id(self) -> str:
        return str(self.description["run_id"])

    @property
    def env(self) -> Environment:
        assert self.loaded_env is not None
        return self.loaded_env

    @cached_property
    def rollout_context(self) -> RolloutContext:
        engines = self.engines.by_role
        replies = unfinished_replies(self.folder) if engines.keys() - {"policy"} else {}
        return RolloutContext(
            self.run_id,
            self.recipe,
            self.env,
            engines,
            self.budget,
            self.writer,
            replies,
            activity=self.activity,
        )

    @cached_property
    def executor(self) -> Executor:
        local = LocalExecutor(self.rollout_context, self.writer)
        if self.waves is None:
            return self.remote_executor or local
        from rollmill.pipeline.rollouts.batch_executor import BatchExecutor

        return BatchExecutor(local, self.waves)

    @cached_property
    def trainer_cache(self) -> TrainerCache | None:
        """None where a sampler needs the trainer's memory back."""
        if self.engines.takes_turns:
            return None
        cache = TrainerCache()
        self.cleanup.callback(cache.clear)
        return cache

    def start_engines(self, policy: Policy | None = None) -> None:
        """Starts or wakes every engine. The policy's gets this policy, or else the newest."""
        if "policy" in self.engines.by_role:
            if not (self.waves and self.waves.bought):
                self.budget.check()  # before a server is started for nothing
            ranks = self.policies.highest_rank(), self.policies.teacher_rank()
            self.engines.expect(self.policies.newest(), *ranks)
            self.engines.expect(policy or self.policies.newest())
            with self.loading("policy"):
                self.engines.start_servers()
                self.engines.ready("policy", policy or self.policies.newest())
        for role in self.engines.by_role:
            if role != "policy":
                with self.loading(role):
                    self.engines.ready(role, self.policies.teacher if role == "teacher" else None)
        self.save_description()  # only now, so that a mistyped address is not stored

    def loading(self, role: str) -> AbstractContextManager[None]:
        """Counts as that for the role's devices, while they have no other work."""
        command, train = self.invocation.command, self.recipe.train
        trains = command == "train" or (command == "run" and train.enabled)
        self.activity.place(self.engines.by_role, train if trains else None)
        return self.activity.doing(f"loading {role}")

    def run_groups(
        self,
        requests: Iterable[GroupRequest],
        on_group: Callable[[Group], None],
        *,
        in_flight: int | None = None,
    ) -> None:
        """Returns when all have ended, and what `on_group` stored is in Parquet."""
        waiting = iter(requests)
        self.loop.run(
            run_groups(self.executor, lambda: next(waiting, None), on_group, in_flight=in_flight)
        )
        self.writer.seal()

    def store_group(self, group: Group) -> None:
        """The task is stored with the first group that has it."""
        task_hash = group.rollouts[0].task_hash
        records: list[Record] = [*group.rollouts, *group.rejected]
        if self.stored_tasks.add(task_hash):
            columns = task_columns(self.run_id, self.env, group.task) | {"task_hash": task_hash}
            records.insert(0, task_record(columns, group.task, group.request.key.split))
        is_grown = bool(group.request.stored)
        self.writer.commit(records, release=group.journal_keys, is_grown=is_grown)
        if self.waves:
            self.waves.forget(group.request.group_id)

    def store_task(self, task: TaskRecord) -> None:
        if self.stored_tasks.add(task.task_hash):
            self.writer.commit([task])

    def save_description(self) -> None:
        if self.description != self.folder.description():
            write_json(self.folder.description_file, self.description)

    def record(self, metrics: Sequence[Metric]) -> None:
        self.writer.commit(metrics)
        if self.tracker:
            self.tracker.log(metrics)

    def metrics(
        self,
        stage: str,
        round_number: int,
        values: Mapping[str, float | str | None],
        *,
        version: int | None = None,
        step: int | None = None,
    ) -> list[Metric]:
        return [
            Metric(
                run_id=self.run_id,
                stage=stage,
                round=round_number,
                version=version,
                step=step,
                name=name,
                value=None if isinstance(value, str) else float(value),
                text=value if isinstance(value, str) else None,
            )
            for name, value in values.items()
            if value is not None
        ]

    @cached_property
    def stored_tasks(self) -> SeenTasks:
        return SeenTasks(self.folder)
