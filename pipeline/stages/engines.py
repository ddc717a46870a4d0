"""A run's engines: the policy's, and those of its judge and rewriter."""

from collections.abc import Mapping
from contextlib import ExitStack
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
        trains: bool,
    ) -> None:
        self._loop, self._logs = loop, logs
        self._launched: set[str] = set()
        self.by_role: dict[str, Engine] = {}
        for role, own in settings.items():
            self.by_role[role] = create_engine(own)
            cleanup.callback(self._close, self.by_role[role])
        on_first_gpu = trains + sum(
            own.engine != "openai" and not own.base_url and not own.server.gpus
            for own in settings.values()
        )
        self._gpu_share = _GPU_MEMORY_TO_SHARE / on_first_gpu if on_first_gpu > 1 else None

    def ready(self, role: str, policy: Policy | None = None, rank: int | None = None) -> Engine:
        """`rank` is the highest of any adapter that the engine will be given."""
        engine = self.by_role[role]
        policy = policy or Policy.of(0, engine.revision, None)
        if role not in self._launched:
            engine.launch(self._logs, adapter_rank=rank, gpu_share=self._gpu_share)
            self._launched.add(role)
        if engine.policy != policy:
            self._loop.run(engine.use_policy(policy))
        return engine

    def _close(self, engine: Engine) -> None:
        self._loop.run(engine.close())
