"""A judge that follows the user's own rubric, and gives one verdict or one mark."""

import re
from collections.abc import Mapping
from functools import partial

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
    answer_or_failure,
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
    without_control_tokens,
)
from rollmill.pipeline.scoring.judges.rubric import MARK, MARK_LEAD_IN, Criterion, read_mark
from rollmill.pipeline.scoring.judges.verdict_parser import VerdictParser, unboxed
from rollmill.pipeline.scoring.verdict import Reply, Verdict
from rollmill.schemas.records import Message

_TAGGED, _QUOTED = "(the completion, tagged above)", "(the completion, quoted below)"

# Not yes and no, which are answers to many tasks.
_VERDICT = re.compile(r"(PASS|FAIL)\.?", re.IGNORECASE)
_ASK_VERDICT = (
    "The completion passes if it meets the rubric or, where that is a question, if the answer is "
    "yes. Reason briefly, then end with \\boxed{PASS} or \\boxed{FAIL}."
)
_ASK_MARK = (
    "Reason briefly, then end with your mark in \\boxed{{}}: a whole number from 0 (worst) to "
    "{top} (best)."
)
_CHOOSE_VERDICT = (
    "Does the completion meet the rubric or, where that is a question, is the answer yes? "
    "Reply with one word, Yes or No."
)
_CHOOSE_MARK = "Reply with your mark alone: a digit from 0 (worst) to {top} (best)."
_VERDICT_LEAD_IN = "Verdict:"
_VERDICT_VALUES = {"Yes": 1.0, "No": 0.0}


async def judge_by_text(
    rubric: str,
    top: int | None,
    prompt: list[Message],
    replies: Mapping[int, Reply],
    judge_client: JudgeClient,
) -> dict[int, Verdict]:
    """Scores are 1 or 0 or, with `top`, a share of it. Equal texts are judged once."""
    judge = _by_probabilities if gives_expected_value(top, judge_client) else _by_text
    faults = {at: format_error_of(own, cut_off_loses=True) for at, own in replies.items()}
    texts = {at: judged_text(prompt, own) for at, own in replies.items() if not faults[at]}
    first_places = {text: place for place, text in reversed(texts.items())}
    verdicts = await gather_or_cancel(
        judge(rubric, top, {"request": request_text(prompt), "completion": text}, at, judge_client)
        for text, at in first_places.items()
    )
    by_text = dict(zip(first_places, verdicts, strict=True))
    return {
        place: Verdict(0.0, format_error=fault) if fault else by_text[texts[place]]
        for place, fault in faults.items()
    }


def completion_in_rubric(top: int | None, judge_client: JudgeClient) -> str:
    """Stands for it there, since the model's text may appear only as material to judge."""
    return _QUOTED if gives_expected_value(top, judge_client) else _TAGGED


def gives_expected_value(top: int | None, judge_client: JudgeClient) -> bool:
    return judge_client.reads_probabilities and (top or 1) <= HIGHEST_MARK


async def _by_probabilities(
    rubric: str, top: int | None, sections: dict[str, str], place: int, judge_client: JudgeClient
) -> Verdict:
    """A pass is the likelier of yes and no, and its `reward` is the chance of yes."""
    ask = _CHOOSE_VERDICT if top is None else _CHOOSE_MARK.format(top=top)
    # All but the completion comes first, so that a group's requests share it.
    content = (
        f"Judge a completion by a rubric. {QUOTATION_RULE}\n\n"
        f"Rubric:\n{without_control_tokens(rubric).strip()}\n\n{quoted(sections)}\n\n{ask}"
    )
    lead_in = _VERDICT_LEAD_IN if top is None else MARK_LEAD_IN
    prompt = [{"role": "user", "content": content}]
    request = JudgeRequest("judge", "rubric", prompt, (place,), lead_in=lead_in)
    value = await answer_or_failure(judge_client, request, partial(_read_expected, top))
    if isinstance(value, NoAnswerError):
        return Verdict.failed(value.status, str(value))
    return Verdict(value) if top else Verdict(float(value > 0.5), reward=value)


def _read_expected(top: int | None, reply: Reply) -> float:
    if top is None:
        return expected_value(read_choices(list(_VERDICT_VALUES), reply), _VERDICT_VALUES)
    return expected_value(read_choices(marks_to(top), reply)) / top


async def _by_text(
    rubric: str, top: int | None, sections: dict[str, str], place: int, judge_client: JudgeClient
) -> Verdict:
    form, ask = (_VERDICT, _ASK_VERDICT) if top is None else (MARK, _ASK_MARK.format(top=top))
    # The rubric holds the row's columns, which another model may have written.
    parser = VerdictParser(form, [*sections.values(), rubric])
    content = (
        f"Judge a completion by the rubric below. {DELIMITER_RULE}\n\n{delimited(sections, form)}"
        f"\n\nRubric:\n{without_control_tokens(unboxed(rubric, form)).strip()}\n\n{ask}"
    )
    request = JudgeRequest("judge", "rubric", [{"role": "user", "content": content}], (place,))
    result = await answer_or_failure(judge_client, request, partial(_read, parser, top))
    if isinstance(result, NoAnswerError):
        return Verdict.failed(result.status, str(result))
    return Verdict(result)


def _read(parser: VerdictParser, top: int | None, reply: Reply) -> float:
    if top is None:
        return float(parser.verdict(reply) == "PASS")
    criterion = Criterion(name="the completion", question="-", top=top)
    return read_mark(parser.own_boxes(reply), criterion, parser) / top
