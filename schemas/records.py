"""One record type a table. Field order and annotations define the Arrow schema.

Every file of a table must have the same columns, so a change here is a new format version.
docs/run-folder.md says what each column means. Records have no slots, since a `__dict__` is
copied and serialised several times as fast.
"""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Annotated, Any, Self

import pyarrow as pa

Message = dict[str, str]

Text = Annotated[str, pa.string()]
Flag = Annotated[bool, pa.bool_()]
Count = Annotated[int, pa.int32()]
Serial = Annotated[int, pa.int64()]
Number = Annotated[float, pa.float64()]
Moment = Annotated[datetime, pa.timestamp("us", tz="UTC")]
Messages = Annotated[
    list[Message], pa.list_(pa.struct([("role", pa.string()), ("content", pa.string())]))
]
TokenIds = Annotated[list[int], pa.list_(pa.int32())]
Logprobs = Annotated[list[float], pa.list_(pa.float32())]
Mask = Annotated[list[bool], pa.list_(pa.bool_())]
Texts = Annotated[list[str], pa.list_(pa.string())]


def _now() -> datetime:
    return datetime.now(UTC)


@dataclass(kw_only=True)
class Rollout:
    """One answer to one task."""

    run_id: Text
    rollout_id: Text
    group_id: Text
    task_id: Text
    task_index: Serial
    task_hash: Text
    prompt_hash: Text
    sample_index: Count
    group_size: Count
    group_seq: Serial = 0
    env: Text
    level: Count | None = None
    ladder_level: Count | None = None
    round: Count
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
    temperature: Number | None = None
    top_p: Number | None = None
    top_k: Count | None = None
    logprobs_mode: Text | None = None
    policy_id: Text | None = None
    version_start: Count | None = None
    version_end: Count | None = None

    finish_reason: Text | None = None
    status: Text = "ok"
    error: Text | None = None
    format_error: Text | None = None
    correct: Flag | None = None
    score: Number | None = None
    score_kind: Text = "binary"
    reward: Number | None = None
    reward_parts: Text | None = None
    pass_rate: Number | None = None

    kept: Flag = False
    drop_reason: Text | None = None
    removed: Flag = False
    inclusion_probability: Number = 1.0

    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    latency_s: Number | None = None
    cost_usd: Number | None = None
    created_at: Moment = field(default_factory=_now)
    metadata: Text = "{}"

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
    level: Count | None = None
    task_prompt: Messages
    original_prompt: Messages | None = None
    answer: Text | None = None
    metadata: Text = "{}"
    payload: Text | None = None


@dataclass(kw_only=True)
class Judgement:
    """One request to a model other than the policy, and its reply."""

    run_id: Text
    judgement_id: Text
    group_id: Text
    round: Count
    role: Text
    kind: Text
    rollout_ids: Texts
    vote: Count = 0
    attempt: Count = 0
    prompt: Messages
    reply: Text | None = None
    cut_off: Flag = False
    status: Text = "ok"
    error: Text | None = None
    verdict: Text | None = None
    model: Text
    temperature: Number | None
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    latency_s: Number | None = None
    cost_usd: Number | None = None
    created_at: Moment = field(default_factory=_now)


@dataclass(kw_only=True)
class Metric:
    """One named measurement of a stage."""

    run_id: Text
    stage: Text
    round: Count
    version: Count | None = None
    step: Count | None = None
    level: Count | None = None
    name: Text
    value: Number | None = None
    text: Text | None = None
    created_at: Moment = field(default_factory=_now)


Record = Rollout | TaskRecord | Judgement | Metric
