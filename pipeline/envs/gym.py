"""The `reasoning-gym` environment: any of that library's tasks."""

import json
import re
from typing import Any

from pydantic import Field, JsonValue

from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.envs.splits import split_of
from rollmill.pipeline.envs.task import Task, TaskKey
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe.section import EnvSettings
from rollmill.pipeline.scoring.verdict import Reply, Verdict, after_thinking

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


class ReasoningGym(Environment):
    Settings = GymSettings
    settings: GymSettings

    def __init__(self, settings: GymSettings) -> None:
        super().__init__(settings)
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

    def score(self, task: Task, reply: Reply) -> Verdict:
        pieces = _TAG.split(after_thinking(reply.text) or "")
        if reply.cut_off or len(pieces) < 3:
            return Verdict(0.0, False, format_error="cut_off" if reply.cut_off else "answer")
        given = pieces[-2].strip()
        # Made again, since an entry holds sets and tuples that JSON would not bring back.
        credit = float(self._dataset.score_answer(given, self._dataset[task.metadata["item"]]))
        # Its partial credit shapes the reward; the verdict is all or nothing.
        return Verdict(float(credit >= 1), credit >= 1, credit, given_answer=given[:200])

    def demonstration(self, task: Task, prefill: str) -> str:
        if task.answer is None:
            return super().demonstration(task, prefill)
        answer = f"<answer>{task.answer}</answer>"
        return answer if answer.startswith(prefill) else f"{prefill}</think>{answer}"
