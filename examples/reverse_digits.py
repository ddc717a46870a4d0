"""A whole environment: write a number's digits in reverse. See docs/custom-environments.md."""

import re

from rollmill import Environment, EnvSettings, Reply, Task, TaskKey, Verdict, split_of


class ReverseSettings(EnvSettings):
    shortest: int = 3
    """Digits at level 1. Each further level adds one."""


class ReverseDigits(Environment):
    Settings = ReverseSettings
    levels = 6

    def task(self, key: TaskKey) -> Task:
        rng = key.rng()
        length = self.settings.shortest + (key.level or 1) - 1
        # The content decides the side, so that no seed can put a held-out task into training.
        while True:
            digits = "".join(rng.choices("123456789", k=length))
            if split_of(digits, eval_share=0.1) == key.split:
                break
        prompt = f"Write the digits of {digits} in reverse, inside <answer></answer>."
        return Task([{"role": "user", "content": prompt}], answer=digits[::-1], level=key.level)

    def score(self, task: Task, reply: Reply) -> Verdict:
        found = re.findall(r"<answer>\s*(\d+)\s*</answer>", reply.text)
        if len(found) != 1:
            return Verdict(0.0, correct=False, format_error="answer")
        right = found[0] == task.answer
        return Verdict(float(right), correct=right, given_answer=found[0])

    def demonstration(self, task: Task, prefill: str) -> str:
        return f"<answer>{task.answer}</answer>"
