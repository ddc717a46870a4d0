"""The `reasoning-gym` environment: any of that library's tasks."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import Field, JsonValue, PositiveInt

from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.envs.episode import Episode
from rollmill.pipeline.envs.splits import split_of
from rollmill.pipeline.envs.task import Task, TaskKey
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe.section import EnvSettings
from rollmill.pipeline.scoring.verdict import Reply, Verdict, after_thinking
from rollmill.schemas.records import Message

_RULES = "\n\nEnd your reply with the final answer inside <answer></answer>."
_TAG = re.compile(r"</?answer>", re.IGNORECASE)
_TRIES = 2000
_ITEMS = 2**31


class GymSettings(EnvSettings):
    task: str
    """reasoning-gym's name for the task, such as `leg_counting`."""
    config: dict[str, JsonValue] = {}
    """The task's own settings."""
    eval_share: float = Field(default=0.1, gt=0, lt=1)
    """The share of the tasks that is held out."""
    attempts: PositiveInt = 1
    """After a wrong answer the model is told so, and may answer again, up to this many times in
    all. The last answer is scored."""


class ReasoningGym(Environment):
    Settings = GymSettings
    settings: GymSettings

    def __init__(self, settings: GymSettings) -> None:
        super().__init__(settings)
        self.has_episodes = settings.attempts > 1
        if settings.attempts > settings.max_turns:
            raise InputError("env.attempts is above env.max_turns, which would end them first.")
        try:
            import reasoning_gym
        except ImportError:
            raise InputError(
                "This environment needs an extra. In rollmill's checkout: pip install '.[gym]'"
            ) from None
        try:
            self._dataset: Any = reasoning_gym.create_dataset(
                settings.task, **{**settings.config, "seed": 0, "size": _ITEMS}
            )
        except (ValueError, TypeError, AssertionError) as error:
            raise InputError(f"reasoning-gym refused env.task or env.config: {error}") from error

    def task(self, key: TaskKey) -> Task:
        # The library adds seed and index, so nearby seeds would share tasks: ours picks the index.
        rng = key.rng()
        for _ in range(_TRIES):
            item = rng.randrange(_ITEMS)
            entry = self._dataset[item]
            if split_of(entry["question"], self.settings.eval_share) == key.split:
                answer = entry["answer"]
                return Task(
                    [{"role": "user", "content": entry["question"].strip() + _RULES}],
                    answer if answer is None or isinstance(answer, str) else json.dumps(answer),
                    metadata={"task": self.settings.task, "item": item},
                )
        raise InputError(f"{self.settings.task} has too few different questions to hold some out.")

    def split_key(self, task: Task) -> str:
        return task.prompt_hash

    def episode(self, task: Task) -> Episode:
        return _Attempts(self, task) if self.has_episodes else Episode()

    def score(self, task: Task, reply: Reply) -> Verdict:
        pieces = _TAG.split(after_thinking(reply.text) or "")
        if reply.cut_off or len(pieces) < 3:
            return Verdict(0.0, False, format_error="cut_off" if reply.cut_off else "answer")
        given = pieces[-2].strip()
        # Made again, since an entry holds sets and tuples that JSON would not bring back.
        credit = float(self._dataset.score_answer(given, self._dataset[task.metadata["item"]]))
        # Its partial credit shapes the reward; the verdict is all or nothing.
        return Verdict(float(credit >= 1), credit >= 1, credit, given_answer=given[:200])

    def demonstration(self, task: Task, prefill: str) -> str | Sequence[str | Message]:
        if task.answer is None:
            return super().demonstration(task, prefill)
        answer = f"<answer>{task.answer}</answer>"
        return answer if answer.startswith(prefill) else f"{prefill}</think>{answer}"


@dataclass
class _Attempts(Episode):
    env: ReasoningGym
    task: Task
    has_state = False

    def step(self, reply: Reply) -> str | Verdict:
        verdict = self.env.score(self.task, reply)
        made = sum(turn["role"] == "user" for turn in reply.messages)
        if verdict.correct or reply.cut_off or made >= self.env.settings.attempts:
            return verdict
        fault = "You gave no answer." if verdict.format_error else "That answer is wrong."
        return f"{fault} Try again.{_RULES}"
