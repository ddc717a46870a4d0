"""The plan for machines of several GPUs, which a scripted nvidia-smi lists."""

import os
import shutil
import sys
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import Mock

import pytest
import transformers

from rollmill.pipeline.engines import devices
from rollmill.pipeline.engines.vllm import launcher
from rollmill.pipeline.models import loading, memory
from rollmill.pipeline.models.identity import PinnedModel
from rollmill.pipeline.run import gpu_demands
from rollmill.pipeline.run.opening import open_run
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.run_settings import Invocation
from rollmill.pipeline.store.sources import open_sources
from rollmill.pipeline.training import networks
from support import machines
from support.machines import BUSY, H100, RTX_4090, numbered
from support.runs import read
from support.simulated_vllm.command import from_arguments
from support.simulated_vllm.machine import fake_gpus
from support.simulated_vllm.serving import serving_in_thread
from support.training import stale_rows, write_rows

machine = machines.machine

SHAPES = {
    "4b": (2560, 9728, 36, 32, 8),
    "32b": (5120, 25600, 64, 64, 8),
    "odd": (5120, 25600, 64, 30, 6),
}
LONG_JUDGE = {"judge.model": "32b", "judge.server.args": ["--max-model-len", "32k"]}
ALL = list("01234567")


@pytest.fixture(scope="module")
def models(tmp_path_factory, tiny_model):
    """Configs without weights. Each is built only once."""
    folders = {"tiny": str(tiny_model())}
    for name, (width, inner, layers, heads, kv_heads) in SHAPES.items():
        folder = tmp_path_factory.mktemp("models") / name
        shutil.copytree(tiny_model(), folder, ignore=lambda *_: ["model.safetensors"])
        transformers.Qwen3Config(
            hidden_size=width,
            intermediate_size=inner,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            num_key_value_heads=kv_heads,
            max_position_embeddings=40960,
            tie_word_embeddings=True,
        ).save_pretrained(folder)
        folders[name] = str(folder)
    built, build = {}, networks.meta_policy

    def meta_policy(base, start, settings):
        if (key := (base, settings.weights)) not in built:
            built[key] = build(base, start, settings)
        return built[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "meta_network", cache(loading.meta_network))
        patch.setattr(networks, "meta_policy", meta_policy)
        yield folders


@pytest.fixture
def planned(machine, models, tmp_path):
    @contextmanager
    def opened(lines, command="run", fields=None, recipe="letter-counting", parents=()):
        if lines:
            machine(*numbered(lines), works=True)
        fields = {"policy.model": "4b"} | (fields or {})
        for role in [name.split(".")[0] for name in fields if name.endswith(".model")]:
            fields[f"{role}.model"] = models[fields[f"{role}.model"]]
            fields[f"{role}.server.python"] = sys.executable
        invocation = Invocation(command, recipe, fields=fields, parents=parents)
        with open_run(invocation, RunFolder(tmp_path / "run")) as context:
            yield context

    return opened


def layout(context):
    """The policy's servers, the trainer's GPUs, and how it uses them."""
    train = context.recipe.train
    trainer = "".join(name.removeprefix("cuda:") for name in train.all_devices)
    how = [train.parallel] * bool(train.devices) + ["turns"] * context.engines.takes_turns
    return context.engines.by_role["policy"].settings.server.gpus, " ".join([trainer, *how])


@pytest.mark.parametrize(
    ("lines", "fields", "servers", "trainer"),
    [
        ([H100] * 8, {}, ALL[:6], "67 ddp"),
        ([H100] * 4, {}, ALL[:3], "3"),
        ([H100] * 2, {}, ALL[:2], "01 ddp turns"),  # or the trainer's GPU would mostly wait
        ([H100] * 2, {"take_turns": False}, ["0"], "1"),
        ([H100], {}, [], "auto turns"),
        ([H100] * 4, {"max_staleness": 0}, ALL[:4], "0123 ddp turns"),
        ([H100] * 4, {"take_turns": True}, ALL[:4], "0123 ddp turns"),
        ([H100] * 8, {"sampling.max_tokens": 1024}, ALL[:3], "34567 ddp"),
        ([H100] * 8, {"train.weights": "all"}, ALL[:6], "67 fsdp"),
        ([H100] * 8, {"policy.model": "32b"}, ["0,1", "2,3", "4,5"], "67 fsdp"),
        ([H100] * 8, {"policy.model": "tiny", "max_staleness": 0}, ["0"], "0 turns"),
        ([RTX_4090] * 4, {}, ALL[:3], "3"),
        ([RTX_4090] * 4, {"train.weights": "all"}, ALL[:4], "0123 fsdp turns"),
        ([BUSY, H100, H100, BUSY, H100, H100], {}, ["1", "2", "4"], "5"),
        ([BUSY, H100], {}, ["1"], "1 turns"),
        ([BUSY, BUSY], {}, [], "auto turns"),
        # The rest is planned around what the recipe says.
        ([H100] * 4, {"train.device": "cuda:0"}, ["1", "2", "3"], "0"),
        ([H100] * 8, {"policy.server.gpus": [0]}, ["0"], "1"),
        ([H100] * 8, {"policy.server.args": ["-tp", 2]}, ["0,1", "2,3", "4,5"], "67 ddp"),
        ([H100] * 8, {"train.parallel": "fsdp"}, ALL[:6], "67 fsdp"),
        ([H100] * 4, {"train.devices": [0, 1], "train.weights": "all"}, ["2", "3"], "01 fsdp"),
        ([H100] * 2, {"train.device": "cpu"}, ALL[:2], "cpu"),
        ([BUSY, H100], {"policy.base_url": "http://127.0.0.1:9/v1"}, [], "1"),
    ],
)
def test_a_run_divides_the_gpus(planned, lines, fields, servers, trainer):
    with planned(lines, "run", fields) as context:
        assert layout(context) == (servers, trainer)


@pytest.mark.parametrize(
    ("lines", "command", "fields", "servers"),
    [
        ([H100] * 8, "generate", {}, ALL),
        ([H100] * 8, "evaluate", {"evaluation.tasks": 20, "evaluation.samples": 30}, ALL),
        ([H100] * 8, "evaluate", {"evaluation.tasks": 20}, ["0"]),
        ([H100] * 8, "generate", {"groups": 4}, ["0"]),
        ([H100] * 8, "generate", {"policy.model": "tiny", "keep": 10**7}, ["0"]),
        ([RTX_4090] * 8, "generate", {"policy.model": "32b"}, [",".join(ALL)]),
        ([H100] * 5, "generate", {"policy.model": "32b"}, ["0,1", "2,3"]),
        ([RTX_4090] * 4, "generate", {"policy.model": "odd"}, ["0,1", "2,3"]),  # 30 heads
        (
            [H100] * 2,
            "generate",
            {"policy.model": "32b", "policy.server.args": ["-q", "fp8"]},
            ALL[:2],
        ),
    ],
)
def test_sampling_takes_the_gpus_that_the_job_is_worth(planned, lines, command, fields, servers):
    with planned(lines, command, fields) as context:
        assert layout(context)[0] == servers


@pytest.mark.parametrize(("rows", "servers"), [(20, 1), (3000, 4)])
def test_a_files_rows_size_the_job(planned, tmp_path, rows, servers):
    (tasks := tmp_path / "tasks.csv").write_text("prompt\n" + "\n".join(map(str, range(rows))))
    fields = {"env.tasks": str(tasks), "sampling.max_tokens": 6000}
    with planned([H100] * 4, "generate", fields, "prompts") as context:
        assert len(layout(context)[0]) == servers


@pytest.mark.parametrize(
    ("count", "fields", "policy", "judge"),
    [
        (4, {"judge.model": "4b"}, ALL[:4], ALL[:4]),  # the same servers
        (4, {"judge.model": "32b"}, ["0"], ["1", "2", "3"]),
        (4, LONG_JUDGE, ["2"], ["0,1"]),
        (2, LONG_JUDGE, ["0"], ["0,1"]),
        (4, {"judge.model": "4b", "policy.server.gpus": [2, 3]}, ["2", "3"], ["2", "3"]),
        (4, {"judge.model": "tiny", "judge.server.gpus": [0]}, ["1", "2", "3"], ["0"]),
    ],
)
def test_a_judge_gets_its_part(planned, count, fields, policy, judge):
    with planned([H100] * count, "generate", fields | {"groups": 10**5}, "philosophy") as context:
        found = [own.settings.server.gpus for own in context.engines.by_role.values()]
    assert found == [policy, judge]


def test_a_judge_has_other_gpus_than_a_policy_whose_weights_are_replaced(planned):
    fields = {"judge.model": "4b", "train.weights": "all"}
    with planned([H100] * 8, "run", fields, "philosophy") as context:
        assert {*context.recipe.judge.server.gpus}.isdisjoint(context.recipe.policy.server.gpus)
        assert context.recipe.judge.server.gpus and not context.engines.takes_turns


@pytest.mark.parametrize(("epochs", "trainer"), [(1, ["cuda:1"]), (2000, ["cuda:1", "cuda:2"])])
def test_train_takes_the_free_gpus_that_its_rows_are_worth(
    planned, tiny_model, tmp_path, epochs, trainer
):
    write_rows(tmp_path / "data/rows.parquet", stale_rows(tiny_model()))
    parents = open_sources([tmp_path / "data"])
    with planned([BUSY, H100, H100], "train", {"train.epochs": epochs}, "", parents) as context:
        assert context.recipe.train.all_devices == trainer


def test_only_visible_gpus_are_used_and_the_plan_is_not_stored(planned, machine, monkeypatch):
    machine(*numbered([H100] * 7 + [BUSY]), works=True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,5,GPU-4,1,2")
    with planned(None) as context:
        assert layout(context) == (["5", "GPU-4", "1"], "4")
        assert context.gpu_plan.splitlines() == [
            "Plan for this machine (NVIDIA H100 80GB HBM3, 79.6 GiB):",
            "  policy: 3 vLLM servers, on GPUs 5, GPU-4, 1",
            "  trainer: one process, on GPU 2",
            "  Sampling and training overlap.",
            "  In use by other processes: GPU 7",
        ]
    with planned([H100] * 2) as context:
        assert layout(context) == (["0", "1"], "01 ddp turns")
    stored = context.folder.description()
    assert stored["changes"] == [] and stored["recipe"]["policy"]["server"]["gpus"] == []
    assert [stored["recipe"]["train"][key] for key in ("device", "devices")] == ["auto", []]


def test_of_unlike_gpus_one_size_is_used_where_their_numbers_are_certain(planned, monkeypatch):
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    lines = [RTX_4090, H100, RTX_4090, H100]
    with planned(lines, "generate") as context:  # torch may have numbered them already
        assert layout(context)[0] == [] and "CUDA_DEVICE_ORDER" in context.gpu_plan
    monkeypatch.setattr(devices, "_may_have_begun_cuda", lambda: False)
    with planned(lines, "generate") as context:
        assert layout(context)[0] == ["1", "3"] and "another size: GPUs 0, 2" in context.gpu_plan
        assert os.environ["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"


def test_without_torch_the_files_tell_a_models_size(models, tmp_path, monkeypatch):
    folder = shutil.copytree(models["4b"], tmp_path / "model")
    for name in ("model-1-of-2", "model-2-of-2", "consolidated"):
        Path(folder, f"{name}.safetensors").write_bytes(bytes(1000))
    model = PinnedModel(str(folder), "local")
    with_torch = memory.model_size(model, "auto")
    monkeypatch.setattr(memory, "find_spec", lambda _: None)
    size = memory.model_size(model, "auto")
    assert (size.weights, size.cache_per_token) == (2000, with_torch.cache_per_token)


def test_servers_start_together_on_the_planned_gpus_and_all_sample(cli, models, monkeypatch):
    """Those of the policy and of the judge, which has other arguments and so its own."""
    started, waited_with = [], []
    with ExitStack() as servers:

        def start(name, command, *, log, env):
            server, _ = from_arguments(command("")[1:], lengths={"median": 8}, speedup=1e6)
            started.append((env("")["CUDA_VISIBLE_DEVICES"], server))
            return Mock(
                url=servers.enter_context(serving_in_thread(server)),
                wait_until_ready=lambda *_: waited_with.append(len(started)),
                exit_code=lambda: None,
            )

        monkeypatch.setattr(launcher, "PrivateServer", start)
        monkeypatch.setenv("ROLLMILL_VLLM_PYTHON", sys.executable)
        monkeypatch.setattr(gpu_demands, "_LEAST_WORK_S", 0.1)
        command = ["estimate", "philosophy", "--model", models["4b"], "--sample", 8, "--out", "run"]
        command += [
            "--set",
            f"judge.model={models['4b']}",
            "--set",
            "judge.server.args=[--seed, 1]",
        ]
        command += ["--groups", 48, "--set", "judge.verdict=text", "--set", "judge.tries=1"]
        with fake_gpus(Path("bin").absolute(), 5):
            done = cli(*command)
    assert (
        "policy: 2 vLLM servers, on GPUs 0, 1\n  judge: 3 vLLM servers, on GPUs 2, 3, 4" in done.out
    )
    assert [gpu for gpu, _ in started] == ALL[:5] and waited_with == [5] * 5
    assert all(server.counters.generated > 8 for _, server in started)
    assert len(read("run")) == 16
