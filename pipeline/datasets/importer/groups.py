"""A line of a group file: `tokens`, `masks` and `scores`, and perhaps more."""

from statistics import mean
from typing import Any

import numpy as np

from rollmill.pipeline.datasets.importer.conversations import (
    Exchange,
    exchange_of,
    marked_turns,
    read_turns,
)
from rollmill.pipeline.datasets.importer.decoder import Decoder
from rollmill.pipeline.datasets.importer.lines import Line, is_small, number
from rollmill.pipeline.hashing import stable_hash
from rollmill.pipeline.inputs.rows import BadRowError, Row

COLUMNS = ("tokens", "masks", "scores", "messages", "inference_logprobs")
_MASKED = -100
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def read_group(row: Row, decoder: Decoder | None, correct_from: float | None) -> Line:
    if not (isinstance(listed := row.get("tokens"), list) and listed):
        raise BadRowError("`tokens` is not a list with one entry for each rollout")
    size = len(listed)
    tokens, masks, scores, messages, logprobs = (_each(row, name, size) for name in COLUMNS)
    rewards = [number(score, f"`scores`[{place}]") for place, score in enumerate(scores)]
    known = {row.column(name) for name in COLUMNS}
    own = {k: value for k, value in row.fields.items() if k not in known and value is not None}

    rollouts: list[dict[str, Any]] = []
    unused = []
    for place, verdict in enumerate(_verdicts(rewards, correct_from)):
        columns = _sequence(tokens[place], masks[place], logprobs[place], place)
        found, rest = _exchange(messages[place], place)
        prompt, reply = columns["prompt_token_ids"], columns["completion_token_ids"]
        if decoder:
            decoder.check(tokens[place], found.reply, row.where)
            if found.reply is None:
                found, rest = decoder.exchange(prompt, reply), None
        columns |= {"task_prompt": found.prompt, "completion": found.reply}
        columns["metadata"] = _message_rewards(messages[place])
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
    return Line("atropos", rollouts, payload)


def _each(row: Row, name: str, size: int) -> list[Any]:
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


def _sequence(tokens: Any, masks: Any, logprobs: Any, place: int) -> dict[str, Any]:
    """The prompt is all that precedes the first token that is trained on."""
    ids, labels = _integers(tokens, f"`tokens`[{place}]"), _integers(masks, f"`masks`[{place}]")
    if ids.min() < 0 or ids.max() >= 2**31:
        raise BadRowError(f"`tokens`[{place}] has a number that is no token id")
    if len(labels) != len(ids):
        raise BadRowError(f"`masks`[{place}] is {len(labels)} long, and its tokens {len(ids)}")
    trained = labels != _MASKED
    if len(odd := np.flatnonzero(trained & (labels != ids))):
        raise BadRowError(
            f"`masks`[{place}][{odd[0]}] is {labels[odd[0]]}, which is neither {_MASKED} nor "
            f"its token, {ids[odd[0]]}"
        )
    start = int(trained.argmax()) if trained.any() else len(ids)
    return {
        "prompt_token_ids": ids[:start].tolist(),
        "completion_token_ids": ids[start:].tolist(),
        "loss_mask": None if trained[start:].all() else trained[start:].tolist(),
        "logprobs": _of_the_reply(logprobs, start, len(ids), f"`inference_logprobs`[{place}]"),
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


def _of_the_reply(logprobs: Any, start: int, length: int, name: str) -> list[float] | None:
    """They may cover the prompt too, or only the reply."""
    if logprobs in (None, []):
        return None
    if not isinstance(logprobs, list):
        raise BadRowError(f"{name} is not a list")
    if len(logprobs) not in (length, length - start):
        raise BadRowError(f"{name} is {len(logprobs)} long, and its tokens {length}")
    own = logprobs[start:] if len(logprobs) == length else logprobs
    values = [number(value, f"a value of {name}") for value in own]
    if max(map(abs, values), default=0) > _LARGEST_FLOAT32:
        raise BadRowError(f"{name} has a value that float32 cannot hold")
    return values


def _message_rewards(messages: Any) -> dict[str, Any]:
    """In Atropos a message may have a `reward` of its own."""
    listed = messages if isinstance(messages, list) else [messages]
    rewards = [turn.get("reward") for turn in listed if isinstance(turn, dict)]
    return {"message_rewards": rewards} if any(own is not None for own in rewards) else {}


def _exchange(messages: Any, place: int) -> tuple[Exchange, Any]:
    """Also gives back a whole text in which the reply cannot be told from the prompt."""
    if not messages:
        return Exchange(), None
    whole = messages
    if not isinstance(messages, str):
        listed = [messages] if isinstance(messages, dict) else messages
        turns = read_turns(listed, f"`messages`[{place}]", also_kept=["reward"])
        if [turn["role"] for turn in turns] != ["user"]:
            return exchange_of(turns), None
        whole = turns[0]["content"]
    turns = marked_turns(whole)
    return exchange_of(turns), None if turns else whole
