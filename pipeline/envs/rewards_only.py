"""The `rewards` environment: a file of prompts, and plain functions that give the verdict."""

import json

from pydantic import Field

from rollmill.pipeline.envs.from_rows import RowEnvironment, RowSettings
from rollmill.pipeline.envs.reward_functions import load_all
from rollmill.pipeline.envs.task import Reply, Task, Verdict
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.inputs.rows import BadRowError, Row
from rollmill.pipeline.recipe.section import RewardTerm
from rollmill.schemas.records import Message

_PROMPT = ("prompt", "question", "problem", "instruction", "input", "messages")
_ANSWER = ("answer", "ground_truth", "target", "gold", "solution")


class RewardsSettings(RowSettings):
    rewards: list[RewardTerm] = Field(min_length=1)
    """Functions that give 0 to 1. Their weighted mean is the score, and only 1 is correct."""


class RewardsOnly(RowEnvironment):
    Settings = RewardsSettings
    columns = (*_PROMPT, *_ANSWER)

    def __init__(self, settings: RewardsSettings) -> None:
        super().__init__(settings)
        self._functions = load_all(settings.rewards)
        if any(function.weight <= 0 for function in self._functions):
            raise InputError("A weight in env.rewards must be above 0; a penalty is env.shaping.")

    def task_from(self, row: Row) -> Task:
        answer = row.get(*_ANSWER)
        if answer is not None:
            answer = answer.strip() if isinstance(answer, str) else json.dumps(answer)
        return Task(_messages(row.get(*_PROMPT)), answer)

    def score(self, task: Task, reply: Reply) -> Verdict:
        values = {function: function(task, reply) for function in self._functions}
        for function, value in values.items():
            if not 0 <= value <= 1:
                raise ValueError(f"{function.name} returned {value}; env.rewards takes 0 to 1")
        parts = {function.name: function.weight * value for function, value in values.items()}
        reward = sum(parts.values())
        score = reward / sum(function.weight for function in self._functions)
        return Verdict(score, min(values.values()) == 1, reward, reward_parts=parts)


def _messages(prompt: object) -> list[Message]:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt.strip()}]
    if isinstance(prompt, list) and all(
        isinstance(turn, dict) and all(isinstance(turn.get(k), str) for k in ("role", "content"))
        for turn in prompt
    ):
        return [{"role": turn["role"], "content": turn["content"]} for turn in prompt]
    raise BadRowError("it has no prompt, as text or as a list of {role, content}")
