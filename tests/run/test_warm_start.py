import asyncio
from pathlib import Path

from rollmill import Environment, Task, Verdict
from rollmill.pipeline.run.opening import open_run
from rollmill.pipeline.run.warm_start import demonstrate
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.run_settings import Invocation
from support.runs import read


class Echo(Environment):
    def task(self, key):
        return Task(f"Say {key.index}", answer=key.index)

    def demonstration(self, task, prefill):
        return asyncio.run(asyncio.sleep(0, task.answer))  # as one that asks a teacher would

    def score(self, task, reply):
        return Verdict(float(reply.text == task.answer))


def test_worked_answers_are_scored_and_stored_in_order_and_once(cli, server):
    Path("echo.yaml").write_text(f"env: {{name: {__file__}}}\nwarm_start: {{demonstrations: 12}}\n")
    api = {"policy.engine": "openai", "policy.model": "scripted", "policy.base_url": server.url}
    for _ in range(2):
        invocation = Invocation("run", "echo.yaml", fields=api)
        with open_run(invocation, RunFolder(Path("run").absolute())) as context:
            demonstrate(context, 0)
    stored = [(row["group_seq"], row["completion"], row["score"]) for row in read("run")]
    assert stored == [(index, str(index), 1.0) for index in range(12)]
