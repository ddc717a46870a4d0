"""The `smallest-number` environment: pick the smallest of some two-digit numbers."""

import re

from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.envs.splits import split_of
from rollmill.pipeline.envs.task import Task, TaskKey
from rollmill.pipeline.scoring.verdict import Reply, Verdict, after_thinking


class SmallestNumber(Environment):
    levels = 8  # of 3 to 10 numbers
    scores_at_once = True

    def task(self, key: TaskKey) -> Task:
        rng = key.rng()
        while True:
            numbers = rng.sample(range(10, 100), (key.level or 1) + 2)
            if split_of(str(sorted(numbers)), eval_share=0.1) == key.split:  # in any order
                break
        question = f"Which is the smallest of {', '.join(map(str, numbers))}?"
        prompt = [{"role": "user", "content": question}]
        return Task(prompt, str(min(numbers)), key.level, metadata={"numbers": numbers})

    def score(self, task: Task, reply: Reply) -> Verdict:
        """A reply names one number, so that a list of them all cannot pass."""
        named = set(re.findall(r"-?\d+(?:\.\d+)?", after_thinking(reply.text) or ""))
        if len(named) != 1:
            return Verdict(0.0, correct=False, format_error="answer")
        given = named.pop()
        return Verdict(float(given == task.answer), given == task.answer, given_answer=given)

    def demonstration(self, task: Task, prefill: str) -> str:
        return f"{prefill} {task.answer}."
