"""The interface of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from rollmill.pipeline.recipe.engine import EngineSettings, SamplingSettings
from rollmill.pipeline.store.policies import Policy
from rollmill.schemas.records import Message


@dataclass(frozen=True)
class Request:
    messages: list[Message]
    sampling: SamplingSettings
    count: int
    seed: int
    """Sample i is drawn with `seed + i`."""


@dataclass(slots=True, kw_only=True)
class Sample:
    """The columns of a rollout that the engine decides."""

    completion: str | None = None
    prefill: str = ""
    finish_reason: str | None = None
    status: str = "ok"
    error: str | None = None
    prompt_token_ids: list[int] | None = None
    completion_token_ids: list[int] | None = None
    logprobs: list[float] | None = None
    logprobs_mode: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    latency_s: float | None = None
    policy_id: str | None = None
    version_start: int | None = None
    version_end: int | None = None


class RequestError(Exception):
    """One request failed for good. The run goes on, and stores `status` for its rows."""

    def __init__(self, status: str, message: str) -> None:
        super().__init__(message)
        self.status = status


class Engine(ABC):
    """Made and opened in any thread; the coroutines all run on one event loop."""

    revision: str
    tokenizer_hash: str | None = None
    template_hash: str | None = None
    logprobs_mode: str | None = None

    def __init__(self, settings: EngineSettings) -> None:
        self.settings = settings
        self.policy = Policy(0, "")

    def launch(  # noqa: B027
        self, logs: Path, *, adapter_rank: int | None, gpu_shares: Mapping[str, float]
    ) -> None:
        """Starts any process that the engine needs. `close` ends it, whatever happened here."""

    @abstractmethod
    async def use_policy(self, policy: Policy) -> None:
        """Comes before the first request, and between rounds."""

    @abstractmethod
    async def sample(self, request: Request) -> list[Sample]:
        """At least one sample, perhaps fewer than asked for, or RequestError."""

    @abstractmethod
    async def close(self) -> None: ...

    def most_per_request(self, sampling: SamplingSettings) -> int:
        return sampling.group_size


def create_engine(settings: EngineSettings) -> Engine:
    if settings.engine == "openai":
        from rollmill.pipeline.sampling.openai_chat import OpenAIEngine

        return OpenAIEngine(settings)
    if settings.engine == "vllm":
        from rollmill.pipeline.sampling.vllm import VllmEngine

        return VllmEngine(settings)

    from rollmill.pipeline.models.requirements import require_torch

    require_torch("The embedded engine")
    from rollmill.pipeline.sampling.embedded.engine import EmbeddedEngine

    return EmbeddedEngine(settings)
