"""A worker's engines, and its copies of the newest policies."""

import dataclasses
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

from rollmill.pipeline.engines.manager import EngineManager
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.event_loop import EventLoop
from rollmill.pipeline.models.policy import Policy
from rollmill.pipeline.rollouts.ray.demand import is_shared, on_cards
from rollmill.pipeline.rollouts.ray.messages import Models, identity_of
from rollmill.pipeline.rollouts.ray.parcels import Parcel, unpack


class WorkerEngines:
    def __init__(
        self,
        models: Models,
        cards: list[str],
        loop: EventLoop,
        cleanup: ExitStack,
        *,
        folder: Path,
        copies_kept: int,
    ) -> None:
        self._folder, self._copies_kept = folder, copies_kept
        self._copies: list[Path] = []
        roles = on_cards(models.roles, cards)
        logs = folder
        if any(own.engine == "vllm" and not is_shared(own) for own in roles.values()):
            logs = Path(tempfile.mkdtemp(prefix="rollmill-logs-"))  # they outlive the worker
        self._engines = EngineManager(roles, loop, cleanup, logs=logs)
        self.by_role = self._engines.by_role
        for role, engine in self.by_role.items():
            if identity_of(engine) != models.identities[role]:
                raise InputError(
                    f"{engine.settings.model} has other weights, another tokenizer or another "
                    "template here than on the driver's machine."
                )

    def ready(self, models: Models) -> None:
        for role, plan in models.plans.items():
            policy = models.policies[role]
            if role == "policy" and models.weights:
                policy = self._copy(policy, models.weights)
            self._engines.ready_as(plan, policy)
        while len(self._copies) > self._copies_kept:
            shutil.rmtree(self._copies.pop(0))

    def _copy(self, policy: Policy, weights: Parcel) -> Policy:
        folder = self._folder / policy.policy_id
        if folder in self._copies:
            self._copies.remove(folder)
        else:
            unpack(weights, folder)
        self._copies.append(folder)
        return dataclasses.replace(policy, folder=folder)
