"""The `rewards` environment: a file of prompts, and plain functions that give the verdict."""

import json

from pydantic import Field

from rollmill.pipeline.envs.choices import read_answer, read_choices
from rollmill.pipeline.envs.from_rows import RowEnvironment, RowSettings
from rollmill.pipeline.envs.prompts import ASK_FOR_A_LETTER, PROMPT_COLUMNS, read_prompt
from rollmill.pipeline.envs.reward_functions import load_all
from rollmill.pipeline.envs.task import Reply, Task, Verdict
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.rows import Row
from rollmill.pipeline.recipe.section import RewardTerm

_ASK_FOR_LETTERS = "Answer with the letters of all right options, in order, with commas between."
_ANSWER = ("answer", "ground_truth", "target", "gold", "solution")


class RewardsSettings(RowSettings):
    rewards: list[RewardTerm] = Field(min_length=1)
    """Functions that give 0 to 1. Their weighted mean is the score, and only 1 is correct."""


class RewardsOnly(RowEnvironment):
    Settings = RewardsSettings
    columns = (*PROMPT_COLUMNS, *_ANSWER)

    def __init__(self, settings: RewardsSettings) -> None:
        super().__init__(settings)
        self._functions = load_all(settings.rewards)
        if any(function.weight <= 0 for function in self._functions):
            raise InputError("A weight in env.rewards must be above 0; a penalty is env.shaping.")

    def task_from(self, row: Row) -> Task:
        asked, choices = read_prompt(row, keep_line_ends=True), read_choices(row)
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

    def score(self, task: Task, reply: Reply) -> Verdict:
        values = {function: function(task, reply) for function in self._functions}
        for function, value in values.items():
            if not 0 <= value <= 1:
                raise ValueError(f"{function.name} returned {value}; env.rewards takes 0 to 1")
        parts = {function.name: function.weight * value for function, value in values.items()}
        reward = sum(parts.values())
        score = reward / sum(function.weight for function in self._functions)
        return Verdict(score, min(values.values()) == 1, reward, reward_parts=parts)
