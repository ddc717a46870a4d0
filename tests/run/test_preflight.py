"""What would fail, or crawl on the CPU, is refused before anything is sampled or loaded."""

import shutil
import sys

import pytest
import torch
import transformers

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.models import devices, gpus
from rollmill.pipeline.run.opening import open_run
from rollmill.pipeline.run.rounds import Rounds
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.run_settings import Invocation
from rollmill.pipeline.training import networks
from support import machines
from support.machines import BUSY, H100, RTX_4090, numbered
from support.rounds import opened
from support.runs import SHORT
from support.training import settings, stale_rows, write_rows

machine = machines.machine

SHORT_TURNS = {
    "env.tools": ["rollmill.pipeline.text:printable"],
    "sampling.max_tokens": 2000,
    "train.gradient_checkpointing": False,
}
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 11040)"


@pytest.fixture
def qwen3_4b(tmp_path, tiny_model):
    """Its config, without weights."""
    folder = shutil.copytree(tiny_model(), tmp_path / "4b", ignore=lambda *_: ["model.safetensors"])
    transformers.Qwen3Config(
        hidden_size=2560,
        intermediate_size=9728,
        num_hidden_layers=36,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
        max_position_embeddings=40960,
    ).save_pretrained(folder)
    return folder


def test_a_gpu_that_torch_cannot_use_stops_every_command(cli, machine, tiny_model, monkeypatch):
    def initialise():
        raise RuntimeError(f"{OLD_DRIVER}.\nPlease update")

    machine(H100)
    model = str(tiny_model())
    write_rows("data/rows.parquet", stale_rows(tiny_model()))
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    message = cli("train", "data", code=2).message
    assert "H100" in message and "without CUDA" in message and "train.device to cpu" in message

    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", initialise)
    generate = ("generate", *SHORT, "--model", tiny_model(), "--groups", 1)
    message = cli(*generate, code=2).message
    assert OLD_DRIVER in message and "policy.device to cpu" in message
    with pytest.raises(InputError, match="too old"), opened("run", {"policy.model": model}):
        pass


def test_the_cpu_is_used_when_asked_for_and_is_logged(cli, machine, tiny_model, monkeypatch):
    machine(H100)
    generate = ("generate", *SHORT, "--model", tiny_model(), "--groups", 1)
    assert "policy uses cpu" in cli(*generate, "--set", "policy.device=cpu").err
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    write_rows("data/rows.parquet", stale_rows(tiny_model()))
    assert "trainer uses cpu" in cli("train", "data").err


def test_a_driver_that_fails_matters_only_where_there_is_a_gpu(machine, tmp_path, monkeypatch):
    monkeypatch.setattr(gpus, "_PCI_DEVICES", tmp_path / "pci")
    machine("Failed to initialize NVML: Driver/library version mismatch", code=18)
    assert devices.find_device("auto", "device") != "cuda"
    (slot := tmp_path / "pci/0000:01:00.0").mkdir(parents=True)
    (slot / "vendor").write_text("0x10de\n")
    (slot / "class").write_text("0x030200\n")
    with pytest.raises(InputError, match="version mismatch"):
        devices.find_device("auto", "device")
    machine("No devices were found", code=6)  # a job that was given none of the machine's
    assert devices.find_device("auto", "device") != "cuda"


def test_a_gpus_memory_is_never_taken_for_less_than_it_is(machine, monkeypatch):
    machine(H100, "1" + RTX_4090[1:], "2, GPU-cc33, [N/A], [N/A], NVIDIA GB10")
    assert gpus.gpu_named("GPU-bb").memory == 24564 << 20
    assert gpus.gpu_named("2") is gpus.gpu_named("MIG-1") is gpus.gpu_of_device("cpu") is None
    machine(H100, "1" + RTX_4090[1:])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    assert "H100" in gpus.gpu_of_device("cuda").name  # CUDA may number them the other way round
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert "4090" in gpus.gpu_of_device("cuda").name


def start_rounds(model, fields):
    """Of the recipe with the longest replies."""
    fields = {"policy.model": str(model), "policy.server.python": sys.executable} | fields
    invocation = Invocation("run", "letter-counting", fields=fields)
    with open_run(invocation, RunFolder(model.parent / "run")) as context:
        Rounds(context)


@pytest.mark.parametrize(
    ("gpu_lines", "fields", "advice"),
    [
        ([RTX_4090], {}, None),
        ([RTX_4090], {"train.gradient_checkpointing": False}, "gradient_checkpointing to true"),
        ([RTX_4090], {"take_turns": False, "train.lora_rank": 128}, "take_turns to true"),
        ([RTX_4090], {"train.weights": "all"}, "train.weights to lora"),
        ([RTX_4090], {"train.micro_batch_tokens": 131072}, "lower train.micro_batch_tokens"),
        ([RTX_4090], SHORT_TURNS, "lower env.max_episode_tokens"),
        ([RTX_4090], SHORT_TURNS | {"env.max_episode_tokens": 4000}, None),
        ([BUSY], {}, None),  # whatever has it now may end
        ([BUSY], {"policy.base_url": "http://127.0.0.1:8000/v1"}, "leave out base_url"),
        ([RTX_4090] * 4, {"train.weights": "all", "train.parallel": "ddp"}, "train.parallel=fsdp"),
        ([RTX_4090] * 4, {"train.weights": "all"}, None),
        ([RTX_4090] * 4, {"train.weights": "all", "train.parallel": "fsdp"}, None),
    ],
)
def test_a_run_that_cannot_fit_is_refused_at_its_start(
    machine, qwen3_4b, gpu_lines, fields, advice
):
    machine(*numbered(gpu_lines), works=True)
    fields = fields | ({"train.devices": [0, 1, 2, 3]} if len(gpu_lines) > 1 else {})
    if advice is None:
        start_rounds(qwen3_4b, fields)
        return
    with pytest.raises(InputError, match=f"Training needs at least .*{advice}"):
        start_rounds(qwen3_4b, fields)


def test_train_refuses_before_it_loads_weights(cli, tiny_model, monkeypatch):
    write_rows("data/rows.parquet", stale_rows(tiny_model()))
    monkeypatch.setattr(gpus, "gpu_of_device", lambda _: gpus.Gpu("0", "GPU-a", "small", 200_000))
    monkeypatch.setattr(networks, "load_network", None)
    message = cli("train", "data", *settings(weights="all"), code=2).message
    assert "rows of 35 tokens" in message and "train.weights to lora" in message
