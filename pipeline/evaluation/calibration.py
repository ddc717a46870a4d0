"""Measures a pairwise judge against pairs whose better answer is known."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import cycle
from statistics import fmean
from typing import Any

from rollmill.pipeline.envs.columns.conversations import cut_at_user, text_of, turns_in
from rollmill.pipeline.envs.columns.prompts import PROMPT_COLUMNS, read_prompt
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.rows import BadRowError, Row, read_rows
from rollmill.pipeline.inputs.source import Source
from rollmill.pipeline.scoring.judges.client import JudgeClient
from rollmill.pipeline.scoring.judges.pairwise import PairwiseJudge, PairwiseResult, sign_of
from rollmill.pipeline.scoring.judges.prompts import visible_answer
from rollmill.pipeline.scoring.verdict import Reply
from rollmill.pipeline.statistics import wilson_interval
from rollmill.schemas.records import Message

log = logging.getLogger(__name__)

_NOUNS = ("output", "response", "answer", "completion")
_FIRST = tuple(f"{noun}_{place}" for noun in _NOUNS for place in "1a")
_SECOND = tuple(f"{noun}_{place}" for noun in _NOUNS for place in "2b")
_LABEL = ("label", "winner", "preferred", "preference")
_COLUMNS = (*PROMPT_COLUMNS, *_FIRST, *_SECOND, *_LABEL, "chosen", "rejected")
_LABEL_FORM = re.compile(rf"(?:(?:{'|'.join(_NOUNS)}|model)[ _-]?)?([012ab])(?:[.,]0{{1,2}})?")

_FEW_PAIRS = 30
_MOST_UNREADABLE = 0.05
_LARGEST_BIAS = 0.15
_LEAST_CONSISTENCY = 0.6


@dataclass(frozen=True)
class LabelledPair:
    prompt: list[Message]
    first: str
    second: str
    label: int
    """+1 if `first` is the better, else -1: the sign of a comparison's outcome."""


@dataclass(frozen=True)
class JudgedPair:
    pair: LabelledPair
    comparison: PairwiseResult


@dataclass(frozen=True)
class Calibration:
    """A figure is None where there is nothing to take it over."""

    pairs: int
    judged: int
    """Pairs with every vote in. The figures from `agreement` to `tie_share` are over these."""
    agreement: float | None
    """With the labels. A tie counts half, so that chance is 0.5 however often the judge ties."""
    agreement_interval: list[float] | None
    """Wilson's, 95%."""
    agreement_of_votes: float | None
    """The same, if each order gave only its likelier letter. For written verdicts it is equal."""
    agreement_when_decided: float | None
    """Without the ties: what training would see."""
    kappa: float | None
    """Cohen's, with a tie as half a verdict for each answer."""
    order_consistency: float | None
    """Pairs in which the same answer wins in both orders."""
    first_position_share: float | None
    """Votes for the answer shown as A."""
    longer_answer_share: float | None
    """Of decided pairs whose answers differ in length, those that the longer one won."""
    labels_longer_answer_share: float | None
    """What the labels say of the same pairs."""
    tie_share: float | None
    unreadable_share: float | None
    """Of the pairs that the judge replied to, those with a vote that stayed unreadable."""
    failures: dict[str, int]
    """Pairs without a verdict, by status."""
    warnings: list[str] = field(default_factory=list)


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


async def judge_pair(
    judge: PairwiseJudge, pair: LabelledPair, judge_client: JudgeClient
) -> JudgedPair:
    return JudgedPair(
        pair, await judge.compare(pair.prompt, Reply(pair.first), Reply(pair.second), judge_client)
    )


def summarise(judged: list[JudgedPair], *, from_probabilities: bool = False) -> Calibration:
    comparisons = [one.comparison for one in judged]
    failures = Counter(one.status for one in comparisons if one.outcome is None)
    # Identical or empty answers are settled without the judge, and say nothing about it.
    voted = [one for one in comparisons if one.outcome is not None and one.forward]
    results = [
        (sign_of(one.comparison.outcome), one.pair.label, _longer(one.pair))
        for one in judged
        if one.comparison.outcome is not None and one.comparison.forward
    ]
    by_length = [result for result in results if result[0] and result[2]]
    agreement = _mean((1 + outcome * label) / 2 for outcome, label, _ in results)
    unreadable = failures["judge_unreadable"]
    figures = Calibration(
        pairs=len(judged),
        judged=len(voted),
        agreement=agreement,
        agreement_interval=(
            None if agreement is None else list(wilson_interval(agreement, len(voted)))
        ),
        agreement_of_votes=_mean(
            (1 + sign_of(sum(one.forward + one.backward)) * label) / 2
            for one, (_, label, _) in zip(voted, results, strict=True)
        ),
        agreement_when_decided=_mean(outcome == label for outcome, label, _ in results if outcome),
        kappa=_kappa([result[0] for result in results], [result[1] for result in results]),
        order_consistency=_mean(sum(one.forward) * sum(one.backward) > 0 for one in voted),
        first_position_share=_mean(
            (one.forward.count(1) + one.backward.count(-1)) / len(one.forward + one.backward)
            for one in voted
        ),
        longer_answer_share=_mean(outcome == longer for outcome, _, longer in by_length),
        labels_longer_answer_share=_mean(label == longer for _, label, longer in by_length),
        tie_share=_mean(one.outcome == 0 for one in voted),
        unreadable_share=unreadable / (unreadable + len(voted)) if unreadable or voted else None,
        failures=dict(failures),
    )
    warnings = _warnings(figures, failures.total() - unreadable, from_probabilities)
    return replace(figures, warnings=list(warnings))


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


def _mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return fmean(listed) if listed else None


def _longer(pair: LabelledPair) -> int:
    return sign_of(len(visible_answer(Reply(pair.first))) - len(visible_answer(Reply(pair.second))))


def _kappa(outcomes: list[int], labels: list[int]) -> float | None:
    """With labels all alike it is 0 or undefined, whatever the judge does."""
    if len(set(labels)) < 2:
        return None
    observed = fmean((1 + one * label) / 2 for one, label in zip(outcomes, labels, strict=True))
    by_chance = (1 + fmean(outcomes) * fmean(labels)) / 2
    return (observed - by_chance) / (1 - by_chance)


def _warnings(figures: Calibration, unanswered: int, from_probabilities: bool) -> Iterator[str]:
    if figures.agreement_interval is None:
        yield "The judge gave no usable verdict, so it is no better than chance. Do not use it."
    elif figures.agreement_interval[0] <= 0.5:
        low, high = figures.agreement_interval
        yield (
            f"On these pairs the judge is no better than chance: it agrees with "
            f"{figures.agreement:.0%} of the labels ({low:.0%} to {high:.0%}), "
            "and a coin would agree with 50%."
        )
    elif figures.kappa is not None and figures.kappa <= 0:
        yield (
            "On these pairs the judge is no better than chance: it agrees with the labels only "
            "because both mostly name the same column."
        )
    if 0 < figures.judged < _FEW_PAIRS:
        yield f"Only {figures.judged} pairs were judged, so every figure is rough."
    if (figures.unreadable_share or 0) > _MOST_UNREADABLE:
        advice = "set judge.verdict=text" if from_probabilities else "raise judge.max_tokens"
        yield (
            f"{figures.unreadable_share:.0%} of the pairs had an unreadable verdict: "
            f"{advice}, set judge.prefill, or use a stronger judge."
        )
    if unanswered:
        yield f"The judge failed to reply for {unanswered} pairs, which no figure includes."
    if not from_probabilities:  # which cancel a liking for a position, and leave no tie
        yield from _position_warnings(figures)
    longer, labelled = figures.longer_answer_share, figures.labels_longer_answer_share
    if longer is not None and labelled is not None and abs(longer - labelled) > _LARGEST_BIAS:
        yield (
            f"The judge favours {'longer' if longer > labelled else 'shorter'} answers: the longer "
            f"wins {longer:.0%} of its verdicts, and {labelled:.0%} of the labels."
        )


def _position_warnings(figures: Calibration) -> Iterator[str]:
    first = figures.first_position_share
    if first is not None and abs(first - 0.5) > _LARGEST_BIAS:
        yield (
            f"The judge favours the answer shown {'first' if first > 0.5 else 'second'}, "
            f"with {max(first, 1 - first):.0%} of its votes."
        )
    if figures.order_consistency is not None and figures.order_consistency < _LEAST_CONSISTENCY:
        yield (
            f"The judge picks the same answer in both orders for only "
            f"{figures.order_consistency:.0%} of the pairs, so many groups will tie."
        )
