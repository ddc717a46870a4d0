"""Reads each line of a file as what its keys say: an Atropos group, a dump or a conversation."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rollmill.pipeline.datasets.importer.atropos import (
    DUMP_COLUMNS,
    GROUP_COLUMNS,
    ImportedGroup,
    finite_number,
    is_small,
    read_dump,
    read_group,
)
from rollmill.pipeline.datasets.importer.conversations import TokenDecoder
from rollmill.pipeline.datasets.importer.episodes import read_conversation
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.hashing import stable_hash
from rollmill.pipeline.inputs.column_names import KnownColumns, list_names
from rollmill.pipeline.inputs.reader import read_raw_rows
from rollmill.pipeline.inputs.records import RawRow, UnreadableRow, is_blank
from rollmill.pipeline.inputs.rows import BadRowError, Row
from rollmill.pipeline.inputs.source import Source

log = logging.getLogger(__name__)

_SKIPS_SHOWN = 5
_TURNS = ("messages", "conversations", "conversation")
_TOOLS = ("tools", "functions")
_KNOWN = KnownColumns([*GROUP_COLUMNS, *DUMP_COLUMNS, *_TURNS, *_TOOLS])
_VERDICTS = KnownColumns(["correct", "reward", "score"])
_MEDIA = ("images", "image", "videos", "audios")
_TRUTHS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def read_groups(
    source: Source,
    decoder: TokenDecoder | None,
    correct_from: float | None,
    skip_bad: bool,
    counts: Counter[str],
) -> Iterator[ImportedGroup]:
    """At least one, or else an InputError."""
    any_usable = False
    for record in read_raw_rows(source, _KNOWN):
        try:
            group = _read(record, decoder, correct_from)
        except BadRowError as refusal:
            problem = f"{record.where}: {refusal}."
            if not skip_bad:
                advice = "Nothing was imported. Fix the line, or give --skip-bad-lines."
                raise InputError(f"{problem} {advice}") from None
            counts["skipped_lines"] += 1
            if counts["skipped_lines"] <= _SKIPS_SHOWN:
                log.warning("Skipped %s", problem)
        else:
            any_usable = True
            yield group
    if not any_usable:
        raise InputError(f"{source.path} has no line that can be imported.")


def _read(
    record: RawRow | UnreadableRow, decoder: TokenDecoder | None, correct_from: float | None
) -> ImportedGroup:
    if isinstance(record, UnreadableRow):
        raise BadRowError(record.cause)
    row = Row(record.fields, record.where, faults=record.faults)
    if row.get("tokens") is not None:
        return read_group(row, decoder, correct_from)
    if row.get("rollouts") is not None:
        return read_dump(row)
    if row.column(*_TURNS) and not row.column("masks", "scores"):
        return _conversation(row, correct_from)
    raise BadRowError(
        "it has neither the `tokens` of an Atropos group, the `messages` or `conversations` of a "
        "conversation, nor the `rollouts` of a letter-counting dump, but "
        f"{list_names(row.fields) or 'nothing'} (`rollmill score` reads plain prompts and "
        "completions)"
    )


def _conversation(row: Row, correct_from: float | None) -> ImportedGroup:
    """A group of one."""
    for name in _MEDIA:
        if row.get(name):
            raise BadRowError(f"it has `{name}`, and only text can be stored")
    found = read_conversation(row.get(*_TURNS), row.get(*_TOOLS), row.get("system"))
    rollout = found.columns() | _verdict(row, correct_from)
    if (task_id := row.get("task_id", "id")) is not None:
        rollout["task_id"] = str(task_id)
    rest = {k: own for k, own in row.fields.items() if k not in row.used and not is_blank(own)}
    rollout["metadata"] = {name: own for name, own in rest.items() if is_small(own)}
    rollout["prompt_hash"] = stable_hash(rollout["task_prompt"])
    payload = {name: own for name, own in rest.items() if name not in rollout["metadata"]}
    return ImportedGroup("conversations", [rollout], payload, original_prompt=found.original_prompt)


def _verdict(row: Row, correct_from: float | None) -> dict[str, Any]:
    """One that has none is a worked example, which counts in no pass rate."""
    column, stated = row.column("reward", "score"), row.get("correct")
    if stated is None and isinstance(row.fields.get("label"), bool):  # as in KTO
        stated = row.take("label")
    reward = None if column is None else _reward(row.take(column), f"`{column}`")
    if correct_from is not None and reward is not None:
        correct = reward >= correct_from
    elif stated is not None:
        if (truth := _TRUTHS.get(str(stated).strip().lower())) is None:
            raise BadRowError(f"`correct` is {stated!r:.40}, not true or false")
        correct = truth
    elif correct_from is not None:
        raise BadRowError("it has no `reward` or `score` for --correct-from")
    elif reward is not None:
        # No bad line: skipping it would skip them all.
        raise InputError(
            f"{row.where} has a `{column}`, on a scale that is not known. Give --correct-from X: "
            "conversations from X up are then right, and SFT takes only those."
        )
    elif _VERDICTS.count_in(row.fields):
        raise BadRowError("its score is empty, so it is not known to be right")
    else:
        return {"correct": True, "score": 1.0, "reward": 1.0, "source": "demonstration"}
    reward = float(correct) if reward is None else reward
    return {"correct": correct, "score": float(correct), "reward": reward}


def _reward(value: Any, name: str) -> float:
    """A table's cell is text."""
    with suppress(TypeError, ValueError, OverflowError):
        value = float(value)
    return finite_number(value, name)
