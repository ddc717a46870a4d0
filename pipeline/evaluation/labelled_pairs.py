"""Reads pairs of answers of which the better one is known."""

import logging
import re
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from rollmill.pipeline.envs.prompts import PROMPT_COLUMNS, read_prompt
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.rows import BadRowError, Row, read_rows
from rollmill.pipeline.inputs.source import Source
from rollmill.pipeline.scoring.judges.conversations import cut_at_user, text_of, turns_in
from rollmill.schemas.records import Message

log = logging.getLogger(__name__)

_NOUNS = ("output", "response", "answer", "completion")
_FIRST = tuple(f"{noun}_{place}" for noun in _NOUNS for place in "1a")
_SECOND = tuple(f"{noun}_{place}" for noun in _NOUNS for place in "2b")
_LABEL = ("label", "winner", "preferred", "preference")
_COLUMNS = (*PROMPT_COLUMNS, *_FIRST, *_SECOND, *_LABEL, "chosen", "rejected")
_LABEL_FORM = re.compile(rf"(?:(?:{'|'.join(_NOUNS)}|model)[ _-]?)?([012ab])(?:[.,]0{{1,2}})?")


@dataclass(frozen=True)
class LabelledPair:
    prompt: list[Message]
    first: str
    second: str
    label: int
    """+1 if `first` is the better, else -1: the sign of a comparison's outcome."""


def read_labels(source: Source) -> list[LabelledPair]:
    # Kappa is 0 for any judge if all labels are alike, so `chosen` takes each place in turn.
    chosen_places = cycle((1, -1))

    def parse(row: Row) -> LabelledPair:
        if row.get(*_FIRST, *_SECOND) is not None or row.get("chosen", "rejected") is None:
            first, second = _side(row, _FIRST), _side(row, _SECOND)
            label = _label(row)
        else:
            sides = _side(row, ("chosen",)), _side(row, ("rejected",))
            label = next(chosen_places)
            first, second = sides[::label]
        if first[0] and second[0] and first[0] != second[0]:
            raise BadRowError("its two answers follow different conversations")
        prompt = first[0] or read_prompt(row, judged=True).turns
        return LabelledPair(prompt, first[1], second[1], label)

    skipped: list[str] = []
    pairs = list(read_rows(source, parse, expected=_COLUMNS, on_skip=skipped.append))
    if skipped:
        log.warning("Skipped %d bad rows. The first: %s", len(skipped), skipped[0])
    return pairs


def _side(row: Row, names: tuple[str, ...]) -> tuple[list[Message], str]:
    """An answer, after the conversation that leads to it if its column holds that too."""
    value: Any = row.get(*names)
    if value is None:
        raise BadRowError(f"it has no {names[0]}")
    turns = turns_in([value] if isinstance(value, dict) else value)
    if turns is None:
        return [], text_of(value, names[0])
    if not turns or turns[-1]["role"] != "assistant":
        raise BadRowError(f"its {names[0]} does not end with the assistant's answer")
    return cut_at_user(turns)[0] if len(turns) > 1 else [], turns[-1]["content"]


def _label(row: Row) -> int:
    if (value := row.get(*_LABEL)) is None:
        raise BadRowError("it has no label")
    if not (match := _LABEL_FORM.fullmatch(str(value).strip().casefold())):
        raise BadRowError(f"its label is {value!r:.40}, not 1, 2, A or B")
    if match[1] == "0":
        # Not a row to skip: if the file counts from 0, every 1 in it would be read the wrong way.
        raise InputError(
            f"{row.where}: the label 0 could mean the first answer, the second or a tie. "
            "Label the better answer 1 or 2, or A or B, and leave out ties."
        )
    return 1 if match[1] in "1a" else -1
