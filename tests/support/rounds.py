"""`rollmill run` in this process, without Prefect, on a task that a tiny model can learn."""

from contextlib import contextmanager
from pathlib import Path

from rollmill import Environment, Task, Verdict
from rollmill.pipeline.run.opening import open_run
from rollmill.pipeline.run.rounds import Rounds
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.run_settings import Invocation

RECIPE = f"""
env: {{name: {__file__}}}
policy: {{model: unset}}
groups: 12
sampling: {{group_size: 8, max_tokens: 1, prefill: <answer>}}
train: {{learning_rate: 0.002, batch_size: 32}}
evaluation: {{tasks: 100, temperature: 1}}
"""


class WhichLetter(Environment):
    """0 for a row of z, and 1 for a row of q, so no constant answer does better than half."""

    def task(self, key):
        answer = key.index % 2
        text = f"{key.split[0]}{key.index} {'zq'[answer] * 24}"
        return Task([{"role": "user", "content": text}], answer=str(answer))

    def score(self, task, reply):
        given = reply.text.removeprefix("<answer>")[:1]
        return Verdict(
            float(given == task.answer), correct=given == task.answer, given_answer=given
        )


@contextmanager
def opened(folder, fields):
    (recipe := Path(folder).with_suffix(".yaml")).write_text(RECIPE)
    invocation = Invocation("run", str(recipe), fields=fields)
    with open_run(invocation, RunFolder(Path(folder).absolute())) as context:
        yield Rounds(context)


def play(plan, numbers=None):
    for number in numbers or plan.unfinished():
        plan.generate(number)
        if plan.trains:
            plan.train(number)
        plan.finish(number)
