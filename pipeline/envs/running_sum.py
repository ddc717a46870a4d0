"""The `running-sum` environment: add up some digits, and write every step."""

from itertools import accumulate, takewhile

from rollmill.pipeline.envs.base import Environment
from rollmill.pipeline.envs.splits import split_of
from rollmill.pipeline.envs.task import Task, TaskKey
from rollmill.pipeline.scoring.verdict import Reply, Verdict, after_thinking

_EXAMPLE = [2, 5, 1, 4, 3, 6, 2, 7]


class RunningSum(Environment):
    levels = 6  # of 3 to 8 digits
    scores_at_once = True

    def task(self, key: TaskKey) -> Task:
        rng, example = key.rng(), _EXAMPLE[: (key.level or 1) + 2]
        while True:
            digits = [rng.randint(1, 9) for _ in example]
            if digits != example and split_of(str(digits), eval_share=0.1) == key.split:
                break
        prompt = [
            {"role": "user", "content": _question(example)},
            {"role": "assistant", "content": "\n".join(_steps(example))},
            {"role": "user", "content": _question(digits)},
        ]
        return Task(prompt, "\n".join(_steps(digits)), key.level, metadata={"digits": digits})

    def score(self, task: Task, reply: Reply) -> Verdict:
        """The reward also counts the steps before the first wrong one."""
        lines = (after_thinking(reply.text) or "").replace(" ", "").split()
        steps = _steps(task.metadata["digits"])
        right = len(list(takewhile(bool, map(str.__eq__, lines, steps))))
        correct = lines == steps and not reply.cut_off
        return Verdict(float(correct), correct, reward=(right + correct) / (len(steps) + 1))

    def demonstration(self, task: Task, prefill: str) -> str:
        return f"{prefill}{task.answer}"


def _question(digits: list[int]) -> str:
    return f"Work out {'+'.join(map(str, digits))}, one step a line."


def _steps(digits: list[int]) -> list[str]:
    pairs = zip(accumulate(digits), digits[1:], strict=False)
    return [f"{total}+{digit}={total + digit}" for total, digit in pairs]
