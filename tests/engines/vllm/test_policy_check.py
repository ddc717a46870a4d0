"""A scripted server scores with real networks, and is at times wrong about which it holds."""

import asyncio
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.utils.rnn import pad_sequence

import rollmill
from rollmill.pipeline.durable import read_json
from rollmill.pipeline.engines.base import LaunchPlan
from rollmill.pipeline.engines.registry import create_engine
from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.models.identity import resolve_model
from rollmill.pipeline.models.policy import PROBE_FILE, Policy, weight_files
from rollmill.pipeline.recipe.engine import EngineSettings
from support.tiny_models import load_plain, make_tokenizer


@pytest.fixture(scope="module")
def trained(counter, tmp_path_factory):
    """Policies of the real trainer, by name."""
    folder, model = tmp_path_factory.mktemp("trained"), str(counter)
    rollmill.generate(
        "letter-counting", small=True, level=1, model=model, groups=4, out=folder / "data"
    )
    revision, policies = resolve_model(model, None).revision, {}
    for name, start, fields in [
        ("barely", None, {"learning_rate": 1e-6}),
        ("adapter", None, {"learning_rate": 1e-2}),
        ("whole", None, {"learning_rate": 1e-3, "weights": "all"}),
        ("far whole", None, {"learning_rate": 1e-2, "weights": "all"}),
        ("next whole", "whole", {"learning_rate": 1e-5, "weights": "all"}),
    ]:
        own = {f"train.{key}": value for key, value in fields.items()}
        own |= {"policy.adapter": str(policies[start].folder)} if start else {}
        rollmill.train(folder / "data", model=model, algo="sft", out=folder / name, set=own)
        policies[name] = Policy.of(1, revision, folder / name / "policies/0001")
    return policies


@pytest.fixture
def serve(new_server, counter, tmp_path):
    """`really` says which weights and adapter answer, of those that the server was given."""

    def run(*policies, really=lambda *given: given, dtype=torch.float32, noise=0):
        @torch.no_grad()
        def top_logprobs(weights, adapter, prompts):
            network = load_plain(*really(weights, adapter)).to(dtype)
            rows = pad_sequence([torch.tensor(prompt) for prompt in prompts], batch_first=True)
            logits = network(rows).logits[range(len(rows)), [len(own) - 1 for own in prompts]]
            top = (logits.float() + noise * torch.randn(logits.shape)).log_softmax(-1).topk(20)
            pairs = zip(top.indices.tolist(), top.values.tolist(), strict=True)
            # With a token that was sampled against the odds.
            return [{0: -30.0} | dict(zip(*pair, strict=True)) for pair in pairs]

        async def use():
            engine.launch(LaunchPlan(tmp_path / "logs"))
            try:
                for policy in policies:
                    await engine.use_policy(policy)
            finally:
                await engine.close()

        torch.manual_seed(0)
        server = new_server(counter, make_tokenizer())
        server.top_logprobs, server.dtype = top_logprobs, str(dtype)
        settings = EngineSettings(engine="vllm", model=server.model, base_url=server.url)
        engine = create_engine(settings)
        try:
            asyncio.run(use())
        finally:
            assert not server.adapters and server.weights == server.model

    return run


def without_adapter(weights, adapter):
    return weights, None


def changed_copy(policy, folder, zeroed=None):
    """Without its probe, like an adapter from elsewhere, and with some modules at zero."""
    shutil.copytree(policy.folder, folder, ignore=shutil.ignore_patterns(PROBE_FILE))
    if zeroed:
        weights = load_file(file := folder / "adapter_model.safetensors")
        save_file({k: v * 0 if zeroed in k else v for k, v in weights.items()}, file)
    return Policy(1, policy.policy_id, folder)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_true_server_passes_however_it_rounds(serve, trained, dtype):
    serve(*trained.values(), dtype=dtype)
    assert all(own.folder / PROBE_FILE in weight_files(own.folder) for own in trained.values())


@pytest.mark.parametrize("name", ["barely", "adapter"])
def test_an_ignored_adapter_stops_the_run(serve, trained, name):
    with pytest.raises(RollmillError, match="exactly those of the base model"):
        serve(trained[name], really=without_adapter)


def test_it_is_noticed_on_a_server_whose_load_moves_every_digit(serve, trained):
    serve(trained["barely"], trained["adapter"], noise=0.03)
    with pytest.raises(RollmillError, match="from the trainer's"):
        serve(trained["adapter"], really=without_adapter, noise=0.03)


def test_an_adapter_of_which_a_part_is_ignored_stops_the_run(serve, trained, tmp_path):
    part = changed_copy(trained["adapter"], tmp_path / "part", zeroed="o_proj").folder
    with pytest.raises(RollmillError, match="from the trainer's"):
        serve(trained["adapter"], really=lambda weights, adapter: (weights, adapter and part))


def test_weights_that_a_reload_did_not_replace_stop_the_run(serve, trained):
    first, second = trained["whole"], trained["next whole"]

    def keeps_the_first(weights, adapter):
        return first.folder if Path(weights) == second.folder else weights, None

    with pytest.raises(RollmillError, match=f"exactly those of policy {first.policy_id}"):
        serve(first, second, really=keeps_the_first)


def test_whole_weights_are_held_to_the_trainers_if_both_round_them_alike(serve, trained, counter):
    def another(weights, adapter):
        return weights if weights == str(counter) else trained["far whole"].folder, None

    with pytest.raises(RollmillError, match="from the trainer's"):
        serve(trained["whole"], really=another)
    serve(trained["whole"], really=another, dtype=torch.bfloat16)


def test_a_policy_without_a_probe_must_differ_from_the_base(serve, trained, counter, tmp_path):
    for name in ("barely", "whole"):
        serve(old := changed_copy(trained[name], tmp_path / name))
        with pytest.raises(RollmillError, match="exactly those of the base model"):
            serve(old, really=lambda *_: [counter])
    serve(changed_copy(trained["barely"], tmp_path / "untrained", zeroed="lora_B"))


def test_training_on_from_a_policy_without_a_probe_writes_a_true_one(cli, trained, tmp_path):
    old = changed_copy(trained["adapter"], tmp_path / "old").folder
    rows = trained["adapter"].folder.parents[2] / "data"
    cli("train", rows, "--algo", "sft", "--policy", old, "--out", "on")
    probes = [own / PROBE_FILE for own in (trained["adapter"].folder, Path("on/policies/0001"))]
    before, after = map(read_json, probes)
    assert after["base_logprobs"] == pytest.approx(before["base_logprobs"], abs=1e-5)
    assert after["logprobs"] != before["logprobs"]
