"""A judge that follows the user's own rubric, and gives one verdict or one mark."""

import re
from collections.abc import Mapping
from functools import partial

from rollmill.pipeline.scoring.judges.client import (
    JudgeClient,
    JudgeRequest,
    NoAnswerError,
    answer_or_failure,
    gather_or_cancel,
)
from rollmill.pipeline.scoring.judges.prompts import (
    DELIMITER_RULE,
    delimited,
    format_error_of,
    judged_text,
    request_text,
    without_control_tokens,
)
from rollmill.pipeline.scoring.judges.rubric import MARK, Criterion, read_mark
from rollmill.pipeline.scoring.judges.verdict_parser import VerdictParser, unboxed
from rollmill.pipeline.scoring.verdict import Reply, Verdict
from rollmill.schemas.records import Message

COMPLETION = "(the completion, tagged above)"
"""Stands for it in a rubric, since the model's text may appear only between delimiters."""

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


async def judge_by_text(
    rubric: str,
    top: int | None,
    prompt: list[Message],
    replies: Mapping[int, Reply],
    judge_client: JudgeClient,
) -> dict[int, Verdict]:
    """Scores are 1 or 0 or, with `top`, a share of it. Equal texts are judged once."""
    faults = {at: format_error_of(own, cut_off_loses=True) for at, own in replies.items()}
    texts = {at: judged_text(prompt, own) for at, own in replies.items() if not faults[at]}
    first_places = {text: place for place, text in reversed(texts.items())}
    verdicts = await gather_or_cancel(
        _judge(rubric, top, {"request": request_text(prompt), "completion": text}, at, judge_client)
        for text, at in first_places.items()
    )
    by_text = dict(zip(first_places, verdicts, strict=True))
    return {
        place: Verdict(0.0, format_error=fault) if fault else by_text[texts[place]]
        for place, fault in faults.items()
    }


async def _judge(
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
