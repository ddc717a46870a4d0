"""The `rewards` environment: a file of prompts, and the rewards that give the verdict."""

import json
from collections.abc import Sequence
from typing import ClassVar

from pydantic import Field

from rollmill.pipeline.envs.columns.options import read_answer, read_choices
from rollmill.pipeline.envs.columns.prompts import ASK_FOR_A_LETTER, PROMPT_COLUMNS, read_prompt
from rollmill.pipeline.envs.rewards.combined import Rewards, load_terms, name_apart
from rollmill.pipeline.envs.rewards.functions import PlainFunction, verl_ground_truth
from rollmill.pipeline.envs.rewards.term import Term
from rollmill.pipeline.envs.row_environment import RowEnvironment, RowSettings
from rollmill.pipeline.envs.task import Task
from rollmill.pipeline.inputs.rows import Row
from rollmill.pipeline.recipe.section import RewardTerm, Share
from rollmill.pipeline.scoring.judges.client import JudgeClient, Role
from rollmill.pipeline.scoring.verdict import Reply, Verdict
from rollmill.schemas.records import Rollout

_ASK_FOR_LETTERS = "Answer with the letters of all right options, in order, with commas between."
_ANSWER = ("answer", "ground_truth", "target", "gold", "solution")


class RewardsSettings(RowSettings):
    rewards: list[RewardTerm] = Field(min_length=1)
    """The functions, built-in checks and rubrics that decide the score (`--reward`)."""
    pass_score: Share | None = None
    """A completion is `correct` from this score up. Default: when each reward passes."""


class RewardsOnly(RowEnvironment):
    Settings = RewardsSettings
    columns: ClassVar[tuple[str, ...]] = (*PROMPT_COLUMNS, *_ANSWER)

    def __init__(self, settings: RewardsSettings) -> None:
        super().__init__(settings)
        terms = load_terms(settings.rewards, self.user_calls, is_single_turn=self.is_single_turn)
        self._rewards = Rewards(terms, settings.pass_score)
        name_apart([*self._rewards.with_fallbacks()], self.shaping)
        if any(term.top or (term.rubric and len(terms) > 1) for term in settings.rewards):
            self.score_kind = "graded"
        # Our own functions have always been given the answer columns alone.
        self._reads_verl = not all(isinstance(own, PlainFunction) for own in self.reward_terms())
        self._reads_numbers = any(term.function == "math" for term in settings.rewards)
        self._may_read_answer = any(
            own.needs_answer or not own.asks_judge for own in self.reward_terms()
        )

    def optional_columns(self) -> tuple[str, ...]:
        return (*super().optional_columns(), *(() if self._may_read_answer else _ANSWER))

    def task_from(self, row: Row) -> Task:
        asked = read_prompt(row, keep_line_ends=True)
        choices = read_choices(row) if row.prompt is None else None
        if choices and choices.are_numbered_in(asked.turns[-1]["content"]):
            choices = None
        # A column such as "Target" may be no answer at all, but a sheet's dates.
        is_read = self._may_read_answer or row.column(*_ANSWER) not in row.faults
        prompt, answer = asked.with_options(choices), row.get(*_ANSWER) if is_read else None
        if answer is None and self._reads_verl:
            answer = verl_ground_truth(row.get("reward_model"))
        # Where the file's own prompt lists the options, its answer is in the form that it asks for.
        is_ours = prompt != asked.turns or answer is None
        if choices and is_ours and (letters := read_answer(row, choices)):
            ask = ASK_FOR_A_LETTER if len(letters) == 1 else _ASK_FOR_LETTERS
            return Task(asked.with_options(choices, ask), ", ".join(sorted(letters)))
        if answer is not None:
            answer = answer.strip() if isinstance(answer, str) else json.dumps(answer)
            answer = row.with_decimal_points(answer) if self._reads_numbers else answer
        return Task(prompt, answer)

    def reward_terms(self) -> list[Term]:
        return [*self._rewards.with_fallbacks(), *self.shaping]

    def roles(self) -> set[Role]:
        terms = self._rewards.terms
        return {"judge"} if terms and all(term.asks_judge for term in terms) else set()

    async def score_group(
        self, task: Task, replies: list[Reply], judge_client: JudgeClient
    ) -> list[Verdict]:
        return await self._rewards.score(task, replies, judge_client)

    def check_rows(self, rows: Sequence[Rollout]) -> None:
        self._rewards.check_rows(rows)

    def answers_as_replies(self, answer: str) -> list[str]:
        """Functions that were written for TRL or verl look for it in a form of their own."""
        forms = [answer, f"\\boxed{{{answer}}}", f"#### {answer}", f"<answer>{answer}</answer>"]
        return [*forms, *(f"<think>\nI know this.\n</think>\n{own}" for own in forms)]

    def close(self) -> None:
        self._rewards.close()
        super().close()
