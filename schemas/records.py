"""One record type a table. Field order and annotations define the Arrow schema.

To add a column, add a field with a default, and set it where the record is made. Every file of a
table has the same columns, so that is a new format version: tests/schemas/test_tables.py then
fails, and lists what else it needs. docs/run-folder.md says what each column means.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self, TypedDict

import pyarrow as pa

Message = dict[str, Any]
"""In OpenAI's shape: `role`, `content` and, after a prompt, `tool_calls` or `tool_call_id`."""
ToolCall = dict[str, Any]
"""`id`, `type` and `function`, which has the `name` and, as JSON text, the `arguments`.

A call that could not be parsed has an empty name, and the model's text for its arguments.
"""
ToolSchema = dict[str, Any]
"""`type` and `function`, which has the `name`, `description` and `parameters`."""
JsonSchema = dict[str, Any]
StopReason = Literal["done", "max_turns", "max_tokens", "max_tool_calls", "timeout", "error"]


class Segment(TypedDict):
    """A stretch of what follows a prompt: one request's tokens, or the environment's answer."""

    length: int | None
    """In tokens. None where a chat endpoint does not count them."""
    origin: Literal["sampled", "environment"]
    version: int | None
    policy_id: str | None


_TEXT = pa.string()
_TOOL_CALL = pa.struct(
    {"id": _TEXT, "type": _TEXT, "function": pa.struct({"name": _TEXT, "arguments": _TEXT})}
)
_MESSAGE = pa.struct(
    {"role": _TEXT, "content": _TEXT, "tool_calls": pa.list_(_TOOL_CALL), "tool_call_id": _TEXT}
)
_SEGMENT = pa.struct(
    {"length": pa.int32(), "origin": _TEXT, "version": pa.int32(), "policy_id": _TEXT}
)

Text = Annotated[str, pa.string()]
Bool = Annotated[bool, pa.bool_()]
Int32 = Annotated[int, pa.int32()]
Int64 = Annotated[int, pa.int64()]
Float64 = Annotated[float, pa.float64()]
Timestamp = Annotated[datetime, pa.timestamp("us", tz="UTC")]
Messages = Annotated[
    list[Message], pa.list_(pa.struct([("role", pa.string()), ("content", pa.string())]))
]
Conversation = Annotated[list[Message], pa.list_(_MESSAGE)]
Segments = Annotated[list[Segment], pa.list_(_SEGMENT)]
TokenIds = Annotated[list[int], pa.list_(pa.int32())]
Logprobs = Annotated[list[float], pa.list_(pa.float32())]
Mask = Annotated[list[bool], pa.list_(pa.bool_())]
Texts = Annotated[list[str], pa.list_(pa.string())]


def plain_messages(messages: Iterable[Message]) -> list[Message]:
    """Stored ones as they were written: Arrow gives each message every key, null or not."""
    return [
        {key: value for key, value in message.items() if value is not None or key == "content"}
        for message in messages
    ]


def _now() -> datetime:
    return datetime.now(UTC)


@dataclass(kw_only=True)
class Rollout:
    """One episode of one task. A plain answer is an episode of one turn."""

    run_id: Text
    rollout_id: Text
    group_id: Text
    task_id: Text
    task_index: Int64
    task_hash: Text
    prompt_hash: Text
    sample_index: Int32
    group_size: Int32
    group_seq: Int64 = 0
    env: Text
    level: Int32 | None = None
    ladder_level: Int32 | None = None
    round: Int32
    source: Text = "sampled"
    parent_rollout_id: Text | None = None

    prompt: Messages
    task_prompt: Messages
    variant: Text = "plain"
    prefill: Text = ""
    completion: Text | None = None
    answer: Text | None = None
    given_answer: Text | None = None

    prompt_token_ids: TokenIds | None = None
    completion_token_ids: TokenIds | None = None
    logprobs: Logprobs | None = None
    loss_mask: Mask | None = None

    engine: Text | None = None
    model: Text | None = None
    tokenizer_hash: Text | None = None
    temperature: Float64 | None = None
    top_p: Float64 | None = None
    top_k: Int32 | None = None
    logprobs_mode: Text | None = None
    policy_id: Text | None = None
    version_start: Int32 | None = None
    version_end: Int32 | None = None

    finish_reason: Text | None = None
    status: Text = "ok"
    error: Text | None = None
    format_error: Text | None = None
    correct: Bool | None = None
    score: Float64 | None = None
    score_kind: Text = "binary"
    reward: Float64 | None = None
    reward_parts: Text | None = None
    pass_rate: Float64 | None = None

    kept: Bool = False
    drop_reason: Text | None = None
    removed: Bool = False
    inclusion_probability: Float64 = 1.0

    prompt_tokens: Int32 | None = None
    completion_tokens: Int32 | None = None
    latency_s: Float64 | None = None
    cost_usd: Float64 | None = None
    created_at: Timestamp = field(default_factory=_now)
    metadata: Text = "{}"

    messages: Conversation | None = None
    tools: Text | None = None
    turns: Int32 | None = None
    stop_reason: Text | None = None
    tool_call_count: Int32 = 0
    tool_error_count: Int32 = 0
    segments: Segments | None = None
    teacher_logprobs: Logprobs | None = None
    fields: Text | None = None
    row_number: Int64 | None = None

    def with_columns(self, columns: dict[str, Any]) -> Self:
        """As `dataclasses.replace`, unchecked and in a twentieth of the time."""
        row = object.__new__(type(self))
        row.__dict__ = self.__dict__ | columns
        return row


@dataclass(kw_only=True)
class EvalRollout(Rollout):
    """One answer to a held-out task."""

    eval_id: Text
    eval_set: Text
    opponent_policy_id: Text | None = None


@dataclass(kw_only=True)
class TaskRecord:
    """A task, with the data that is too bulky to repeat in each of its rollouts."""

    run_id: Text
    task_id: Text
    task_hash: Text
    prompt_hash: Text
    split: Text
    env: Text
    level: Int32 | None = None
    task_prompt: Messages
    original_prompt: Messages | None = None
    answer: Text | None = None
    metadata: Text = "{}"
    payload: Text | None = None
    columns: Text | None = None
    row_number: Int64 | None = None
    parent_rollout_id: Text | None = None


@dataclass(kw_only=True)
class Judgement:
    """One request to a model other than the policy, or a reply that `env.schema` rejected."""

    run_id: Text
    judgement_id: Text
    group_id: Text
    round: Int32
    role: Text
    kind: Text
    rollout_ids: Texts
    vote: Int32 = 0
    attempt: Int32 = 0
    prompt: Messages
    reply: Text | None = None
    cut_off: Bool = False
    status: Text = "ok"
    error: Text | None = None
    verdict: Text | None = None
    model: Text
    temperature: Float64 | None
    prompt_tokens: Int32 | None = None
    completion_tokens: Int32 | None = None
    latency_s: Float64 | None = None
    cost_usd: Float64 | None = None
    created_at: Timestamp = field(default_factory=_now)


@dataclass(kw_only=True)
class Metric:
    """One named measurement of a stage."""

    run_id: Text
    stage: Text
    round: Int32
    version: Int32 | None = None
    step: Int32 | None = None
    level: Int32 | None = None
    name: Text
    value: Float64 | None = None
    text: Text | None = None
    created_at: Timestamp = field(default_factory=_now)


Record = Rollout | TaskRecord | Judgement | Metric
