"""The interface of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollmill.pipeline.models.policy import Policy
from rollmill.pipeline.recipe.engine import EngineSettings, SamplingSettings
from rollmill.schemas.records import Message

_CHARS_A_TOKEN = 3


@dataclass
class SampleRequest:
    messages: list[Message]
    sampling: SamplingSettings
    count: int
    seed: int
    """Sample i is drawn with `seed + i`."""
    before_sending: Callable[[], None] = lambda: None
    """Called when any wait in a queue of ours is over. It may raise."""
    discarded: list[list["Sample"]] = field(default_factory=list)
    """The engine adds each response that was paid for and that it does not return."""


@dataclass(kw_only=True)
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
    cost_usd: float | None = None
    policy_id: str | None = None
    version_start: int | None = None
    version_end: int | None = None
    unsent: Sequence[str] = ()
    """The sampling fields that a chat endpoint chose for itself, so that their columns are null."""

    def columns(self) -> dict[str, Any]:
        columns = vars(self) | dict.fromkeys(self.unsent)
        del columns["unsent"]
        return columns

    def stamp(self, policy: Policy) -> None:
        """Every engine samples a reply wholly from one policy."""
        self.policy_id = policy.policy_id
        self.version_start = self.version_end = policy.version


def tokens_used(request: SampleRequest, samples: Sequence[Sample]) -> tuple[int, int]:
    """Of the prompt, which counts once, and of the replies. Estimated where no usage is given."""
    prompt = samples[0].prompt_tokens if samples else None
    if prompt is None:
        prompt = sum(len(message["content"]) for message in request.messages) // _CHARS_A_TOKEN
    return prompt, sum(
        len(own.completion or "") // _CHARS_A_TOKEN
        if own.completion_tokens is None
        else own.completion_tokens
        for own in samples
    )


@dataclass(frozen=True)
class LaunchPlan:
    """What will be asked of an engine, which a server must know from its start."""

    logs: Path
    """A folder in the run's own."""
    adapter_rank: int | None = None
    """The highest of any adapter."""
    overlaps: bool = False
    """Policies change while requests are in flight."""
    whole_weights: bool = False
    sleeps: bool = False
    role: str = "policy"
    gpu_shares: Mapping[str, float] = field(default_factory=dict)
    """For each card that is shared, how much of its memory one server may take."""
    server_args: Sequence[str] | None = None
    """In place of its own `server.args`, for a server that several roles use."""
    of_policy: "LaunchPlan | None" = None
    """In a judge's or rewriter's: the policy's, which decides if they can use one server."""
    adapter_tag: str | None = None
    """Engines with the same one use one copy of an adapter on the servers that they share."""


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

    def share_servers(self, other: "Engine") -> None:  # noqa: B027
        """Before either is launched: both use the servers that the first of them starts."""

    def launch(self, plan: LaunchPlan) -> None:  # noqa: B027
        """Starts any process that the engine needs. `close` ends it, whatever happened here."""

    @abstractmethod
    async def use_policy(self, policy: Policy) -> None:
        """Comes before the first request, and then at any time. It wakes a sleeping engine.

        Requests that start after it returns use this policy. One that is in flight keeps its own,
        unless it has to be tried again.
        """

    @abstractmethod
    async def sample(self, request: SampleRequest) -> list[Sample]:
        """At least one stamped sample, perhaps fewer than asked for, or RequestError."""

    async def sleep(self) -> None:  # noqa: B027
        """Lets requests end, and frees the device memory that is ours. New ones wait for `wake`."""

    async def wake(self) -> None:  # noqa: B027
        """With the policy that it had. It does nothing to an engine that is awake."""

    @abstractmethod
    async def close(self) -> None: ...

    def share_limits(self, place: int, among: int) -> None:  # noqa: B027
        """It is one of so many engines that use its servers, and takes its part of the limits."""

    def most_per_request(self, sampling: SamplingSettings) -> int:
        return sampling.group_size
