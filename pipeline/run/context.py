"""An open run: its folder, recipe, writer, environment and engine, shared by its stages."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from rollmill.pipeline.curriculum.ladder import reachable_levels
from rollmill.pipeline.durable import write_json
from rollmill.pipeline.engines.base import Engine
from rollmill.pipeline.engines.manager import EngineManager
from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.envs.registry import environment_class
from rollmill.pipeline.envs.user_code import code_hash
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.evaluation.held_out import EvaluationSet
from rollmill.pipeline.event_loop import EventLoop
from rollmill.pipeline.inputs.rows import fingerprint
from rollmill.pipeline.models.chat_format import ChatFormat
from rollmill.pipeline.models.identity import PinnedModel, resolve_model
from rollmill.pipeline.models.policy import Policy, adapter_config, is_whole, weights_hash
from rollmill.pipeline.recipe.engine import EngineSettings
from rollmill.pipeline.recipe.files import Tree
from rollmill.pipeline.rollouts.budget import BudgetTracker, refuse_unpriced
from rollmill.pipeline.rollouts.executor import Executor, LocalExecutor
from rollmill.pipeline.rollouts.judge_client import (
    AUXILIARY_ROLES,
    AuxiliaryModels,
    unfinished_replies,
)
from rollmill.pipeline.rollouts.ray import ray_executor_for
from rollmill.pipeline.rollouts.scorer import Scorer
from rollmill.pipeline.run.first_pass import FirstPass, first_pass
from rollmill.pipeline.run.first_task import show_first_task, show_task
from rollmill.pipeline.run.tracking import Tracker
from rollmill.pipeline.store import policies
from rollmill.pipeline.store.description import describe
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.run_settings import Invocation, resolve
from rollmill.pipeline.store.seen import SeenTasks
from rollmill.pipeline.store.starting_policy import (
    copy_policy,
    inherited_policy,
    loadable_policy,
    starting_policy,
)
from rollmill.pipeline.store.writer import RunWriter
from rollmill.schemas.records import Metric, Rollout, TaskRecord

log = logging.getLogger(__name__)

_SAMPLE = ("run", "generate", "evaluate")


class RunContext:
    def __init__(self, invocation: Invocation, folder: RunFolder, cleanup: ExitStack) -> None:
        self.folder, self.at_exit = folder, cleanup.callback
        self._stored = stored = folder.description() if folder.is_run() else None
        self.invocation, self.recipe = resolve(invocation, stored)
        command = invocation.command
        self._settings = self.recipe.policy
        if stored is not None and stored["tokenizer_hash"] is not None:
            pinned = {"revision": stored["model_revision"]}
            self._settings = self._settings.model_copy(update=pinned)

        roles: dict[str, EngineSettings] = {"policy": self._settings} if command in _SAMPLE else {}
        if command != "train":
            cleanup.callback(self.env.close)
            self.scorer = Scorer(self.env)
            roles |= self._checked_helpers()
        refuse_unpriced(self.recipe.budget, roles)
        self.loop = EventLoop()
        cleanup.callback(self.loop.close)
        self._trains = trains = command == "run" and self.recipe.train.enabled
        opposes_whole = "policy" in roles and is_whole(self._opposing_folder)
        trainer_devices = self.recipe.train.all_devices if trains else ()
        cluster = ray_executor_for(self.recipe, trainer_devices) if command in _SAMPLE else None
        self.engines = EngineManager(
            roles,
            self.loop,
            cleanup,
            logs=folder.logs,
            trainer_devices=() if cluster else trainer_devices,
            take_turns=self.recipe.take_turns,
            overlaps=trains and self.recipe.max_staleness > 0,
            whole_weights=opposes_whole or (trains and self.recipe.train.weights == "all"),
            create=cluster.engine if cluster else None,
        )

        identities = self._model_identity()
        adapter = None
        if command in (*_SAMPLE, "train"):
            adapter = starting_policy(self._settings, folder, stored)
        for parent in invocation.parents[:1]:
            adapter = adapter or inherited_policy(parent, identities["model_revision"])
        identities |= self._other_identities(adapter)
        self._description = describe(self.invocation, self.recipe, identities, stored)
        self.run_id: str = self._description["run_id"]
        # Before run.json is written, so that the setting which a refusal names can still be given.
        if command == "evaluate":
            show_task(self.evaluation_set.tasks[0])
        elif command in _SAMPLE:
            show_first_task(self.recipe, self.env)
        log.info("%s %s", "Resuming" if stored else "Writing to", folder.path)
        if stored is None:
            self.save_description()
        if adapter is not None and not folder.policy(0).exists():
            copy_policy(adapter, folder.policy(0))
        self.writer = RunWriter(folder, seal_after_s=self.recipe.seal_after_s)
        cleanup.callback(self.writer.close)
        self.meter = BudgetTracker(
            self.recipe.budget, folder, self.writer, self.run_id, command in _SAMPLE
        )
        cleanup.callback(self.meter.close)
        self.tracker = None
        if self.recipe.wandb is not None and command in (*_SAMPLE, "train"):
            self.tracker = Tracker(self.recipe, folder, self.run_id)
            cleanup.push(self.tracker.close)
        helpers = {role: self.engines.by_role[role] for role in AUXILIARY_ROLES if role in roles}
        replies = unfinished_replies(folder) if helpers else {}
        self.helpers = AuxiliaryModels(
            helpers, self.writer, self.meter, self.run_id, self.recipe.seed, replies
        )
        in_flight = self.recipe.policy.requests_in_flight
        self.workshop: Executor = cluster or LocalExecutor(self.writer, in_flight)
        if cluster:
            cluster.open(self.run_id, self.engines.by_role, self.writer, self.meter, replies)
            cleanup.callback(lambda: self.loop.run(cluster.close()))

    @cached_property
    def env(self) -> Environment:
        return environment_class(self.recipe.env.name)(self.recipe.env)

    @cached_property
    def evaluation_set(self) -> EvaluationSet:
        return EvaluationSet(self.recipe, self.env)

    @cached_property
    def first_pass(self) -> FirstPass:
        if self.invocation.command != "generate":  # a `run` goes on from pass to pass
            size = self.env.size("train") or 0
            return FirstPass(0, size, size)
        return first_pass(self.folder, self.env, self.recipe.seed)

    @cached_property
    def base_model(self) -> PinnedModel:
        return resolve_model(self._settings.model, self._settings.revision)

    @cached_property
    def chat_format(self) -> ChatFormat:
        return ChatFormat(self.base_model, self._settings)

    def policy(self) -> Policy:
        """The newest."""
        if saved := policies.saved_policies(self.folder):
            version = saved[-1]["version"]
            return Policy(version, saved[-1]["policy_id"], self.folder.policy(version))
        return self._first_policy

    def opponent(self) -> Policy | None:
        """What an evaluation compares with. A relative score always needs one."""
        against = self.recipe.evaluation.against
        if against is None and self.env.score_kind != "relative":
            return None
        if against is None and self.invocation.command == "run":
            return self._first_policy
        return self._named_opponent

    def ready_engine(self, policy: Policy | None = None) -> Engine:
        """The policy's engine, with this or the newest policy. It readies the helpers too."""
        self.meter.check()  # before a server is started for nothing
        self._expect_policies()
        engine = self.engines.ready("policy", policy or self.policy())
        self.ready_helpers()
        return engine

    def ready_helpers(self) -> None:
        if "policy" in self.engines.by_role:  # a helper may start the server that it will use
            self._expect_policies()
        for role in self.helpers.engines:
            self.engines.ready(role)
        self.save_description()  # only now, so that a mistyped address is not stored

    def code_hashes(self) -> list[str]:
        settings = self.recipe.env
        terms = {"rewards": getattr(settings, "rewards", []), "shaping": settings.shaping}
        return [code_hash(settings.name)] + [
            f"{use} {term.weight} {code_hash(term.function)}"
            + (f" of {term.full_mark}" if term.full_mark else "")
            for use in terms
            for term in terms[use]
        ]

    def save_description(self) -> None:
        if self._description != self._stored:
            write_json(self.folder.description_file, self._description)
            self._stored = self._description

    def store_group(self, task: TaskRecord, rows: Sequence[Rollout], held: list[str]) -> None:
        """The task is stored with the first group that has it."""
        is_new = self._stored_tasks.add(task.task_hash)
        self.writer.commit([task, *rows] if is_new else rows, release=held)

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
                value=None if isinstance(value, str) else value,
                text=value if isinstance(value, str) else None,
            )
            for name, value in values.items()
            if value is not None
        ]

    @cached_property
    def _stored_tasks(self) -> SeenTasks:
        return SeenTasks(self.folder)

    @cached_property
    def _first_policy(self) -> Policy:
        adapter = self.folder.policy(0) if self._description["adapter_hash"] else None
        return Policy.of(0, self._description["model_revision"], adapter)

    @cached_property
    def _named_opponent(self) -> Policy:
        return Policy.of(0, self._description["model_revision"], self._opposing_folder)

    @cached_property
    def _opposing_folder(self) -> Path | None:
        against = self.recipe.evaluation.against
        if against is None or against in ("base", self._settings.model):
            return None
        return loadable_policy(self._settings, against)

    def _expect_policies(self) -> None:
        newest, train = self.policy(), self.recipe.train
        adapters = filter(None, [newest.adapter, self._named_opponent.adapter])
        ranks = [adapter_config(adapter)["r"] for adapter in adapters]
        ranks += [train.lora_rank] * (self._trains and train.weights == "lora")
        self.engines.expect(newest, max(ranks, default=None))

    def _checked_helpers(self) -> dict[str, EngineSettings]:
        command, roles = self.invocation.command, self.env.roles()
        if command in _SAMPLE:
            reachable_levels(self.recipe.curriculum, self.env.levels)
        else:
            roles = {"judge"} if command == "calibrate" else roles - {"rewriter"}
        if command != "rescore":  # its tasks are those that the parent stored
            self.env.check(self.recipe)
            self.env.check_reward_parameters()
        for role in roles:
            if getattr(self.recipe, role) is None:
                flags = ", or give --judge-model" * (role == "judge")
                raise InputError(
                    f"This needs a {role}: add a `{role}:` section to the recipe{flags}."
                )
        return {role: getattr(self.recipe, role) for role in roles}

    def _model_identity(self) -> Tree:
        """What a resumed run must share with its start, by content rather than by name."""
        names = ("model_revision", "tokenizer_hash", "template_hash")
        if self.invocation.command == "train":
            form = self.chat_format
            values = (self.base_model.revision, form.tokenizer_hash, form.template_hash)
            return dict(zip(names, values, strict=True))
        if engine := self.engines.by_role.get("policy"):
            own = (engine.revision, engine.tokenizer_hash, engine.template_hash)
            return dict(zip(names, own, strict=True))
        parent = self.invocation.parents[0].description() if self.invocation.parents else {}
        return {name: parent.get(name) for name in names}

    def _other_identities(self, adapter: Path | None) -> Tree:
        command, recipe = self.invocation.command, self.recipe
        identities: Tree = {"adapter_hash": adapter and weights_hash(adapter)}
        if parents := self.invocation.parents:
            identities["parent_ids"] = sorted(run.description()["run_id"] for run in parents)
        if command != "train":
            identities["code_hashes"] = self.code_hashes()
        source = recipe.labels if command == "calibrate" else getattr(recipe.env, "tasks", None)
        if source is not None and not parents:
            identities["tasks_hash"] = fingerprint(source)
        return identities
