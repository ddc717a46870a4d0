"""The humor environment: a joke is marked by a judge, or compared with its row's response."""

from __future__ import annotations

import re
import unicodedata
from typing import TYPE_CHECKING, Literal

from pydantic import Field, PositiveInt
from rapidfuzz.distance import Indel

from rollmill.pipeline.envs.columns.conversations import text_of
from rollmill.pipeline.envs.columns.prompts import PROMPT_COLUMNS, read_conversation
from rollmill.pipeline.envs.row_environment import RowEnvironment, RowSettings
from rollmill.pipeline.envs.task import Task
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.rows import BadRowError, Row
from rollmill.pipeline.inputs.source import Source
from rollmill.pipeline.scoring.judges.client import JudgeClient, Role, check_judge
from rollmill.pipeline.scoring.judges.pairwise import PairwiseJudge
from rollmill.pipeline.scoring.judges.prompts import format_error_of, visible_answer
from rollmill.pipeline.scoring.judges.rubric import Criteria, Criterion, RubricJudge
from rollmill.pipeline.scoring.verdict import Reply, Verdict

if TYPE_CHECKING:
    from rollmill.pipeline.recipe.schema import Recipe


# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[^\W{_UNSPACED}]+|\S")
# It ends before an ASCII character if one is near, since none joins what precedes it.
_PIECE = re.compile(r".{1,500}[^\x00-\x7f]{0,500}", re.DOTALL)

_RESPONSE_COLUMNS = ("response", "answer", "output")
_WANTED_COLUMNS = ("comedian", "style", "format")
_FUNNIER = "A good answer is funny and fresh, and keeps to the style and format asked for."
_CRITERIA = [
    Criterion(name="format", top=2, question="Does the answer keep to the format asked for?"),
    Criterion(name="style", top=2, question="Is the answer in the comic style asked for?"),
    Criterion(name="creativity", question="Is the answer's idea fresh?"),
    Criterion(name="funniness", question="Is the answer funny?"),
    Criterion(name="shareability", question="Would a reader pass the answer on to a friend?"),
    Criterion(name="coherence", question="Does the answer make sense from start to end?"),
]


class HumorSettings(RowSettings):
    scorer: Literal["rubric", "exact", "similarity"] = "rubric"
    """A judge's `rubric`; an `exact` match with the row's `response`; or its ROUGE-L `similarity`
    to it."""
    criteria: Criteria = _CRITERIA
    """The rubric. Built in: format and style, 0 to 2; creativity, funniness, shareability and
    coherence, 0 to 3."""
    one_question_a_criterion: bool = False
    """One request per criterion, for a judge too small to fill in a whole rubric."""
    cut_off_loses: bool = True
    """A truncated completion scores 0, and loses a comparison, without being judged."""
    preference: str = Field(default=_FUNNIER, pattern=r"\S")
    """What a pairwise judge compares by, for win rates and calibration only."""
    votes: PositiveInt = 1
    """The judge's votes on such a pair, in each of the two orders."""


class Humor(RowEnvironment):
    Settings = HumorSettings
    settings: HumorSettings
    columns = (*PROMPT_COLUMNS, *_RESPONSE_COLUMNS, *_WANTED_COLUMNS)
    own_tasks = "humor.jsonl"

    def __init__(self, settings: HumorSettings) -> None:
        super().__init__(settings)
        self.score_kind = "binary" if settings.scorer == "exact" else "graded"
        self.rubric = RubricJudge(
            settings.criteria, settings.one_question_a_criterion, settings.cut_off_loses
        )
        self.pairwise = PairwiseJudge(
            settings.preference, settings.votes, cut_off_loses=settings.cut_off_loses
        )

    def task_from(self, row: Row) -> Task:
        prompt, response = read_conversation(row)
        if (given := row.get(*_RESPONSE_COLUMNS)) is not None:
            response = text_of(given, "response")
        if response is None and self.settings.scorer != "rubric":
            raise BadRowError(f"it has no response, which the scorer {self.settings.scorer} needs")
        wanted = {name: row.get(name) for name in _WANTED_COLUMNS}
        metadata = {
            name: text_of(value, name) for name, value in wanted.items() if value is not None
        }
        return Task(prompt=prompt, answer=response, metadata=metadata)

    async def score_group(
        self, task: Task, replies: list[Reply], judge_client: JudgeClient
    ) -> list[Verdict]:
        if self.settings.scorer != "rubric":
            return await super().score_group(task, replies, judge_client)
        wanted = {name: task.metadata[name] for name in _WANTED_COLUMNS if name in task.metadata}
        return await self.rubric.score_group(task.prompt, replies, judge_client, wanted)

    def score(self, task: Task, reply: Reply) -> Verdict:
        if task.answer is None:
            return Verdict.failed("scorer_error", "the task has no response to compare with")
        fault, answer = format_error_of(reply, self.settings.cut_off_loses), visible_answer(reply)
        if self.settings.scorer == "exact":
            right = not fault and is_same(answer, task.answer)
            return Verdict(float(right), correct=right, format_error=fault)
        return Verdict(0.0 if fault else similarity(answer, task.answer), format_error=fault)

    def roles(self) -> set[Role]:
        return {"judge"} if self.settings.scorer == "rubric" else set()

    def check(self, recipe: Recipe) -> None:
        if self.settings.scorer == "rubric" or recipe.judge is not None:
            check_judge(recipe, self.settings.votes)
        if self.roles():
            self.rubric.check(recipe)

    def source(self) -> Source:
        if self.settings.tasks is None and self.settings.scorer != "rubric":
            raise InputError(
                f"The scorer {self.settings.scorer} needs responses, and the built-in prompts have "
                "none: give --tasks FILE with the columns question and response."
            )
        return super().source()


def is_same(answer: str, response: str) -> bool:
    """But for white space around the text and at the ends of its lines."""
    return _lines(answer) == _lines(response)


def similarity(answer: str, response: str) -> float:
    """ROUGE-L's F1 over words and punctuation marks, whatever their case: from 0 to 1."""
    return Indel.normalized_similarity(_words(answer), _words(response))


def _normalised(form: Literal["NFC", "NFKC"], text: str) -> str:
    """In pieces, since Python sorts a run of combining marks in quadratic time."""
    return "".join(unicodedata.normalize(form, piece) for piece in _PIECE.findall(text))


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in _normalised("NFC", text).strip().splitlines()]


def _words(text: str) -> list[str]:
    return _WORD.findall(_normalised("NFKC", text).casefold().replace("’", "'"))
