"""The philosophy environment: a judge compares a group's answers against a written preference."""

from __future__ import annotations

import dataclasses
import logging
from typing import TYPE_CHECKING

from pydantic import Field, PositiveInt

from rollmill.pipeline.envs.columns.prompts import PROMPT_COLUMNS, read_conversation
from rollmill.pipeline.envs.row_environment import RowEnvironment, RowSettings
from rollmill.pipeline.envs.task import Task, TaskKey
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.rows import Row
from rollmill.pipeline.recipe.section import Share
from rollmill.pipeline.scoring.judges.client import JudgeClient, NoAnswerError, Role, check_judge
from rollmill.pipeline.scoring.judges.pairwise import PairwiseJudge
from rollmill.pipeline.scoring.verdict import Reply, Verdict
from rollmill.schemas.records import Message

if TYPE_CHECKING:
    from rollmill.pipeline.recipe.schema import Recipe

log = logging.getLogger(__name__)

_DEPTH = (
    "A good answer has philosophical depth: it weighs several viewpoints, questions assumptions, "
    "keeps the nuances and is clear."
)


class PhilosophySettings(RowSettings):
    preference: str = Field(default=_DEPTH, pattern=r"\S")
    """What makes a completion good, in a sentence or two. Built in: philosophical depth."""
    votes: PositiveInt = 1
    """The judge's votes on a pair, in each order. More than 1 needs a `judge.temperature` above
    0."""
    opponents: PositiveInt | None = None
    """How many others of its group each completion is compared with. Default: all."""
    primed_share: Share = 0.05
    """The share of training tasks in which one completion is `primed`: sampled with the preference
    as its system prompt."""
    max_prompt_chars: PositiveInt | None = 12_000
    """A longer conversation is skipped, as `prompt_too_long`. `null`: no limit."""
    cut_off_loses: bool = True
    """A truncated completion loses without being judged."""


class Philosophy(RowEnvironment):
    Settings = PhilosophySettings
    settings: PhilosophySettings
    score_kind = "relative"
    columns = PROMPT_COLUMNS
    own_tasks = "philosophy.jsonl"

    def __init__(self, settings: PhilosophySettings) -> None:
        super().__init__(settings)
        self.pairwise = PairwiseJudge(
            settings.preference, settings.votes, settings.opponents, settings.cut_off_loses
        )

    def task_from(self, row: Row) -> Task:
        return Task(prompt=read_conversation(row)[0])

    async def prepare(self, task: Task, key: TaskKey, judge_client: JudgeClient) -> Task:
        length, limit = (
            sum(len(turn["content"]) for turn in task.prompt),
            self.settings.max_prompt_chars,
        )
        if limit is not None and length > limit:
            raise NoAnswerError(
                "prompt_too_long",
                f"the prompt has {length} characters, and env.max_prompt_chars is {limit}",
            )
        if key.split == "train" and key.rng().random() < self.settings.primed_share:
            return dataclasses.replace(task, primed_prompt=self._primed(task.prompt))
        return task

    async def score_group(
        self, task: Task, replies: list[Reply], judge_client: JudgeClient
    ) -> list[Verdict]:
        return await self.pairwise.score_group(task.prompt, replies, judge_client)

    def roles(self) -> set[Role]:
        return {"judge"}

    def check(self, recipe: Recipe) -> None:
        check_judge(recipe, self.settings.votes)
        if (size := recipe.sampling.group_size) < 2:
            raise InputError(
                "A judge compares the answers of a group: set --group-size to 2 or more."
            )
        log.info(
            "A group of %d takes up to %d questions to the judge",
            size,
            self.pairwise.questions_a_group(size),
        )

    def _primed(self, prompt: list[Message]) -> list[Message]:
        # Many chat templates take only one system turn.
        own = [prompt[0]["content"]] if prompt[0]["role"] == "system" else []
        system = "\n\n".join([*own, self.settings.preference])
        return [{"role": "system", "content": system}, *prompt[len(own) :]]
