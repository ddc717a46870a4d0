"""LoRA and all weights, in float32 and bfloat16, and `rollmill merge`."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from rollmill.pipeline.training import networks
from support.runs import SHORT
from support.tiny_models import TEMPLATE, load_plain
from support.training import settings, stale_rows, steps_of, weights_of, write_rows

FAST = settings(learning_rate=0.003)


@torch.no_grad()
def logits(network):
    return network(input_ids=torch.arange(20)[None]).logits


@pytest.fixture(params=["llama", "qwen", "gpt2"])
def model(request, cli, tiny_model):
    write_rows("data/rows.parquet", stale_rows(model := tiny_model(request.param)))
    return model


@pytest.mark.parametrize("weights", ["lora", "all"])
def test_bfloat16_keeps_an_update_that_16_bits_would_round_away(cli, model, weights):
    small = settings(weights=weights, learning_rate=1e-6, gradient_checkpointing=True)
    for dtype in ("bfloat16", "float32"):
        cli("train", "data", "--out", dtype, *small, *settings(dtype=dtype))
    [low], [high] = steps_of("bfloat16"), steps_of("float32")
    assert low["entropy"] != high["entropy"] == pytest.approx(low["entropy"], rel=0.02)
    start = load_plain(model).state_dict()
    moves = [
        (value - start.get(name, 0)).abs()
        for name, value in weights_of("bfloat16").items()
        if "lora_A" not in name and "proj" in name
    ]
    assert all(0.5e-6 < move.median() < 1.5e-6 for move in moves) and moves


def test_a_merged_policy_is_a_plain_model_with_the_adapters_outputs(cli, model):
    cli("train", "data", "--out", "trained", *FAST)
    cli("merge", "trained", "--out", "merged")
    assert not list(Path("merged").glob("adapter*"))
    assert transformers.AutoTokenizer.from_pretrained("merged").chat_template
    merged, adapted = (
        logits(load_plain("merged")),
        logits(load_plain(model, "trained/policies/0001")),
    )
    torch.testing.assert_close(merged, adapted, atol=1e-4, rtol=0)
    assert (merged - logits(load_plain(model))).abs().max() > 0.01
    assert "not empty" in cli("merge", "trained", "--out", "merged", code=2).message


def test_all_weights_go_on_from_an_adapter_and_from_themselves(cli, model):
    cli("train", "data", "--out", "adapter", *FAST)
    still = settings(weights="all", learning_rate=1e-12)
    cli("train", "data", "--policy", "adapter", "--out", "whole", *still)
    cli("train", "data", "--policy", "whole", "--out", "again", *still)
    cli("merge", "again", "--out", "half", "--dtype", "bfloat16")
    expected = logits(load_plain(model, "adapter/policies/0001"))
    torch.testing.assert_close(
        logits(load_plain("again/policies/0001")), expected, atol=1e-4, rtol=0
    )
    assert json.loads(Path("half/config.json").read_text())["dtype"] == "bfloat16"
    assert "train.weights=all" in cli("train", "data", "--policy", "whole", code=2).message


def test_a_whole_policy_evaluates_as_policy_and_as_model(cli, sample):
    sample()
    cli("train", "data", "--out", "whole", *FAST, *settings(weights="all"))
    evaluate = ["evaluate", *SHORT, "--set", "evaluation.tasks=20", "--json"]
    as_policy = cli(*evaluate, "--policy", "whole").json()
    as_model = cli(*evaluate, "--model", "whole/policies/0001").json()
    assert as_policy["statistics"] == as_model["statistics"]
    assert as_policy["accuracy"] == as_model["accuracy"]


@pytest.mark.parametrize("checkpointing", [False, True])
def test_checkpointing_really_computes_a_layer_again(cli, tiny_model, monkeypatch, checkpointing):
    write_rows("data/rows.parquet", stale_rows(tiny_model()))
    with_gradients, load = [], networks.load_network

    def watched(*arguments):
        attention = (network := load(*arguments)).model.layers[0].self_attn
        attention.register_forward_pre_hook(
            lambda *_: with_gradients.append(torch.is_grad_enabled())
        )
        return network

    monkeypatch.setattr(networks, "load_network", watched)
    cli("train", "data", *settings(gradient_checkpointing=checkpointing))
    assert sum(with_gradients) == 1 + checkpointing


def test_a_merged_model_has_the_template_that_it_was_trained_with(cli, tiny_model):
    write_rows("data/rows.parquet", stale_rows(tiny_model()))
    template = "Note. " + TEMPLATE
    cli("train", "data", "--algo", "sft", "--set", f"policy.chat_template={template}", "--out", "t")
    cli("merge", "t", "--out", "merged")
    assert transformers.AutoTokenizer.from_pretrained("merged").chat_template == template
