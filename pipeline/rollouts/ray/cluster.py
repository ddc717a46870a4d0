"""A run's groups, made on a Ray cluster. Nothing is asked of Ray until there is work."""

import asyncio
import dataclasses
import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import ray

from rollmill import __version__
from rollmill.pipeline.engines.base import Engine, Launch
from rollmill.pipeline.engines.cards import HOST_MEMORY, card_of_device
from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.models.policy import Policy, weight_files
from rollmill.pipeline.recipe.engine import EngineSettings
from rollmill.pipeline.recipe.fields import Recipe
from rollmill.pipeline.rollouts.budget import BudgetTracker
from rollmill.pipeline.rollouts.group import Group, GroupRunner, Order
from rollmill.pipeline.rollouts.judge_client import Replies
from rollmill.pipeline.rollouts.ray.connection import connect
from rollmill.pipeline.rollouts.ray.crew import Crew
from rollmill.pipeline.rollouts.ray.demand import is_shared
from rollmill.pipeline.rollouts.ray.ledger import Ledger
from rollmill.pipeline.rollouts.ray.messages import Models, Setup, identity_of
from rollmill.pipeline.rollouts.ray.parcels import pack
from rollmill.pipeline.rollouts.ray.remote_engine import RemoteEngine
from rollmill.pipeline.rollouts.ray.roster import Roster
from rollmill.pipeline.rollouts.ray.session import Job, WorkerLostError
from rollmill.pipeline.rollouts.ray.user_files import ROOT, user_files
from rollmill.pipeline.rollouts.ray.work import FinishGroup, Work
from rollmill.pipeline.store.writer import RunWriter

_MOST_LOSSES_OF_ONE_GROUP = 5
_USUAL_KEYS = {"openai": "OPENAI_API_KEY", "vllm": "VLLM_API_KEY"}


class Cluster:
    def __init__(self, recipe: Recipe, trainer_devices: Sequence[str]) -> None:
        assert recipe.ray is not None
        self._recipe, self._settings, self._trainer_devices = recipe, recipe.ray, trainer_devices
        self._user_files = user_files(recipe)
        self._adapter_tag = uuid.uuid4().hex[:8]
        self._crew: Crew | None = None
        self._is_own_connection = False

    def engine(self, settings: EngineSettings) -> Engine:
        return RemoteEngine(self, settings)

    def open(
        self,
        run_id: str,
        engines: Mapping[str, Engine],
        writer: RunWriter,
        meter: BudgetTracker,
        replies: Replies,
    ) -> None:
        self._run_id, self._ledger = run_id, Ledger(writer, meter, replies)
        roles = {role: engine.settings for role, engine in engines.items()}
        identities = {role: identity_of(engine) for role, engine in engines.items()}
        self._roster = Roster(Models(roles, identities, {}, {}))

    def capacity(self) -> int:
        return self._roster.capacity()

    async def make(self, maker: GroupRunner, order: Order, on_sampled: Callable[[], None]) -> Group:
        def work() -> FinishGroup:
            draft = maker.begin(order, self._ledger.note_of)
            return FinishGroup.of(maker, draft, self._ledger.replies)

        group: Group = await self.do(work, cache(on_sampled))  # once, however many workers try
        self._ledger.forget(group)
        return group

    async def do(self, work: Callable[[], Work], on_sampled: Callable[[], None]) -> Any:
        for _ in range(_MOST_LOSSES_OF_ONE_GROUP):
            try:
                return await self._roster.do(Job(work(), on_sampled))
            except WorkerLostError as error:
                cause = error
        raise RollmillError(
            f"Stopped, since one group outlived {_MOST_LOSSES_OF_ONE_GROUP} workers. {cause}"
        )

    async def use(self, plan: Launch, policy: Policy) -> str | None:
        """Returns when every worker that takes work has it, with the policy's `logprobs_mode`."""
        if not ray.is_initialized():  # a program that is connected already stays so
            self._is_own_connection = True
            await asyncio.to_thread(connect, self._settings.address)
        models = self._roster.models
        weights = None if plan.role == "policy" else models.weights
        if policy.folder and not is_shared(models.roles[plan.role]):
            weights = await asyncio.to_thread(pack, weight_files(policy.folder), policy.folder)
        plan = dataclasses.replace(plan, adapter_tag=self._adapter_tag)
        plans, policies = {**models.plans, plan.role: plan}, {**models.policies, plan.role: policy}
        self._crew = self._crew or await self._hire()
        await self._roster.use(Models(models.roles, models.identities, plans, policies, weights))
        return self._roster.logprobs_mode

    async def close(self) -> None:
        try:
            if self._crew is not None:
                await self._crew.close()
        finally:
            if self._is_own_connection:
                await asyncio.to_thread(ray.shutdown)

    async def _hire(self) -> Crew:
        files = await asyncio.to_thread(pack, self._user_files, ROOT)
        setup = Setup(__version__, self._run_id, self._recipe.model_dump(mode="json"), files)
        cards = set(map(card_of_device, self._trainer_devices)) - {HOST_MEMORY}
        return Crew(self._settings, self._roster, self._ledger, setup, self._keys(), cards)

    def _keys(self) -> dict[str, str]:
        """An argument of a call, since Ray logs and shows an actor's `runtime_env`."""
        shared = filter(is_shared, self._roster.models.roles.values())
        names = [own.api_key_env or _USUAL_KEYS[own.engine] for own in shared]
        names += ["OPENAI_BASE_URL", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"]
        return {name: os.environ[name] for name in names if name in os.environ}
