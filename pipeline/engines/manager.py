"""A run's engines, the policy's and those of its judge and rewriter, and how they share GPUs."""

import dataclasses
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

from rollmill.pipeline.engines.base import Engine, LaunchPlan
from rollmill.pipeline.engines.devices import (
    HOST_MEMORY,
    gpu_id_of_device,
    gpu_ids_of_engine,
    starts_vllm,
)
from rollmill.pipeline.engines.placement import Placement
from rollmill.pipeline.engines.registry import create_engine
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.event_loop import EventLoop
from rollmill.pipeline.models.policy import Policy
from rollmill.pipeline.recipe.engine import EngineSettings
from rollmill.pipeline.recipe.server_args import ServerArgs

log = logging.getLogger(__name__)


class EngineManager:
    """No server starts and no weights load until a stage asks for an engine."""

    def __init__(
        self,
        settings: Mapping[str, EngineSettings],
        loop: EventLoop,
        cleanup: ExitStack,
        *,
        logs: Path,
        trainer_devices: Sequence[str] = (),
        take_turns: bool | None = None,
        overlaps: bool = False,
        whole_weights: bool = False,
        create: Callable[[EngineSettings], Engine] | None = None,
    ) -> None:
        """`take_turns` of None means: if the trainer shares a CUDA card with an engine of ours.

        `create` makes engines that run on other machines.
        """
        self._loop, self._are_remote = loop, create is not None
        self._trainer_devices = trainer_devices
        self._take_turns = take_turns
        self._needs = LaunchPlan(logs, overlaps=overlaps, whole_weights=whole_weights)
        """The policy's."""
        self._launched: set[str] = set()
        self._turn = threading.RLock()
        self.by_role: dict[str, Engine] = {}
        for role, own in settings.items():
            if starts_vllm(own):
                ServerArgs(own.server.args).refuse_unsafe()
            self.by_role[role] = (create or create_engine)(own)
            cleanup.callback(self._close, self.by_role[role])

    @cached_property
    def takes_turns(self) -> bool:
        if self._take_turns is not None:
            return self._take_turns and bool(self._trainer_devices)
        cards = self._trainer_cards - {HOST_MEMORY}
        return any(cards.intersection(own) for own in self._cards.values())

    def expect(self, policy: Policy, rank: int | None = None) -> None:
        """Before any engine is ready. `rank` is the highest of any adapter that will be given."""
        if not self._launched:
            self._needs = dataclasses.replace(
                self._needs,
                adapter_rank=rank or self._needs.adapter_rank,
                whole_weights=self._needs.whole_weights or policy.whole is not None,
            )

    def ready(self, role: str, policy: Policy | None = None) -> Engine:
        """Requests may be in flight. While another thread is in `asleep`, this waits for it."""
        engine = self.by_role[role]
        policy = policy or Policy.of(0, engine.revision, None)
        with self._turn:
            if role == "policy":
                self.expect(policy)
            if role not in self._launched:
                engine.launch(self._plans[role])
                self._launched.add(role)
            self._loop.run(engine.wake() if engine.policy == policy else engine.use_policy(policy))
        return engine

    def ready_as(self, plan: LaunchPlan, policy: Policy) -> None:
        """For a worker: by the driver's plan, with this machine's logs and GPUs."""
        self._needs = dataclasses.replace(
            plan.of_policy or plan, logs=self._needs.logs, adapter_tag=plan.adapter_tag
        )
        self.ready(plan.role, policy)

    def gpu_shares(self) -> dict[str, float]:
        """For each card that is shared, how much of its memory the engines take together."""
        taken: dict[str, float] = {}
        for shares in self._placement().shares.values():
            for card, share in shares.items():
                taken[card] = taken.get(card, 0) + share
        return taken

    @contextmanager
    def asleep(self) -> Iterator[None]:
        """The trainer's turn. An engine, and any request to it, then waits for its next `ready`."""
        if not self.takes_turns:
            yield
            return
        with self._turn:
            for role, engine in self.by_role.items():
                if role in self._launched and self._sleeps(role):
                    self._loop.run(engine.sleep())
            yield

    @cached_property
    def _trainer_cards(self) -> set[str]:
        return set(map(gpu_id_of_device, self._trainer_devices))

    @cached_property
    def _cards(self) -> dict[str, list[str]]:
        return {role: gpu_ids_of_engine(engine.settings) for role, engine in self.by_role.items()}

    def _sleeps(self, role: str) -> bool:
        return self.takes_turns and not self._trainer_cards.isdisjoint(self._cards[role])

    def _placement(self) -> Placement:
        engines = {} if self._are_remote else self.by_role
        return Placement(engines, self._needs, self._trainer_cards, takes_turns=self.takes_turns)

    @cached_property
    def _plans(self) -> dict[str, LaunchPlan]:
        """Of all roles at once, so that none starts unless all fit."""
        if self._needs.whole_weights and "policy" in self.by_role:
            self._refuse_shared_server()
        placement, plans = self._placement(), {}
        placement.refuse_what_does_not_fit()
        for role, engine in self.by_role.items():
            host = placement.hosts.get(role, role)
            if host != role:
                log.info("The %s is the same model as the %s, and uses its vLLM.", role, host)
                engine.share_servers(self.by_role[host])
            needs = self._needs if host == "policy" else LaunchPlan(self._needs.logs)
            plans[role] = dataclasses.replace(
                needs,
                role=role,
                sleeps=self._sleeps(role),
                gpu_shares=placement.shares.get(host, {}),
                server_args=placement.server_args.get(host),
                of_policy=None if role == "policy" else self._needs,
            )
        return plans

    def _refuse_shared_server(self) -> None:
        servers = {
            role: {url.rstrip("/").removesuffix("/v1") for url in engine.settings.base_url}
            for role, engine in self.by_role.items()
        }
        of_policy = servers.pop("policy")
        for role, own in servers.items():
            if own & of_policy:
                raise InputError(
                    f"The {role} uses the policy's server, so it would answer with the trained "
                    "weights too. Give it a server of its own, or train a LoRA adapter."
                )

    def _close(self, engine: Engine) -> None:
        self._loop.run(engine.close())
