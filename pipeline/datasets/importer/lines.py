"""Reads each line of a file as what its keys say: an Atropos group, a dump or an example."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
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
from rollmill.pipeline.datasets.importer.examples import EXAMPLE_COLUMNS, is_example, read_examples
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.hashing import stable_hash
from rollmill.pipeline.inputs.column_names import KnownColumns, list_names
from rollmill.pipeline.inputs.dataset_splits import Purpose
from rollmill.pipeline.inputs.reader import read_raw_rows
from rollmill.pipeline.inputs.records import UnreadableRow, is_blank
from rollmill.pipeline.inputs.rows import BadRowError, Row
from rollmill.pipeline.inputs.source import Source

log = logging.getLogger(__name__)

_SKIPS_SHOWN = 5
_KNOWN = (*GROUP_COLUMNS, *DUMP_COLUMNS, *EXAMPLE_COLUMNS)
_VERDICTS = KnownColumns(["correct", "reward", "score"])
_MEDIA = ("images", "image", "videos", "audios")
_TRUTHS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_PREFERENCE: list[dict[str, Any]] = [
    {"score": score, "reward": score, "score_kind": "relative", "variant": "pair"}
    for score in (1.0, -1.0)
]


def read_groups(
    source: Source,
    decoder: TokenDecoder | None,
    correct_from: float | None,
    skip_bad: bool,
    counts: Counter[str],
    *,
    plain_text: bool = False,
    purpose: Purpose = None,
) -> Iterator[ImportedGroup]:
    """At least one, or else an InputError."""
    any_usable = False
    known = KnownColumns([*_KNOWN, *source.columns.values()])
    for record in read_raw_rows(source, known, purpose):
        try:
            if isinstance(record, UnreadableRow):
                raise BadRowError(record.cause)
            row = Row(record.fields, record.where, source.columns, faults=record.faults)
            group = _read(row, decoder, correct_from, plain_text)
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
    row: Row, decoder: TokenDecoder | None, correct_from: float | None, plain_text: bool
) -> ImportedGroup:
    is_plain = is_example(row) and not row.column("masks", "scores")
    if (tokens := row.column("tokens")) and (isinstance(row.fields[tokens], list) or not is_plain):
        return read_group(row, decoder, correct_from)
    if row.get("rollouts") is not None:
        return read_dump(row)
    if is_plain:
        return _examples(row, correct_from, plain_text)
    raise BadRowError(
        "it has neither the `tokens` of an Atropos group, the `messages` or `conversations` of a "
        "conversation, `prompt` and `completion`, `instruction` and `output`, `chosen` and "
        "`rejected`, `text`, nor the `rollouts` of a letter-counting dump, but "
        f"{list_names(row.fields) or 'nothing'}. Name yours with --columns, as in prompt=NAME"
    )


def _examples(row: Row, correct_from: float | None, plain_text: bool) -> ImportedGroup:
    """A group of one, or a preference pair."""
    for name in _MEDIA:
        if row.get(name):
            raise BadRowError(f"it has `{name}`, and only text can be stored")
    if row.fields.get("chat_template_kwargs"):
        _warn_of_template_arguments()
    found = read_examples(row, plain_text=plain_text)
    verdicts = _PREFERENCE if len(found) > 1 else [_verdict(row, correct_from)]
    shared: dict[str, Any] = {}
    if (task_id := row.get("task_id", "id")) is not None:
        shared["task_id"] = str(task_id)
    rest = {k: own for k, own in row.fields.items() if k not in row.used and not is_blank(own)}
    shared["metadata"] = {name: own for name, own in rest.items() if is_small(own)}
    pairs = zip(found, verdicts, strict=True)
    rollouts = [example.columns() | verdict | shared for example, verdict in pairs]
    for own in rollouts:
        own["prompt_hash"] = stable_hash(own["task_prompt"] or own["prefill"] or own["completion"])
    payload = {name: own for name, own in rest.items() if name not in shared["metadata"]}
    original = found[0].original_prompt
    return ImportedGroup("conversations", rollouts, payload, original_prompt=original)


@cache
def _warn_of_template_arguments() -> None:
    log.warning(
        "The column `chat_template_kwargs` is not applied. For all rows alike, train with --set "
        "policy.chat_template_kwargs=..."
    )


def _verdict(row: Row, correct_from: float | None) -> dict[str, Any]:
    """One that has none is a worked example, which counts in no pass rate."""
    column, stated = row.column("reward", "score"), row.get("correct")
    if stated is None and (label := row.column("label")):  # as in KTO
        written = str(row.fields[label]).strip().lower()
        if written in (_TRUTHS if row.column("completion") else ("true", "false")):
            stated = row.take(label)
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
