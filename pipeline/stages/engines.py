"""A run's engines: the policy's, and those of its judge and rewriter."""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, nullcontext
from pathlib import Path

from rollmill.pipeline.recipe.engine import EngineSettings
from rollmill.pipeline.sampling.engine import Engine, create_engine
from rollmill.pipeline.stages.event_loop import EventLoop
from rollmill.pipeline.store.policies import Policy

_GPU_MEMORY_TO_SHARE = 0.9


class Engines:
    """No server starts and no weights load until a stage asks for an engine."""

    def __init__(
        self,
        settings: Mapping[str, EngineSettings],
        loop: EventLoop,
        cleanup: ExitStack,
        *,
        logs: Path,
        trainer_device: str | None,
    ) -> None:
        self._loop, self._logs = loop, logs
        self._launched: set[str] = set()
        self.by_role: dict[str, Engine] = {}
        for role, own in settings.items():
            self.by_role[role] = create_engine(own)
            cleanup.callback(self._close, self.by_role[role])
        self._gpu_shares = _gpu_shares(settings.values(), trainer_device)

    takes_turns = False
    asleep = staticmethod(nullcontext)

    def ready(self, role: str, policy: Policy | None = None, rank: int | None = None) -> Engine:
        """`rank` is the highest of any adapter that the engine will be given."""
        engine = self.by_role[role]
        policy = policy or Policy.of(0, engine.revision, None)
        if role not in self._launched:
            engine.launch(self._logs, adapter_rank=rank, gpu_shares=self._gpu_shares)
            self._launched.add(role)
        if engine.policy != policy:
            self._loop.run(engine.use_policy(policy))
        return engine

    def _close(self, engine: Engine) -> None:
        self._loop.run(engine.close())


def _gpu_shares(engines: Iterable[EngineSettings], trainer_device: str | None) -> dict[str, float]:
    """For each card that has several users, the share of its memory that one of them may take."""
    devices, cards = [trainer_device], []
    for own in engines:
        if own.engine == "embedded":
            devices.append(own.device)
        elif own.engine == "vllm" and not own.base_url:
            cards += ",".join(own.server.gpus or ["0"]).replace(" ", "").split(",")
    cards += [
        device.partition(":")[2] or "0"
        for device in devices
        if device and device not in ("cpu", "mps")
    ]
    return {card: _GPU_MEMORY_TO_SHARE / n for card, n in Counter(cards).items() if n > 1}
