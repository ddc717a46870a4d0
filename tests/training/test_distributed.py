"""However an update is split into micro-batches or over processes, it is the same update."""

from pathlib import Path

import psutil
import pytest

from rollmill.pipeline.recipe.training import TrainSettings
from rollmill.pipeline.training import workers
from support.forked_trainers import ForkedTrainer
from support.rounds import opened, play
from support.runs import start, wait_until
from support.training import (
    assert_same_training,
    settings,
    stale_rows,
    steps_of,
    write_rows,
)

# Three updates. The last has one group, so a process may be left with nothing to do.
COMMON = {"batch_size": 8, "learning_rate": 0.001, "device": "cpu"}


@pytest.fixture
def train(cli, tiny_model):
    def run(architecture, out, **fields):
        if not Path("data").exists():
            write_rows("data/rows.parquet", stale_rows(tiny_model(architecture), groups=5))
        return cli("train", "data", "--out", out, *settings(**COMMON | fields))

    return run


@pytest.mark.parametrize("mean", ["token", "sequence", "constant"])
def test_micro_batches_do_not_change_any_mean(train, mean):
    train("llama", "whole", loss_mean=mean)
    train("llama", "cut", loss_mean=mean, micro_batch_tokens=1)
    assert_same_training("whole", "cut")


@pytest.mark.parametrize(
    ("parallel", "architecture", "fields"),
    [
        ("ddp", "llama", {"loss": "gspo", "kl_weight": 0.1, "mask_cut_off": True}),
        ("ddp", "qwen", {"algo": "dpo", "weights": "all", "pairs_per_task": 2}),
        ("fsdp", "qwen", {"algo": "dpo", "batch_size": 4, "gradient_checkpointing": True}),
        (
            "fsdp",
            "gpt2",
            {"loss": "cispo", "weights": "all", "kl_weight": 0.1, "max_grad_norm": 0.1},
        ),
    ],
)
def test_two_processes_make_the_update_of_one(train, monkeypatch, parallel, architecture, fields):
    train(architecture, "one", **fields)
    if architecture != "gpt2":  # its processes start and end as a user's do
        monkeypatch.setattr(workers, "ChildProcess", ForkedTrainer)
    distributed = {"devices": "[cpu, cpu]", "parallel": parallel, "micro_batch_tokens": 40}
    train(architecture, "two", **fields, **distributed)
    assert len(steps_of("two")) == 3 and Path("two/logs/trainer-1.log").exists()
    assert_same_training("one", "two")
    for rank in range(2 * (parallel == "ddp")):
        # While they add up, all gradients are views of DDP's one bucket: there is no second copy.
        passes = [line.split() for line in Path(f"gradients-{rank}.txt").read_text().splitlines()]
        assert {storages for tensors, storages in passes if int(tensors) > 20} == {"1"}


def test_sharded_processes_die_with_the_command_and_one_process_goes_on(train, cli):
    train("llama", "unbroken", epochs=12)
    distributed = settings(devices="[cpu, cpu]", parallel="fsdp", checkpoint_every_s=0)
    process = start(
        "train", "data", "--out", "broken", *settings(**COMMON, epochs=12), *distributed
    )
    wait_until(lambda: any(Path("broken").glob("checkpoints/step-*")) or process.poll() is not None)
    children = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.communicate()
    assert len(children) >= 2 and not psutil.wait_procs(children, timeout=30)[1]
    assert "Going on" in cli("train", "data", "--out", "broken", *settings(devices=[])).err
    assert_same_training("unbroken", "broken")


@pytest.mark.parametrize("is_read_after_the_exit", [False, True])
def test_a_workers_error_is_one_message(cli, tiny_model, monkeypatch, is_read_after_the_exit):
    def worker(*arguments, **options):
        started = ForkedTrainer(*arguments, **options)
        if is_read_after_the_exit:
            wait_until(started.exit_code)
        return started

    monkeypatch.setattr(workers, "ChildProcess", worker)
    rows = stale_rows(tiny_model())
    rows[0].logprobs = None
    write_rows("data/rows.parquet", rows)
    refusal = cli("train", "data", *settings(devices="[cpu]"), code=2).message
    assert refusal.startswith("GRPO cannot use these rows")


def test_unusable_devices_are_refused(cli, tiny_model):
    write_rows("data/rows.parquet", stale_rows(tiny_model()))
    assert "different GPUs" in cli("train", "data", *settings(devices="[0, cpu]"), code=2).message
    refusal = cli("train", "data", *settings(devices="[98, 99]"), code=2).message
    assert "cannot be used here" in refusal


@pytest.mark.parametrize(
    ("parallel", "take_turns", "starts"), [("fsdp", None, 2), ("ddp", True, 4)]
)
def test_workers_stay_between_rounds_unless_they_take_turns(
    cli, counter, monkeypatch, parallel, take_turns, starts
):
    started = []

    def worker(*arguments, **options):
        started.append(ForkedTrainer(*arguments, **options))
        return started[-1]

    monkeypatch.setattr(workers, "ChildProcess", worker)
    fields = {"policy.model": str(counter), "rounds": 2, "groups": 4, "sampling.seed": 0}
    fields |= {"train.batch_size": 16, "train.learning_rate": 3e-4}
    several = {"train.devices": ["cpu"] * 2, "train.parallel": parallel, "take_turns": take_turns}
    for name, own in (("one", fields), ("two", fields | several)):
        with opened(name, own) as plan:
            play(plan)
    assert len(started) == starts and None not in [own.exit_code() for own in started]
    for ours, theirs in zip(steps_of("one", 2), steps_of("two", 2), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-4)


def test_the_workers_of_a_clusters_only_node_meet_on_no_port(tmp_path):
    alone = TrainSettings(nodes=1, devices=["cpu", "cpu"])
    before = psutil.Process().net_connections()
    store = workers._rendezvous(tmp_path, 0, alone, "127.0.0.1")
    store.set("key", "value")
    assert not {*psutil.Process().net_connections()} - {*before}
