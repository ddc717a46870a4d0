"""The embedded engine changes adapters without loading the model again."""

import asyncio

import peft
import pytest
import torch

from rollmill.pipeline.engines.embedded import engine as embedded
from rollmill.pipeline.models.policy import Policy
from rollmill.pipeline.recipe.engine import EngineSettings
from support.random_policies import request
from support.tiny_models import largest_logprob_gap, load_plain

BASE = Policy(0, "base")


def adapter(model, folder, version, **options):
    torch.manual_seed(version)
    usual = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False}
    network = peft.get_peft_model(load_plain(model), peft.LoraConfig(**usual | options))
    network.save_pretrained(folder / str(version))
    return Policy.of(version, "base", folder / str(version))


def samples_of_each(model, policies, dtype="float32"):
    async def sample():
        engine = embedded.EmbeddedEngine(
            EngineSettings(model=str(model), device="cpu", dtype=dtype)
        )
        samples = []
        for policy in policies:
            await engine.use_policy(policy)
            samples.append(await engine.sample(request()))
        await engine.close()
        return samples

    return asyncio.run(sample())


def assert_are_those_of_peft(model, policies):
    for policy, samples in zip(policies, samples_of_each(model, policies), strict=True):
        rows = [vars(sample) | {"temperature": 1.0} for sample in samples]
        assert largest_logprob_gap(load_plain(model, policy.adapter), rows) < 1e-3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_adapter_leaves_no_trace_and_the_model_is_loaded_once(
    tiny_model, tmp_path, monkeypatch, dtype
):
    model, loads, load = tiny_model(), [], embedded.load_network
    few = adapter(model, tmp_path, 2, r=2, lora_alpha=6, target_modules=["q_proj"])
    policies = [adapter(model, tmp_path, 1), few, BASE, adapter(model, tmp_path, 3)]
    alone = [samples_of_each(model, [policy], dtype)[0] for policy in policies]
    monkeypatch.setattr(embedded, "load_network", lambda *own: loads.append(1) or load(*own))

    assert samples_of_each(model, policies, dtype) == alone
    assert len(loads) == 1 and len({tuple(own[0].logprobs) for own in alone}) == len(policies)


@pytest.mark.parametrize(
    "options",
    [
        {"lora_alpha": 3},
        {"use_rslora": True},
        {"use_dora": True},
        {"alpha_pattern": {"q_proj": 40}},
        {"target_modules": ["q_proj", "embed_tokens"]},
    ],
)
def test_any_kind_of_adapter_may_come_between_plain_ones(tiny_model, tmp_path, options):
    kinds = enumerate([{}, options, {}], 1)
    policies = [adapter(tiny_model(), tmp_path, version, **own) for version, own in kinds]
    assert_are_those_of_peft(tiny_model(), policies)


def test_a_model_whose_files_name_its_weights_otherwise_is_loaded_again(tiny_model, tmp_path):
    network = load_plain(model := tiny_model())
    network.config.tie_word_embeddings = True
    network.model.save_pretrained(bare := tmp_path / "bare")
    for path in model.glob("*"):
        if path.name.startswith(("tokenizer", "chat_template")):
            (bare / path.name).write_bytes(path.read_bytes())
    assert_are_those_of_peft(bare, [adapter(bare, tmp_path, version) for version in (1, 2)])
