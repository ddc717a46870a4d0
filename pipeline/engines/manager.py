"""A run's engines, the policy's and those of its other models, and how they share GPUs."""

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
)
from rollmill.pipeline.engines.placement import Placement
from rollmill.pipeline.engines.registry import create_engine
from rollmill.pipeline.engines.token_engine import TokenEngine
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.event_loop import EventLoop
from rollmill.pipeline.models.policy import Policy
from rollmill.pipeline.recipe.engine import EngineSettings, TeacherSettings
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
        made: Mapping[str, Engine] | None = None,
    ) -> None:
        """With `take_turns`, engines sleep during training. None means: if they share a GPU.

        `create` makes engines that run on other machines. `made` has those that exist, by role.
        """
        self._loop, self._are_remote = loop, create is not None
        self._trainer_devices = trainer_devices
        self._take_turns = take_turns
        self._policy_plan = LaunchPlan(logs, overlaps=overlaps, whole_weights=whole_weights)
        self._launched: set[str] = set()
        self._lock = threading.RLock()
        self.by_role: dict[str, Engine] = {}
        for role, role_settings in settings.items():
            if role_settings.starts_vllm:
                ServerArgs(role_settings.server.args).refuse_unsafe()
            self.by_role[role] = (made or {}).get(role) or (create or create_engine)(role_settings)
            cleanup.callback(self._close, self.by_role[role])
        if {"policy", "teacher"} <= self.by_role.keys():
            _check_teacher(self.by_role["policy"], self.by_role["teacher"])

    @cached_property
    def takes_turns(self) -> bool:
        if self._take_turns is not None:
            return self._take_turns and bool(self._trainer_devices)
        gpu_ids = self._trainer_gpu_ids - {HOST_MEMORY}
        return any(gpu_ids.intersection(ids) for ids in self._gpu_ids.values())

    def expect(
        self, policy: Policy, rank: int | None = None, teacher_rank: int | None = None
    ) -> None:
        """Before any engine is ready. `rank` is the highest of any adapter that will be given."""
        if not self._launched:
            self._policy_plan = dataclasses.replace(
                self._policy_plan,
                adapter_rank=rank or self._policy_plan.adapter_rank,
                teacher_rank=teacher_rank or self._policy_plan.teacher_rank,
                whole_weights=self._policy_plan.whole_weights or policy.whole is not None,
            )

    def start_servers(self) -> None:
        """One model on each GPU, as vLLM sizes its cache wrongly while another is loading there."""
        with self._lock:
            if self._launched or len(self.by_role) < 2:
                return
            taken: set[str] = set()
            for role, engine in self.by_role.items():
                if taken.isdisjoint(self._gpu_ids[role]):
                    engine.start_servers(self._plans[role])
                taken.update(self._gpu_ids[role])

    def ready(self, role: str, policy: Policy | None = None) -> Engine:
        """The role's engine, launched, awake and serving `policy`, by default the base model.

        Requests may be in flight. While another thread is in `asleep`, this waits for it.
        """
        engine = self.by_role[role]
        policy = policy or Policy.of(0, engine.revision, None)
        with self._lock:
            if role == "policy":
                self.expect(policy)
            if role not in self._launched:
                engine.launch(self._plans[role])
                self._launched.add(role)
            self._loop.run(engine.wake() if engine.policy == policy else engine.use_policy(policy))
        return engine

    def ready_as(self, plan: LaunchPlan, policy: Policy) -> None:
        """`ready` for a Ray worker: by the driver's plan, with this machine's logs and GPUs."""
        self._policy_plan = dataclasses.replace(
            plan.policy_plan or plan, logs=self._policy_plan.logs, adapter_tag=plan.adapter_tag
        )
        self.ready(plan.role, policy)

    def gpu_shares(self) -> dict[str, float]:
        """For each GPU that is shared, how much of its memory the engines take together."""
        taken: dict[str, float] = {}
        for shares in self._placement().shares.values():
            for gpu_id, share in shares.items():
                taken[gpu_id] = taken.get(gpu_id, 0) + share
        return taken

    @contextmanager
    def asleep(self) -> Iterator[None]:
        """Frees the trainer's GPUs. An engine and its requests then wait for its next `ready`."""
        if not self.takes_turns:
            yield
            return
        with self._lock:
            for role, engine in self.by_role.items():
                if role in self._launched and self._sleeps(role):
                    self._loop.run(engine.sleep())
            yield

    @cached_property
    def _trainer_gpu_ids(self) -> set[str]:
        return set(map(gpu_id_of_device, self._trainer_devices))

    @cached_property
    def _gpu_ids(self) -> dict[str, list[str]]:
        return {role: gpu_ids_of_engine(engine.settings) for role, engine in self.by_role.items()}

    def _sleeps(self, role: str) -> bool:
        return self.takes_turns and not self._trainer_gpu_ids.isdisjoint(self._gpu_ids[role])

    def _placement(self) -> Placement:
        engines = {} if self._are_remote else self.by_role
        return Placement(
            engines, self._policy_plan, self._trainer_gpu_ids, takes_turns=self.takes_turns
        )

    @cached_property
    def _plans(self) -> dict[str, LaunchPlan]:
        """Of all roles at once, so that none starts unless all fit."""
        if self._policy_plan.whole_weights and "policy" in self.by_role:
            self._refuse_shared_server()
        placement, plans = self._placement(), {}
        placement.refuse_what_does_not_fit()
        for role, engine in self.by_role.items():
            host = placement.hosts.get(role, role)
            if host != role:
                log.info("The %s is the same model as the %s, and uses its vLLM.", role, host)
                engine.share_servers(self.by_role[host])
            plan = self._policy_plan
            if host != "policy":
                rank = plan.teacher_rank if host == "teacher" else None
                plan = LaunchPlan(plan.logs, adapter_rank=rank, adapter_tag=plan.adapter_tag)
            plans[role] = dataclasses.replace(
                plan,
                role=role,
                sleeps=self._sleeps(role),
                gpu_shares=placement.shares.get(host, {}),
                server_args=placement.server_args.get(host),
                policy_plan=None if role == "policy" else self._policy_plan,
            )
        return plans

    def _refuse_shared_server(self) -> None:
        servers = {
            role: {url.rstrip("/").removesuffix("/v1") for url in engine.settings.base_url}
            for role, engine in self.by_role.items()
        }
        policy_urls = servers.pop("policy")
        for role, urls in servers.items():
            if urls & policy_urls:
                raise InputError(
                    f"The {role} uses the policy's server, so it would answer with the trained "
                    "weights too. Give it a server of its own, or train a LoRA adapter."
                )

    def _close(self, engine: Engine) -> None:
        self._loop.run(engine.close())


def refuse_unfit_teacher(
    policy: EngineSettings, teacher: EngineSettings, tokenizer_hashes: Sequence[str | None]
) -> None:
    """The hashes are the policy's and the teacher's."""
    ours, theirs = tokenizer_hashes
    if ours is None:
        raise InputError(
            f"A teacher scores the policy's token ids, and the {policy.engine} engine "
            "gives none. Use vllm or embedded."
        )
    if ours != theirs:
        raise InputError(
            f"The teacher {teacher.model} has another tokenizer than "
            f"{policy.model}, so it cannot score that model's tokens. Choose a teacher of "
            "the same family; or let it write replies with `rollmill generate`, and learn from "
            "them with `rollmill train RUN --algo sft --model MODEL`."
        )


def _check_teacher(policy: Engine, teacher: Engine) -> None:
    hashes = policy.tokenizer_hash, teacher.tokenizer_hash
    refuse_unfit_teacher(policy.settings, teacher.settings, hashes)
    if isinstance(teacher, TokenEngine) and isinstance(teacher.settings, TeacherSettings):
        teacher.format.usual_stop(teacher.settings.end_of_turn)  # refuses a wrong one
