"""The `Engine` interface, and the requests and samples that pass through it."""

import json
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rollmill.pipeline.hashing import stable_hash
from rollmill.pipeline.models.policy import Policy
from rollmill.pipeline.models.token_sequence import TokenSequence
from rollmill.pipeline.recipe.engine import EngineSettings, SamplingSettings
from rollmill.pipeline.text import storable
from rollmill.schemas.records import JsonSchema, Message, Segment, ToolCall, ToolSchema

_CHARS_PER_TOKEN = 3


class SampledSegment(NamedTuple):
    """One request's part of a reply."""

    prompt_tokens: int
    start: int
    """The reply's tokens before it."""
    token_ids: list[int]
    logprobs: list[float]
    policy_id: str
    version: int
    finish_reason: str | None
    """None if the reply goes on."""
    source: str = ""
    """A hash of the reply's prompt, seed and `logprobs_mode`. No other reply goes on from it."""

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


@dataclass
class SampleRequest:
    """Asks for `count` completions of one prompt."""

    messages: list[Message]
    """The whole conversation so far."""
    sampling: SamplingSettings
    count: int
    seed: int
    """Sample i is sampled with `seed + i`."""
    tools: Sequence[ToolSchema] = ()
    history: Sequence[int] = ()
    """The conversation's tokens to the end of its last reply, if the engine gave them. It extends
    these by the later messages alone, since to render it all again would give other tokens."""
    context_limit: int | None = None
    """For an engine that gives tokens: the most in prompt and reply together."""
    schema: JsonSchema | None = None
    """The engine holds the reply to it if it can. The caller validates the reply anyway."""
    top_tokens: int = 0
    """Asks for so many of the likeliest first tokens. The model is given no room to think."""
    given: Sequence[TokenSequence] = ()
    """For an engine that gives tokens: nothing is sampled, and each of these gets a `Sample` with
    the `logprobs` of the tokens in its mask, at temperature 1."""
    on_segment: Callable[[int, SampledSegment], None] | None = None
    """With it, an engine that gives tokens may sample in segments. It gets each one with its
    sample's index, but perhaps not those that end the request."""
    begun: Mapping[int, Sequence[SampledSegment]] = field(default_factory=dict)
    """By the sample's index: what `on_segment` got before a kill or a stop."""
    group_id: str = ""
    name: str = ""
    """Tells it from its group's other requests with these messages and this seed."""
    before_sending: Callable[[], None] = lambda: None
    """Called after a wait in the engine's queues. It may raise, which cancels the request."""
    discarded: list[list["Sample"]] = field(default_factory=list)
    """The engine adds each response that was paid for and that it does not return."""


@dataclass(kw_only=True)
class Sample:
    """One reply. Most of its fields are columns of a rollout."""

    completion: str | None = None
    tool_calls: Sequence[ToolCall] = ()
    """Only where the request had tools, and the reply was not cut off. Their ids are unique in
    the conversation, and the same for the same request and reply."""
    content: str | None = None
    """With `tool_calls`: the completion without them."""
    provider_fields: dict[str, Any] | None = None
    """What a chat endpoint wants back with this reply in later turns."""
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
    segments: Sequence[Segment] = ()
    """Where more than one policy sampled it: the part of each."""
    fields: str | None = None
    unsent: Sequence[str] = ()
    """The sampling fields that a chat endpoint chose for itself, so that their columns are null."""
    top_logprobs: Sequence[tuple[str, float]] = ()
    """Where the request had `top_tokens`: each one's text and log-probability."""

    def columns(self) -> dict[str, Any]:
        columns = vars(self) | dict.fromkeys(self.unsent)
        del columns["unsent"], columns["tool_calls"], columns["content"], columns["provider_fields"]
        del columns["top_logprobs"], columns["segments"]
        return columns

    def message(self) -> Message:
        message: Message = {"role": "assistant", "content": self.completion}
        if self.tool_calls:
            message |= {"content": self.content or "", "tool_calls": list(self.tool_calls)}
        if self.provider_fields:
            message["provider_fields"] = self.provider_fields
        return message

    def reply_tokens(self) -> int:
        """Estimated if no usage is given."""
        if self.completion_tokens is None:
            return estimated_tokens([self.message()])
        return self.completion_tokens

    def stamp(self, policy: Policy) -> None:
        self.policy_id = policy.policy_id
        self.version_start = self.version_end = policy.version


def with_ids(calls: Sequence[ToolCall], messages: list[Message]) -> list[ToolCall]:
    """A call keeps its id unless that is taken. Ours have the nine characters Mistral demands."""
    taken = set()
    if any(call.get("id") for call in calls):
        taken = {call["id"] for message in messages for call in message.get("tool_calls") or ()}
    numbered = []
    for index, call in enumerate(calls):
        ours = stable_hash(len(messages), index)[:9]
        given = call.get("id")
        call_id = storable(given) if given and isinstance(given, str) else ours
        numbered.append(call | {"id": ours if call_id in taken else call_id})
        taken.add(call_id)
    return numbered


def tokens_used(request: SampleRequest, samples: Sequence[Sample]) -> tuple[int, int]:
    """Prompt tokens, counted once, and completion tokens. Estimated if no usage is given."""
    prompt = samples[0].prompt_tokens if samples else None
    if prompt is None:
        schemas = len(json.dumps(list(request.tools))) if request.tools else 0
        prompt = schemas // _CHARS_PER_TOKEN + estimated_tokens(request.messages)
    return prompt, sum(sample.reply_tokens() for sample in samples)


def estimated_tokens(messages: Sequence[Message]) -> int:
    calls = (call for message in messages for call in message.get("tool_calls") or ())
    characters = sum(len(message["content"] or "") for message in messages)
    return (
        characters + sum(len(own["function"]["arguments"]) for own in calls)
    ) // _CHARS_PER_TOKEN


@dataclass(frozen=True)
class LaunchPlan:
    """What will be asked of an engine, which a server must know from its start."""

    logs: Path
    """A folder inside the run's."""
    adapter_rank: int | None = None
    """The highest rank of any LoRA adapter that will be loaded."""
    teacher_rank: int | None = None
    """In the policy's plan: the rank of the teacher's adapter, if it has one."""
    overlaps: bool = False
    """Policies change while requests are in flight."""
    whole_weights: bool = False
    """Policies replace all the weights."""
    sleeps: bool = False
    """It frees its GPU memory while the trainer runs."""
    role: str = "policy"
    gpu_shares: Mapping[str, float] = field(default_factory=dict)
    """For each GPU that is shared, how much of its memory one server may take."""
    server_args: Sequence[str] | None = None
    """In place of its own `server.args`, for a server that several roles use."""
    policy_plan: "LaunchPlan | None" = None
    """In a judge's or rewriter's plan: the policy's, which decides if they can share a server."""
    adapter_tag: str | None = None
    """Engines with the same one use one copy of an adapter on the servers that they share."""


@dataclass(frozen=True)
class EngineLoad:
    """The replies that an engine is asked for at this moment."""

    in_flight: Sequence[int] = ()
    """On each of its servers."""
    queued: int = 0
    """They wait for room on a server."""
    held: int = 0
    """They wait for a rate limit."""

    @property
    def replies(self) -> int:
        return sum(self.in_flight) + self.queued + self.held


class RequestError(Exception):
    """One request failed for good. The run goes on, and stores `status` for its rows.

    That is `request_failed`, which is tried again later, or `request_refused` or `prompt_too_long`.
    """

    def __init__(self, status: str, message: str) -> None:
        super().__init__(message)
        self.status = status


class Engine(ABC):
    """Samples from one model. A subclass sets `revision`, and implements the abstract methods.

    The order of calls is `launch`, `use_policy`, any number of concurrent `sample`s, and `close`.
    The coroutines all run on one event loop; the constructor and `launch` run in any thread.
    """

    revision: str
    """Identifies the base model: a commit, a hash of its files, or a provider's name for it."""
    tokenizer_hash: str | None = None
    template_hash: str | None = None
    logprobs_mode: str | None = None

    def __init__(self, settings: EngineSettings) -> None:
        self.settings = settings
        self.policy = Policy(0, "")
        self.counts: dict[str, float] = defaultdict(float)
        """Those that it can know of: the tokens of a reply or an episode that were
        `computed_again`, the `inexact_requests` of which it knows only some, and `preemptions`."""

    def share_servers(self, other: "Engine") -> None:  # noqa: B027
        """Before either is launched: both use the servers that the first of them starts."""

    def start_servers(self, plan: LaunchPlan) -> None:  # noqa: B027
        """Begins what `launch` would wait for, so that other engines can start meanwhile."""

    def launch(self, plan: LaunchPlan) -> None:  # noqa: B027
        """Starts any process that the engine needs. `close` ends it, whatever happened here."""

    @abstractmethod
    async def use_policy(self, policy: Policy) -> None:
        """Comes before the first request, and then at any time. It wakes a sleeping engine.

        Requests and segments that start after it returns use this policy. One that is in flight
        keeps its own, unless it has to be tried again.
        """

    @abstractmethod
    async def sample(self, request: SampleRequest) -> list[Sample]:
        """At least one stamped sample, perhaps fewer than asked for, or RequestError.

        It may take any length of time. Queues, retries and time limits are the engine's business.
        """

    async def sample_in_batch(self, request: SampleRequest) -> list[Sample] | None:
        """As `sample`, priced and charged for. None if it is not for a provider's batch."""
        return None

    def load(self) -> EngineLoad | None:
        """None if it cannot tell. Any thread may ask."""
        return None

    async def wait_for_room(self) -> None:  # noqa: B027
        """Returns when no reply waits for room in a server's KV cache."""

    async def sleep(self) -> None:  # noqa: B027
        """Waits for segments in flight, then frees GPU memory. New ones wait for `wake`."""

    async def wake(self) -> None:  # noqa: B027
        """Loads the policy that it had again. It does nothing to an engine that is awake."""

    @abstractmethod
    async def close(self) -> None: ...

    def share_limits(self, rank: int, workers: int) -> None:  # noqa: B027
        """Several workers use its servers: it takes its part of the concurrency and rate limits."""

    def max_samples_per_request(self, sampling: SamplingSettings) -> int:
        """The largest `count` that a request may have."""
        return sampling.group_size
