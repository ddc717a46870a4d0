"""Reads Atropos's two kinds of file, a group a line.

A group file has `tokens`, `masks` and `scores`, and perhaps more. A letter-counting dump has
`item_id`, and `rollouts` with their conversations.
"""

import json
import math
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import mean
from typing import Any

import numpy as np

from rollmill.pipeline import limits
from rollmill.pipeline.datasets.importer.conversations import (
    Exchange,
    TokenDecoder,
    last_exchange,
    parse_chat_text,
    read_turns,
)
from rollmill.pipeline.datasets.importer.episodes import has_tool_calls, read_conversation
from rollmill.pipeline.hashing import stable_hash
from rollmill.pipeline.inputs.records import json_value
from rollmill.pipeline.inputs.rows import BadRowError, Row
from rollmill.schemas.records import Message

_SMALL_FIELD_CHARS = 512

GROUP_COLUMNS = ("tokens", "masks", "scores", "messages", "inference_logprobs")
_MASKED = -100
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)

DUMP_COLUMNS = ("item_id", "rollouts")
_DUMP_FIELDS = (
    "conversation",
    "score",
    "expected_counts",
    "difficulty_level",
    "group_average_score",
)


@dataclass(frozen=True)
class ImportedGroup:
    env: str
    rollouts: list[dict[str, Any]]
    """Columns of `rollouts`, with `metadata` not yet as JSON text."""
    payload: dict[str, Any] = field(default_factory=dict)
    pass_rate: float | None = None
    """Where the file states one that the rollouts do not show."""
    original_prompt: list[Message] | None = None

    def __post_init__(self) -> None:
        for index, rollout in enumerate(self.rollouts):
            replies = (own for own in rollout.get("messages", ()) if own["role"] == "assistant")
            for reply in (rollout["completion"] or "", *(own["content"] for own in replies)):
                if fault := limits.reply_fault(reply):
                    raise BadRowError(f"in rollout {index}, {fault}")


def read_group(row: Row, decoder: TokenDecoder | None, correct_from: float | None) -> ImportedGroup:
    if not (isinstance(listed := row.get("tokens"), list) and listed):
        raise BadRowError("`tokens` is not a list with one entry for each rollout")
    size = len(listed)
    tokens, masks, scores, messages, logprobs = (
        _per_rollout(row, name, size) for name in GROUP_COLUMNS
    )
    rewards = [finite_number(score, f"`scores`[{index}]") for index, score in enumerate(scores)]
    known = {row.column(name) for name in GROUP_COLUMNS}
    own = {k: value for k, value in row.fields.items() if k not in known and value is not None}
    tools = own.pop("tools") if _is_tools_of_each(own.get("tools"), messages) else [None] * size

    rollouts: list[dict[str, Any]] = []
    unused = []
    for index, verdict in enumerate(_verdicts(rewards, correct_from)):
        columns = _sequence(tokens[index], masks[index], logprobs[index], index)
        turns = _as_objects(messages[index])
        if has_tool_calls(turns) or tools[index] not in (None, "[]"):
            columns |= _episode(turns, tools[index], index)
            found, rest = Exchange(columns["task_prompt"], columns["completion"]), None
        else:
            found, rest = _exchange(turns, index)
        prompt, reply = columns["prompt_token_ids"], columns["completion_token_ids"]
        if decoder:
            decoder.check(tokens[index], found.reply, row.where)
            if found.reply is None:
                found, rest = decoder.exchange(prompt, reply), None
        columns |= {"task_prompt": found.prompt, "completion": found.reply}
        columns["metadata"] = _message_rewards(turns)
        rollouts.append(columns | verdict | {"prompt_hash": stable_hash(found.prompt or prompt)})
        unused.append(rest or found.later or None)

    payload = {"unused_messages": unused} if any(unused) else {}
    for name, value in own.items():
        values = value if isinstance(value, list) and len(value) == size else [value] * size
        if all(map(is_small, values)):
            for rollout, share in zip(rollouts, values, strict=True):
                rollout["metadata"][name] = share
        else:
            payload[name] = value
    return ImportedGroup("atropos", rollouts, payload)


def _is_tools_of_each(value: Any, messages: list[Any]) -> bool:
    """As `export` writes them. Atropos has no such key, so any other is the user's own."""
    if not (isinstance(value, list) and len(value) == len(messages) and all(messages)):
        return False
    return all(isinstance(own, str) and own.startswith(("[]", "[{")) for own in value)


def _as_objects(messages: Any) -> Any:
    """In Parquet, a message that may have tool calls is JSON text."""
    if isinstance(messages, list) and all(isinstance(own, str) for own in messages):
        with suppress(ValueError, RecursionError):
            return json_value([json.loads(own) for own in messages])
    return messages


def _episode(messages: Any, tools: Any, index: int) -> dict[str, Any]:
    try:
        return read_conversation(messages, tools).columns()
    except BadRowError as refusal:
        raise BadRowError(f"in `messages`[{index}], {refusal}") from None


def _per_rollout(row: Row, name: str, size: int) -> list[Any]:
    value = row.get(name)
    if name in ("messages", "inference_logprobs") and value in (None, []):
        return [None] * size
    if not isinstance(value, list):
        raise BadRowError(f"it has no `{name}`" if value is None else f"`{name}` is not a list")
    if len(value) != size:
        raise BadRowError(f"`{name}` is of {len(value)} rollouts, and `tokens` of {size}")
    return value


def _verdicts(rewards: list[float], correct_from: float | None) -> list[dict[str, Any]]:
    """A reward on an unknown scale says who did better in its group, and not who was right."""
    if correct_from is None:
        middle = mean(rewards)  # exact, so that equal rewards all score 0
        return [{"reward": r, "score": r - middle, "score_kind": "relative"} for r in rewards]
    return [
        {"reward": r, "score": float(r >= correct_from), "correct": r >= correct_from}
        for r in rewards
    ]


def _sequence(tokens: Any, masks: Any, logprobs: Any, index: int) -> dict[str, Any]:
    """The prompt is all that precedes the first token that is trained on."""
    ids, labels = _integers(tokens, f"`tokens`[{index}]"), _integers(masks, f"`masks`[{index}]")
    if ids.min() < 0 or ids.max() >= 2**31:
        raise BadRowError(f"`tokens`[{index}] has a number that is no token id")
    if len(labels) != len(ids):
        raise BadRowError(f"`masks`[{index}] is {len(labels)} long, and its tokens {len(ids)}")
    trained = labels != _MASKED
    if len(odd := np.flatnonzero(trained & (labels != ids))):
        raise BadRowError(
            f"`masks`[{index}][{odd[0]}] is {labels[odd[0]]}, which is neither {_MASKED} nor "
            f"its token, {ids[odd[0]]}"
        )
    start = int(trained.argmax()) if trained.any() else len(ids)
    return {
        "prompt_token_ids": ids[:start].tolist(),
        "completion_token_ids": ids[start:].tolist(),
        "loss_mask": None if trained[start:].all() else trained[start:].tolist(),
        "logprobs": _reply_logprobs(logprobs, start, len(ids), f"`inference_logprobs`[{index}]"),
        "prompt_tokens": start,
        "completion_tokens": int(trained.sum()),
    }


def _integers(values: Any, name: str) -> np.ndarray:
    if not (isinstance(values, list) and values):
        raise BadRowError(f"{name} is {'empty' if values == [] else 'not a list'}")
    if set(map(type, values)) != {int} or max(map(abs, values)) >= 2**63:
        for value in values:
            if type(value) not in (int, float) or value != int(value) or abs(value) >= 2**63:
                raise BadRowError(f"{name} has {value!r:.40}, which is no token id")
    return np.array(values, np.int64)


def _reply_logprobs(logprobs: Any, start: int, length: int, name: str) -> list[float] | None:
    """They may cover the prompt too, or only the reply."""
    if logprobs in (None, []):
        return None
    if not isinstance(logprobs, list):
        raise BadRowError(f"{name} is not a list")
    if len(logprobs) not in (length, length - start):
        raise BadRowError(f"{name} is {len(logprobs)} long, and its tokens {length}")
    own = logprobs[start:] if len(logprobs) == length else logprobs
    values = [finite_number(value, f"a value of {name}") for value in own]
    if max(map(abs, values), default=0) > _LARGEST_FLOAT32:
        raise BadRowError(f"{name} has a value that float32 cannot hold")
    return values


def _message_rewards(messages: Any) -> dict[str, Any]:
    """In Atropos a message may have a `reward` of its own."""
    listed = messages if isinstance(messages, list) else [messages]
    rewards = [turn.get("reward") for turn in listed if isinstance(turn, dict)]
    return {"message_rewards": rewards} if any(own is not None for own in rewards) else {}


def _exchange(messages: Any, index: int) -> tuple[Exchange, Any]:
    """Also gives back a whole text in which the reply cannot be told from the prompt."""
    if not messages:
        return Exchange(), None
    whole = messages
    if not isinstance(messages, str):
        listed = [messages] if isinstance(messages, dict) else messages
        turns = read_turns(listed, f"`messages`[{index}]", also_kept=["reward"])
        if [turn["role"] for turn in turns] != ["user"]:
            return last_exchange(turns), None
        whole = turns[0]["content"]
    turns = parse_chat_text(whole)
    return last_exchange(turns), None if turns else whole


def read_dump(row: Row) -> ImportedGroup:
    listed = row.get("rollouts")
    if not (isinstance(listed, list) and listed and all(isinstance(one, dict) for one in listed)):
        raise BadRowError("`rollouts` is not a list of one or more objects")
    known = {row.column(name) for name in DUMP_COLUMNS}
    shared = {name: value for name, value in row.fields.items() if name not in known}
    item = row.get("item_id")
    rollouts = [
        _dump_rollout(shared | one, f"`rollouts`[{index}]")
        | {"task_id": None if item is None else str(item)}
        for index, one in enumerate(listed)
    ]
    # The wrong answers were never written, so only the stated average knows of them.
    if (rate := (shared | listed[0]).get("group_average_score")) is not None:
        rate = finite_number(rate, "`group_average_score`")
        if not 0 <= rate <= 1:
            raise BadRowError(f"`group_average_score` is {rate}, not a pass rate from 0 to 1")
    return ImportedGroup("letter-counting", rollouts, pass_rate=rate)


def _dump_rollout(given: dict[str, Any], name: str) -> dict[str, Any]:
    found = last_exchange(read_turns(given.get("conversation"), f"the `conversation` of {name}"))
    if found.reply is None:
        raise BadRowError(f"the `conversation` of {name} lacks its prompt or the assistant's reply")
    reward = finite_number(given.get("score"), f"the `score` of {name}")
    if (level := given.get("difficulty_level")) is not None:
        level = finite_number(level, f"the `difficulty_level` of {name}")
        if not (level.is_integer() and 0 <= level < 2**31):
            raise BadRowError(f"the `difficulty_level` of {name} is {level}, which is no level")
    metadata = {key: value for key, value in given.items() if key not in _DUMP_FIELDS}
    if found.later:
        metadata["unused_messages"] = found.later
    if "target_letters" in metadata:
        metadata["letters"] = metadata.pop("target_letters")
    return {
        "task_prompt": found.prompt,
        "prompt_hash": stable_hash(found.prompt),
        "completion": found.reply,
        "answer": _dump_answer(given.get("expected_counts"), name),
        "level": None if level is None else int(level),
        "correct": reward > 0,
        "score": float(reward > 0),
        "reward": reward,
        "metadata": metadata,
    }


def _dump_answer(counts: Any, name: str) -> str | None:
    """As the letter-counting environment writes it: a bare count for one letter."""
    if counts is None:
        return None
    if not (isinstance(counts, dict) and counts):
        raise BadRowError(f"the `expected_counts` of {name} is not an object of letters' counts")
    stated = {letter: count for letter, count in counts.items() if count is not None}
    whole = {k: int(finite_number(count, f"a count of {name}")) for k, count in stated.items()}
    return json.dumps(next(iter(whole.values())) if len(whole) == 1 else whole)


def finite_number(value: Any, name: str) -> float:
    if isinstance(value, int | float) and abs(value) < 1e300 and math.isfinite(value):
        return float(value)
    raise BadRowError(
        f"{name} is {'missing or NaN' if value is None else f'{value!r:.40}'}, not a finite number"
    )


def is_small(value: Any) -> bool:
    is_long_list = isinstance(value, list) and len(value) > _SMALL_FIELD_CHARS
    return not is_long_list and len(str(value)) <= _SMALL_FIELD_CHARS
