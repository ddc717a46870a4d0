"""A judge that marks one answer on each criterion of a rubric."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated

from pydantic import AfterValidator, Field, PositiveInt, StringConstraints

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe.section import RecipeSection
from rollmill.pipeline.scoring.judges.choices import (
    HIGHEST_MARK,
    expected_value,
    marks_to,
    read_choices,
)
from rollmill.pipeline.scoring.judges.client import (
    JudgeClient,
    JudgeRequest,
    NoAnswerError,
    UnreadableError,
    answer_or_failure,
    check_judge,
    gather_or_cancel,
)
from rollmill.pipeline.scoring.judges.prompts import (
    DELIMITER_RULE,
    QUOTATION_RULE,
    delimited,
    format_error_of,
    judged_text,
    quoted,
    request_text,
)
from rollmill.pipeline.scoring.judges.verdict_parser import Box, VerdictParser
from rollmill.pipeline.scoring.verdict import Reply, Verdict
from rollmill.schemas.records import Message

if TYPE_CHECKING:
    from rollmill.pipeline.recipe.schema import Recipe

# Wider than any rubric, so that -1 or 7/10 is refused instead of passed over for an earlier box.
MARK = re.compile(r"([-+]?[0-9]+(?:\.[0-9]+)?(?:/[0-9]+)?)\.?")
_ASK_ALL = (
    "Give a whole number for each criterion:\n{criteria}\n\n"
    "Reason briefly, then end with one line a criterion, as `name: \\boxed{{mark}}`."
)
_ASK_ONE = "{question}\nGive a whole number from 0 (no) to {top} (fully) in \\boxed{{}}."
_CHOICE_OPENING = f"Mark an answer to a request. {QUOTATION_RULE} Reply with one digit."
_CHOOSE_ONE = "{question} From 0 (no) to {top} (fully):"
MARK_LEAD_IN = "Mark: "

_Question = tuple[str, Callable[[Reply], dict[str, float]]]


class Criterion(RecipeSection):
    name: Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^\w[\w -]*$")]
    """Its name, in the judge's reply and in `reward_parts`."""
    question: str = Field(min_length=1)
    """What the judge is asked about the completion."""
    top: PositiveInt = 3
    """The highest mark, and so the criterion's weight. The lowest is 0."""


def _distinct(criteria: list[Criterion]) -> list[Criterion]:
    if len({_words(criterion.name) for criterion in criteria}) < len(criteria):
        raise ValueError("two criteria have the same name")
    return criteria


Criteria = Annotated[list[Criterion], Field(min_length=1), AfterValidator(_distinct)]


@dataclass(frozen=True)
class RubricJudge:
    criteria: Sequence[Criterion]
    one_question_a_criterion: bool = False
    cut_off_loses: bool = True

    def check(self, recipe: "Recipe") -> None:
        check_judge(recipe, votes=1)
        assert recipe.judge is not None
        is_one_box = self.one_question_a_criterion or self._chooses(
            recipe.judge.reads_probabilities
        )
        if "\\boxed" in recipe.judge.prefill and not is_one_box:
            raise InputError(
                "judge.prefill opens one box, but the whole rubric is asked for at once: "
                "set env.one_question_a_criterion to true, or empty judge.prefill."
            )

    async def score_group(
        self,
        prompt: list[Message],
        replies: list[Reply],
        judge_client: JudgeClient,
        wanted: Mapping[str, str] | None = None,
    ) -> list[Verdict]:
        """Marks over top marks. `wanted` is what else the task calls for, such as a style."""
        sections = {"request": request_text(prompt)}
        if wanted:
            sections["wanted"] = "\n".join(f"{name}: {value}" for name, value in wanted.items())
        faults = [format_error_of(reply, self.cut_off_loses) for reply in replies]
        answers = [judged_text(prompt, reply) for reply in replies]
        first_places: dict[str, int] = {}
        for place, answer in enumerate(answers):
            if not faults[place]:
                first_places.setdefault(answer, place)
        verdicts = await gather_or_cancel(
            self._mark(sections | {"answer": answer}, place, judge_client)
            for answer, place in first_places.items()
        )
        marked = dict(zip(first_places, verdicts, strict=True))
        return [
            Verdict(0.0, format_error=fault) if fault else marked[answer]
            for answer, fault in zip(answers, faults, strict=True)
        ]

    async def _mark(
        self, sections: dict[str, str], place: int, judge_client: JudgeClient
    ) -> Verdict:
        chooses = self._chooses(judge_client.reads_probabilities)
        questions = self._choice_questions(sections) if chooses else self._text_questions(sections)
        request = partial(
            JudgeRequest,
            "judge",
            "rubric",
            about=(place,),
            lead_in=MARK_LEAD_IN if chooses else None,
        )
        results = await gather_or_cancel(
            answer_or_failure(judge_client, request([{"role": "user", "content": text}]), read)
            for text, read in questions
        )
        marks: dict[str, float] = {}
        for result in results:
            if isinstance(result, NoAnswerError):
                return Verdict.failed(result.status, str(result))
            marks |= result
        top = sum(criterion.top for criterion in self.criteria)
        return Verdict(sum(marks.values()) / top, reward_parts=marks)

    def _chooses(self, reads_probabilities: bool) -> bool:
        return reads_probabilities and all(one.top <= HIGHEST_MARK for one in self.criteria)

    def _choice_questions(self, sections: dict[str, str]) -> Iterator[_Question]:
        """The criterion comes last, so that the rest is computed once for all of them."""
        opening = f"{_CHOICE_OPENING}\n\n{quoted(sections)}\n\n"
        for one in self.criteria:
            ask = _CHOOSE_ONE.format(question=one.question, top=one.top)
            yield opening + ask, partial(_read_expected, one)

    def _text_questions(self, sections: dict[str, str]) -> Iterator[_Question]:
        reader = VerdictParser(MARK, sections.values())
        opening = (
            f"Mark an answer to a request. {DELIMITER_RULE}\n\n{delimited(sections, MARK)}\n\n"
        )
        if self.one_question_a_criterion:
            for one in self.criteria:
                ask = _ASK_ONE.format(question=one.question, top=one.top)
                yield opening + ask, partial(_read_one, one, reader)
        else:
            lines = [f"- {one.name} (0 to {one.top}): {one.question}" for one in self.criteria]
            ask = _ASK_ALL.format(criteria="\n".join(lines))
            yield opening + ask, partial(_read_all, self.criteria, reader)


def _read_expected(criterion: Criterion, reply: Reply) -> dict[str, float]:
    return {criterion.name: expected_value(read_choices(marks_to(criterion.top), reply))}


def _read_one(criterion: Criterion, reader: VerdictParser, reply: Reply) -> dict[str, float]:
    return {criterion.name: read_mark(reader.own_boxes(reply), criterion, reader)}


def _read_all(
    criteria: Sequence[Criterion], reader: VerdictParser, reply: Reply
) -> dict[str, float]:
    """A box belongs to the first criterion that is named before it on its line."""
    boxes: dict[str, list[Box]] = {_words(criterion.name): [] for criterion in criteria}
    names = re.compile("|".join(map(re.escape, sorted(boxes, key=len, reverse=True))))
    for box in reader.own_boxes(reply):
        if named := names.search(_words(box.lead_in)):
            boxes[named[0]].append(box)
    return {one.name: read_mark(boxes[_words(one.name)], one, reader) for one in criteria}


def read_mark(boxes: list[Box], criterion: Criterion, reader: VerdictParser) -> float:
    value = reader.settled(boxes, f"mark for {criterion.name}")
    mark, _, scale = value.partition("/")
    if not 0 <= float(mark) <= criterion.top or (scale and int(scale) != criterion.top):
        raise UnreadableError(f"{value} for {criterion.name} is not from 0 to {criterion.top}")
    return float(mark)


def _words(text: str) -> str:
    """With a space on both sides of each word, so that only whole words match."""
    return " " + " ".join(re.findall(r"[^\W_]+", text.casefold())) + " "
