"""A run that stops in mid-reply goes on from the journal's segments."""

import pytest

from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.journal import segment_numbers
from support.runs import read
from support.simulated_vllm import task
from support.simulated_vllm.replies import Lengths
from support.simulated_vllm.server import SimulatedVllm
from support.simulated_vllm.serving import serving_in_thread

TWO_TURNS = """
from rollmill import Environment, Episode, Task, Verdict

class Twice(Episode):
    asked = False

    def step(self, reply):
        if self.asked:
            return Verdict(1.0, correct=True)
        self.asked = True
        return "Again."

class Talk(Environment):
    def task(self, key):
        return Task([{"role": "user", "content": f"Task {key.index}."}])

    def episode(self, task):
        return Twice()
"""
COMPARED = ("completion_token_ids", "logprobs", "loss_mask", "segments", "messages", "cost_usd")


@pytest.mark.parametrize("turns", [1, 2])
def test_a_budget_stops_between_segments_and_no_token_is_paid_twice(
    cli, tiny_model, tmp_path, turns
):
    (tmp_path / "talk.py").write_text(TWO_TURNS)
    lengths = Lengths(median=600, task_sigma=0, reply_sigma=0.3)
    server = SimulatedVllm(tiny_model(), lengths=lengths, speedup=1e4)
    with serving_in_thread(server) as url:
        (tmp_path / "long.yaml").write_text(
            f"env: {{name: {task.__file__ if turns == 1 else 'talk.py'}}}\n"
            f"policy: {{engine: vllm, model: {tiny_model()}, base_url: '{url}', "
            "segment_tokens: 100, price: {input: 1, output: 2}}\n"
            "sampling: {group_size: 4, max_tokens: 3000}\ngroups: 2\nseed: 0\n"
        )
        cli("generate", "long.yaml", "--out=whole")
        for_whole = server.counters.generated
        budget = {1: 2500, 2: 9000}[turns]
        cli("generate", "long.yaml", "--out=run", "--budget-tokens", budget, code=3)
        assert 0 < server.counters.generated - for_whole < budget + 8 * 100
        assert not read("run")
        cli("generate", "long.yaml", "--out=run", "--budget-tokens", 10**6)

    assert server.counters.generated == 2 * for_whole + 4  # one more start's probe
    whole, resumed = (
        sorted(([row[name] for name in COMPARED] for row in read(run)), key=repr)
        for run in ("whole", "run")
    )
    assert resumed == whole and len(whole) == 8
    assert all(len(row["segments"]) == 2 * turns - 1 for row in read("run"))
    assert not segment_numbers(RunFolder(tmp_path / "run").journal)
    rows, spent = read("run"), [row for row in read("run", "metrics") if row["stage"] == "spending"]
    dollars = max(row["value"] for row in spent if row["name"] == "dollars")
    assert dollars == pytest.approx(sum(row["cost_usd"] for row in rows))
