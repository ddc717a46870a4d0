"""What only a GPU can show. `make test-cuda` runs this."""

import gc
from pathlib import Path

import pytest
import torch

from rollmill.pipeline.run import train
from support.rounds import opened, play
from support.runs import read
from support.tiny_models import largest_logprob_gap, load_plain
from support.training import settings, stale_rows, steps_of, write_rows

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def gpu():
    assert torch.cuda.is_available(), "these tests need a CUDA GPU"


def norms(run):
    return [step["grad_norm"] for step in steps_of(run)]


@pytest.mark.parametrize("architecture", ["llama", "qwen", "gpt2"])
@pytest.mark.parametrize("weights", ["lora", "all"])
@pytest.mark.parametrize("algo", ["grpo", "dpo", "sft"])
def test_the_gpu_computes_what_the_cpu_does(cli, tiny_model, architecture, weights, algo):
    write_rows("data/rows.parquet", stale_rows(tiny_model(architecture)))
    common = settings(algo=algo, weights=weights, epochs=2, kl_weight=0.1)
    cli("train", "data", "--out", "cpu", *common, *settings(device="cpu"))
    cli("train", "data", "--out", "exact", *common, *settings(dtype="float32"))
    cli("train", "data", "--out", "bf16", *common, *settings(gradient_checkpointing=True))
    assert norms("exact") == pytest.approx(norms("cpu"), rel=1e-3)
    assert norms("exact") != norms("bf16") == pytest.approx(norms("cpu"), rel=0.15)


@pytest.mark.parametrize(
    ("parallel", "weights"), [("ddp", "lora"), ("fsdp", "lora"), ("fsdp", "all")]
)
def test_processes_on_every_gpu_make_the_update_of_one(cli, tiny_model, parallel, weights):
    write_rows("data/rows.parquet", stale_rows(tiny_model()))
    common = settings(weights=weights, batch_size=4, kl_weight=0.1, checkpoint_every_s=0)
    cli("train", "data", "--out", "one", *common)
    several = settings(devices=list(range(torch.cuda.device_count())), parallel=parallel)
    cli("train", "data", "--out", "several", *common, *several)
    assert norms("several") == pytest.approx(norms("one"), rel=0.05)


@pytest.mark.parametrize("take_turns", [None, False])
def test_rounds_on_one_gpu_learn_in_turns_or_side_by_side(cli, counter, take_turns):
    fields = {"policy.model": str(counter), "rounds": 12, "max_staleness": 1}
    with opened("run", fields | {"take_turns": take_turns}) as plan:
        play(plan)
        assert plan.evaluate(11).overall.accuracy > 0.8
    ages = cli("query", "run", "staleness", "--format", "json").json()
    assert max(row["staleness"] or 0 for row in ages) == (take_turns is False)


def test_an_engine_that_takes_turns_leaves_the_gpu_to_the_trainer(cli, counter, monkeypatch):
    def live_weights():
        gc.collect()
        return sum(
            type(found) is torch.nn.Parameter and found.is_cuda for found in gc.get_objects()
        )

    seen, launch, before = [], train.launch, live_weights()
    monkeypatch.setattr(train, "launch", lambda *job: (seen.append(live_weights()), launch(*job)))
    exact = {"policy.dtype": "float32", "train.dtype": "float32"}
    with opened("run", {"policy.model": str(counter), "rounds": 2} | exact) as plan:
        play(plan)
    assert seen == [before, before]
    second = [row for row in read("run") if row["round"] == 1]
    assert largest_logprob_gap(load_plain(counter, Path("run/policies/0001")), second) < 1e-3
