"""The executor that runs groups on a Ray cluster. It connects only once there is work."""

import asyncio
import dataclasses
import os
import uuid
from collections.abc import Callable, Sequence

import ray

from rollmill.pipeline.engines.base import Engine, LaunchPlan, Sample, SampleRequest
from rollmill.pipeline.engines.devices import HOST_MEMORY, gpu_id_of_device
from rollmill.pipeline.errors import InputError, RollmillError
from rollmill.pipeline.models.chat_format import ChatFormat
from rollmill.pipeline.models.identity import resolve_model
from rollmill.pipeline.models.policy import Policy, weight_files
from rollmill.pipeline.recipe.engine import EngineSettings
from rollmill.pipeline.recipe.schema import Recipe
from rollmill.pipeline.rollouts.activity import ActivitySnapshot
from rollmill.pipeline.rollouts.budget import BudgetTracker
from rollmill.pipeline.rollouts.context import RolloutContext
from rollmill.pipeline.rollouts.executor import Executor
from rollmill.pipeline.rollouts.group import Group, GroupRequest
from rollmill.pipeline.rollouts.ray.connection import connect
from rollmill.pipeline.rollouts.ray.messages import (
    ROOT,
    ModelState,
    WorkerSetup,
    identity_of,
    put_files,
    user_files,
)
from rollmill.pipeline.rollouts.ray.pool import RayWorkerPool, WorkerRegistry
from rollmill.pipeline.rollouts.ray.resources import uses_shared_server
from rollmill.pipeline.rollouts.ray.session import PendingWork, RunState, WorkerLostError
from rollmill.pipeline.store.writer import RunWriter
from rollmill.pipeline.version import __version__

_MAX_ATTEMPTS = 5


class RayExecutor(Executor):
    def __init__(self, recipe: Recipe, trainer_devices: Sequence[str]) -> None:
        assert recipe.ray is not None
        self._recipe, self._settings, self._trainer_devices = recipe, recipe.ray, trainer_devices
        self._user_files = user_files(recipe)
        self._adapter_tag = uuid.uuid4().hex[:8]
        self._pool: RayWorkerPool | None = None
        self._is_own_connection = False

    def engine(self, settings: EngineSettings) -> Engine:
        return _RemoteEngine(self, settings)

    def open(self, context: RolloutContext, writer: RunWriter, budget: BudgetTracker) -> None:
        self._run_id, self._state = context.run_id, RunState(context, writer, budget)
        engines = context.engines
        roles = {role: engine.settings for role, engine in engines.items()}
        identities = {role: identity_of(engine) for role, engine in engines.items()}
        models = ModelState(roles, identities, {}, {})
        self._registry = WorkerRegistry(models, context.groups_to_fill)

    def capacity(self) -> int:
        return self._registry.capacity()

    async def wait_for_room(self) -> None:
        await self._state.wait_for_disk()
        await self._registry.wait_for_room()

    def snapshots(self) -> list[ActivitySnapshot]:
        return self._registry.snapshots()

    async def run(self, request: GroupRequest, on_sampled: Callable[[], None]) -> Group:
        await self._state.wait_for_disk()
        work, losses, is_retry = self._state.work_for(request), 0, False
        while losses < _MAX_ATTEMPTS:
            try:
                group = await self._registry.submit(PendingWork(work, on_sampled), first=is_retry)
            except WorkerLostError as error:
                begun, work = work.request.journalled, self._state.work_for(request)
                # Long replies may well outlive many pre-empted nodes, and get further on each.
                losses = losses + 1 if work.request.journalled == begun else 1
                cause, is_retry = error, True
            else:
                self._state.forget(group)
                return group
        raise RollmillError(f"Stopped, since one group outlived {_MAX_ATTEMPTS} workers. {cause}")

    async def use(self, plan: LaunchPlan, policy: Policy) -> str | None:
        """Returns when every worker that takes work has it, with the policy's `logprobs_mode`."""
        if not ray.is_initialized():  # a program that is connected already stays so
            self._is_own_connection = True
            await asyncio.to_thread(connect, self._settings.address)
        models = self._registry.models
        weights = {role: own for role, own in models.weights.items() if role != plan.role}
        if policy.folder and not uses_shared_server(models.roles[plan.role]):
            files = weight_files(policy.folder)
            weights[plan.role] = await asyncio.to_thread(put_files, files, policy.folder)
        plan = dataclasses.replace(plan, adapter_tag=self._adapter_tag)
        plans, policies = {**models.plans, plan.role: plan}, {**models.policies, plan.role: policy}
        self._pool = self._pool or await self._start_pool()
        await self._registry.set_models(
            ModelState(models.roles, models.identities, plans, policies, weights)
        )
        return self._registry.logprobs_mode

    async def close(self) -> None:
        try:
            if self._pool is not None:
                await self._pool.close()
        finally:
            if self._is_own_connection:
                await asyncio.to_thread(ray.shutdown)

    async def _start_pool(self) -> RayWorkerPool:
        files = await asyncio.to_thread(put_files, self._user_files, ROOT)
        setup = WorkerSetup(__version__, self._run_id, self._recipe.model_dump(mode="json"), files)
        gpus = set(map(gpu_id_of_device, self._trainer_devices)) - {HOST_MEMORY}
        return RayWorkerPool(self._settings, self._registry, self._state, setup, self._keys(), gpus)

    def _keys(self) -> dict[str, str]:
        """An argument of a call, since Ray logs and shows an actor's `runtime_env`."""
        shared = filter(uses_shared_server, self._registry.models.roles.values())
        names = [role.api_key_env or role.traits.key_variable for role in shared]
        names += ["OPENAI_BASE_URL", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"]
        return {name: os.environ[name] for name in names if name in os.environ}


class _RemoteEngine(Engine):
    """The driver's stand-in for one role's engine on all workers. It needs no weights or vLLM."""

    def __init__(self, executor: RayExecutor, settings: EngineSettings) -> None:
        self._executor = executor
        if not settings.traits.gives_tokens:
            self.revision = settings.model
        else:
            base = resolve_model(settings.model, settings.revision)
            form = ChatFormat(base, settings)
            self.revision = base.revision
            self.tokenizer_hash, self.template_hash = form.tokenizer_hash, form.template_hash
            settings = settings.model_copy(update={"revision": base.hub_revision})
        super().__init__(settings)

    def launch(self, plan: LaunchPlan) -> None:
        if plan.whole_weights and uses_shared_server(self.settings):
            raise InputError(
                "Workers that share a server cannot replace all its weights. Leave out "
                "--base-url, so that each starts its own vLLM, or use a LoRA adapter."
            )
        self._plan = plan

    async def use_policy(self, policy: Policy) -> None:
        self.logprobs_mode = await self._executor.use(self._plan, policy)
        self.policy = policy

    async def sample(self, request: SampleRequest) -> list[Sample]:
        raise NotImplementedError("only the workers sample")

    async def close(self) -> None:
        """The executor closes its workers."""
