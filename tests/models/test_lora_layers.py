"""Adapters that vLLM takes. tests/real_vllm/test_adapter_modules.py asks vLLM the same."""

import asyncio
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file

from rollmill.pipeline.engines.base import LaunchPlan
from rollmill.pipeline.engines.registry import create_engine
from rollmill.pipeline.engines.vllm.adapters import named_for_vllm
from rollmill.pipeline.errors import InputError
from rollmill.pipeline.models.identity import resolve_model
from rollmill.pipeline.models.policy import Policy
from rollmill.pipeline.recipe.engine import EngineSettings
from rollmill.pipeline.training import networks, train_state
from support.model_families import make_family
from support.rounds import opened
from support.tiny_models import load_plain, make_tokenizer
from support.training import row, settings, weights_of, write_rows


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    return lambda name: path if (path := folder / name).exists() else make_family(path, name)


@pytest.fixture
def train(cli, family):
    write_rows("data/rows.parquet", [row(0, index, "abc", 1) for index in range(2)])

    def run(name, out, code=0, **fields):
        own = settings(algo="sft", batch_size=1, checkpoint_every_s=0, **fields)
        cli("train", "data", "--model", family(name), "--out", out, *own, code=code)
        return Path(out, "policies/0001").absolute()

    return run


def parts_of(run):
    """Such as `self_attn`, after what comes before the layer's number."""
    names = [name.removeprefix("base_model.model.").split("layers.") for name in weights_of(run)]
    return {name[0] + name[-1].split(".")[1] for name in names}


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("qwen2_moe", {"model.self_attn"}),
        ("gemma3", {"model.language_model.self_attn", "model.language_model.mlp"}),
    ],
)
def test_the_default_leaves_out_experts_and_the_vision_tower(train, family, name, parts):
    adapter = train(name, "run")
    assert parts_of("run") == parts
    loaded = peft.get_peft_model_state_dict(load_plain(family(name), adapter))
    torch.testing.assert_close(loaded, weights_of("run"))


def test_a_checkpoint_of_every_linear_layer_goes_on_with_those(train, monkeypatch):
    def interrupt(*_):
        raise InputError("stopped")

    train("qwen2_moe", "unbroken", lora_layers=["all-linear"])
    with monkeypatch.context() as patch:
        patch.setattr(networks, "default_layers", lambda _: ["all-linear"])
        patch.setattr(train_state.TrainState, "write_policy", interrupt)
        train("qwen2_moe", "broken", code=2)
    train("qwen2_moe", "broken")
    assert "model.mlp" in parts_of("broken")
    torch.testing.assert_close(weights_of("broken"), weights_of("unbroken"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "layers", "refusal"),
    [
        ("qwen2_moe", ["q_proj", "down_proj"], "mlp.experts, but vLLM refuses or ignores"),
        ("qwen2_moe", ["lm_head"], "lm_head, but vLLM has no LoRA"),
        ("gemma3", ["q_proj", "fc1"], "fc1, but it is not part of the language model"),
        ("gemma3", ["q_prj"], "Check train.lora_layers"),
        ("gemma3", ["q_proj"], None),
    ],
)
def test_layers_that_vllm_would_not_apply_are_refused_at_the_start(
    cli, family, server, name, layers, refusal
):
    fields = {"policy.engine": "vllm", "policy.base_url": server.url, "train.lora_layers": layers}
    run = opened("run", fields | {"policy.model": str(family(name))})
    if refusal is None:
        with run as plan:
            assert plan.unfinished()
    else:
        with pytest.raises(InputError, match=refusal), run:
            pass
    assert not server.bodies


def test_vllm_gets_a_text_models_adapter_under_the_whole_models_names(train, family, new_server):
    adapter, model = train("qwen3_5", "run"), family("qwen3_5")
    (adapter / "probe.json").unlink()  # the scripted server computes nothing

    async def given():
        server = new_server(model, make_tokenizer())
        engine = create_engine(EngineSettings(engine="vllm", model=str(model), base_url=server.url))
        engine.launch(LaunchPlan(Path("run/logs").absolute()))
        try:
            await engine.use_policy(Policy.of(1, engine.revision, adapter))
            [folder] = map(Path, server.adapters.values())
            return folder, load_file(folder / "adapter_model.safetensors")
        finally:
            await engine.close()

    copy, tensors = asyncio.run(given())
    own = weights_of("run").items()
    renamed = {name.replace(".layers.", ".language_model.layers."): value for name, value in own}
    torch.testing.assert_close(tensors, renamed, rtol=0, atol=0)
    assert not copy.exists()
    assert named_for_vllm(adapter, resolve_model(str(family("qwen2_moe")), None), copy) == adapter
