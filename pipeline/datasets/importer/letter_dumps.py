"""A line of a letter-counting dump: `item_id`, and `rollouts` with their conversations."""

import json
from typing import Any

from rollmill.pipeline.datasets.importer.conversations import exchange_of, read_turns
from rollmill.pipeline.datasets.importer.lines import Line, number
from rollmill.pipeline.hashing import stable_hash
from rollmill.pipeline.inputs.rows import BadRowError, Row

COLUMNS = ("item_id", "rollouts")
_READ = ("conversation", "score", "expected_counts", "difficulty_level", "group_average_score")


def read_dump(row: Row) -> Line:
    listed = row.get("rollouts")
    if not (isinstance(listed, list) and listed and all(isinstance(one, dict) for one in listed)):
        raise BadRowError("`rollouts` is not a list of one or more objects")
    known = {row.column(name) for name in COLUMNS}
    shared = {name: value for name, value in row.fields.items() if name not in known}
    item = row.get("item_id")
    rollouts = [
        _rollout(shared | one, f"`rollouts`[{place}]")
        | {"task_id": None if item is None else str(item)}
        for place, one in enumerate(listed)
    ]
    # The wrong answers were never written, so only the stated average knows of them.
    if (rate := (shared | listed[0]).get("group_average_score")) is not None:
        rate = number(rate, "`group_average_score`")
        if not 0 <= rate <= 1:
            raise BadRowError(f"`group_average_score` is {rate}, not a pass rate from 0 to 1")
    return Line("letter-counting", rollouts, pass_rate=rate)


def _rollout(given: dict[str, Any], name: str) -> dict[str, Any]:
    found = exchange_of(read_turns(given.get("conversation"), f"the `conversation` of {name}"))
    if found.reply is None:
        raise BadRowError(f"the `conversation` of {name} lacks its prompt or the assistant's reply")
    reward = number(given.get("score"), f"the `score` of {name}")
    if (level := given.get("difficulty_level")) is not None:
        level = number(level, f"the `difficulty_level` of {name}")
        if not (level.is_integer() and 0 <= level < 2**31):
            raise BadRowError(f"the `difficulty_level` of {name} is {level}, which is no level")
    metadata = {key: value for key, value in given.items() if key not in _READ}
    if found.later:
        metadata["unused_messages"] = found.later
    if "target_letters" in metadata:
        metadata["letters"] = metadata.pop("target_letters")
    return {
        "task_prompt": found.prompt,
        "prompt_hash": stable_hash(found.prompt),
        "completion": found.reply,
        "answer": _answer(given.get("expected_counts"), name),
        "level": None if level is None else int(level),
        "correct": reward > 0,
        "score": float(reward > 0),
        "reward": reward,
        "metadata": metadata,
    }


def _answer(counts: Any, name: str) -> str | None:
    """As the letter-counting environment writes it: a bare count for one letter."""
    if counts is None:
        return None
    if not (isinstance(counts, dict) and counts):
        raise BadRowError(f"the `expected_counts` of {name} is not an object of letters' counts")
    stated = {letter: count for letter, count in counts.items() if count is not None}
    whole = {k: int(number(count, f"a count of {name}")) for k, count in stated.items()}
    return json.dumps(next(iter(whole.values())) if len(whole) == 1 else whole)
