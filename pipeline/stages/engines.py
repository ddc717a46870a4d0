"""A run's engines, the policy's and those of its judge and rewriter, and how they share GPUs."""

import dataclasses
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe.engine import EngineSettings
from rollmill.pipeline.sampling.cards import HOST_MEMORY, card_of_device, cards_of_engine
from rollmill.pipeline.sampling.engine import Engine, Launch, create_engine
from rollmill.pipeline.stages.event_loop import EventLoop
from rollmill.pipeline.store.policies import Policy

_GPU_MEMORY_TO_SHARE = 0.9
_KEPT_BY_AN_IDLE_TRAINER = 0.05  # its CUDA context


class Engines:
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
        """`take_turns` of None means: if the trainer shares a CUDA card with an engine of ours."""
        self._loop, self._logs = loop, logs
        self._trainer_devices = trainer_devices
        self._take_turns, self._overlaps, self._whole_weights = take_turns, overlaps, whole_weights
        self._launched: set[str] = set()
        self._turn = threading.RLock()
        self.by_role: dict[str, Engine] = {}
        for role, own in settings.items():
            self.by_role[role] = (create or create_engine)(own)
            cleanup.callback(self._close, self.by_role[role])

    @cached_property
    def takes_turns(self) -> bool:
        if self._take_turns is not None:
            return self._take_turns and bool(self._trainer_devices)
        cards = self._trainer_cards - {HOST_MEMORY}
        return any(cards.intersection(own) for own in self._cards.values())

    def ready(self, role: str, policy: Policy | None = None, rank: int | None = None) -> Engine:
        """`rank` is the highest of any adapter that the engine will be given.

        Requests may be in flight. While another thread is in `asleep`, this waits for it.
        """
        engine = self.by_role[role]
        policy = policy or Policy.of(0, engine.revision, None)
        with self._turn:
            if role not in self._launched:
                engine.launch(self._plan(role, policy, rank))
                self._launched.add(role)
            self._loop.run(engine.wake() if engine.policy == policy else engine.use_policy(policy))
        return engine

    def ready_as(self, plan: Launch, policy: Policy) -> None:
        """For a worker: by the driver's plan, with this machine's logs and GPUs."""
        if plan.role not in self._launched:
            own = dataclasses.replace(plan, logs=self._logs, gpu_shares=self._gpu_shares())
            self.by_role[plan.role].launch(own)
            self._launched.add(plan.role)
        self.ready(plan.role, policy)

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
        return set(map(card_of_device, self._trainer_devices))

    @cached_property
    def _cards(self) -> dict[str, list[str]]:
        return {role: cards_of_engine(engine.settings) for role, engine in self.by_role.items()}

    def _sleeps(self, role: str) -> bool:
        return self.takes_turns and not self._trainer_cards.isdisjoint(self._cards[role])

    def _plan(self, role: str, policy: Policy, rank: int | None) -> Launch:
        whole_weights = role == "policy" and (self._whole_weights or policy.whole is not None)
        if whole_weights:
            self._refuse_shared_server()
        return Launch(
            self._logs,
            adapter_rank=rank,
            overlaps=self._overlaps,
            whole_weights=whole_weights,
            sleeps=self._sleeps(role),
            role=role,
            gpu_shares=self._gpu_shares(),
        )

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

    def _gpu_shares(self) -> dict[str, float]:
        users = Counter(card for own in self._cards.values() for card in own)
        shares = {}
        for card, count in users.items():
            trains = card in self._trainer_cards
            if trains and self.takes_turns:
                shares[card] = (_GPU_MEMORY_TO_SHARE - _KEPT_BY_AN_IDLE_TRAINER) / count
            elif count + trains > 1:
                shares[card] = _GPU_MEMORY_TO_SHARE / (count + trains)
        return shares

    def _close(self, engine: Engine) -> None:
        self._loop.run(engine.close())
