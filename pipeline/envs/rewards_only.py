"""The `rewards` environment: a file of prompts, and plain functions that give the verdict."""

import json
from collections.abc import Sequence
from typing import ClassVar

from pydantic import Field

from rollmill.pipeline.envs.columns.options import read_answer, read_choices
from rollmill.pipeline.envs.columns.prompts import ASK_FOR_A_LETTER, PROMPT_COLUMNS, read_prompt
from rollmill.pipeline.envs.reward_functions import RewardFunction, load_all
from rollmill.pipeline.envs.row_environment import RowEnvironment, RowSettings
from rollmill.pipeline.envs.task import Task
from rollmill.pipeline.errors import InputError, StoppedEarlyError
from rollmill.pipeline.inputs.rows import Row
from rollmill.pipeline.recipe.section import RewardTerm
from rollmill.pipeline.scoring.verdict import Reply, Verdict
from rollmill.schemas.records import EvalRollout, Rollout

_ASK_FOR_LETTERS = "Answer with the letters of all right options, in order, with commas between."
_RESCORE = (
    " The replies are stored, and `rollmill rescore` with that setting gives them their right "
    "verdicts."
)
_ANSWER = ("answer", "ground_truth", "target", "gold", "solution")


class RewardsSettings(RowSettings):
    rewards: list[RewardTerm] = Field(min_length=1)
    """The reward functions that decide the score."""


class RewardsOnly(RowEnvironment):
    Settings = RewardsSettings
    runs_user_code = True
    columns: ClassVar[tuple[str, ...]] = (*PROMPT_COLUMNS, *_ANSWER)

    def __init__(self, settings: RewardsSettings) -> None:
        super().__init__(settings)
        self._functions = load_all(settings.rewards, is_single_turn=self.is_single_turn)
        self._high_values = {f: set[float]() for f in self._functions if f.full_mark is None}
        if any(function.weight <= 0 for function in self._functions):
            raise InputError("A weight in env.rewards must be above 0; a penalty is env.shaping.")

    def task_from(self, row: Row) -> Task:
        asked = read_prompt(row, keep_line_ends=True)
        choices = read_choices(row) if row.prompt is None else None
        if choices and choices.are_numbered_in(asked.turns[-1]["content"]):
            choices = None
        prompt, answer = asked.with_options(choices), row.get(*_ANSWER)
        # Where the file's own prompt lists the options, its answer is in the form that it asks for.
        is_ours = prompt != asked.turns or answer is None
        if choices and is_ours and (letters := read_answer(row, choices)):
            ask = ASK_FOR_A_LETTER if len(letters) == 1 else _ASK_FOR_LETTERS
            return Task(asked.with_options(choices, ask), ", ".join(sorted(letters)))
        if answer is not None:
            answer = answer.strip() if isinstance(answer, str) else json.dumps(answer)
        return Task(prompt, answer)

    def reward_functions(self) -> list[RewardFunction]:
        return [*self._functions, *self.shaping]

    def score(self, task: Task, reply: Reply) -> Verdict:
        values = {function: function(task, reply) for function in self._functions}
        marks = {f: min(1.0, max(0.0, value / (f.full_mark or 1))) for f, value in values.items()}
        score = sum(f.weight * mark for f, mark in marks.items()) / sum(f.weight for f in marks)
        parts = {function.name: function.weight * value for function, value in values.items()}
        return Verdict(score, min(marks.values()) == 1, sum(parts.values()), reward_parts=parts)

    def check_rows(self, rows: Sequence[Rollout]) -> None:
        """Any value from 1 up is a full mark, which holds as long as a function has only one."""
        for row in rows:
            parts = json.loads(row.reward_parts or "{}")
            for function, seen in self._high_values.items():
                if (value := round(parts.get(function.name, 0) / function.weight, 6)) >= 1:
                    seen.add(value)
        for function, seen in self._high_values.items():
            if len(seen) > 1:
                then = "" if isinstance(rows[0], EvalRollout) else _RESCORE
                raise StoppedEarlyError(
                    f"The reward function {function.name} gave both {min(seen):g} and "
                    f"{max(seen):g}, so it is not clear what a right answer gets. Set its "
                    f"`full_mark` in env.rewards.{then}"
                )
