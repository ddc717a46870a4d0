from pathlib import Path

import pytest
import torch
from huggingface_hub import HfApi, ModelCard
from peft import AutoPeftModelForCausalLM, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.published import alter_json, files_of, places_of
from support.runs import SHORT
from support.training import settings


@pytest.fixture
def trained(cli, counter):
    def train(**fields):
        cli("generate", *SHORT, "--model", counter, "--groups", 6, "--out", "data")
        cli("train", "data", "--out", "trained", *settings(learning_rate=0.01, **fields))
        assert Path("trained/policies/0001/optimizer.pt").exists()
        return Path("trained/policies/0001")

    return train


@torch.no_grad()
def logits(model):
    return model(torch.tensor([[5, 6, 7]])).logits


def test_an_adapter_loads_from_the_hub_with_plain_peft(cli, trained, counter, hub):
    policy = trained()
    assert "--policy" in cli("publish", "trained", "me/policy", code=2).message
    assert (
        "local folder" in cli("publish", "trained", "me/policy", "--policy", "--dry-run", "out").out
    )
    assert places_of([counter.parent, Path.cwd()], "out") == []
    own = {"adapter_config.json", "adapter_model.safetensors", "policy.json", "recipe-1.yaml"}
    assert set(files_of("out")) == own | {"README.md", "manifest.json"}
    assert (
        "rollmill train run-1 --set train.learning_rate=0.01" in Path("out/README.md").read_text()
    )
    expected = logits(AutoPeftModelForCausalLM.from_pretrained(policy))
    base = AutoModelForCausalLM.from_pretrained(counter)
    assert not torch.allclose(logits(base), expected)
    torch.testing.assert_close(logits(PeftModel.from_pretrained(base, "out")), expected)

    licensed = files_of(counter) | {"README.md": b"---\nlicense: mit\n---\n"}
    commit = hub.create("org/base", licensed, kind="model").head
    named = {"base_model_name_or_path": "org/base", "revision": commit}
    alter_json(policy / "adapter_config.json", lambda config: config.update(named))
    cli("publish", policy, "me/policy")
    repository = hub.repositories["model", "me/policy"]
    card = ModelCard(repository.files["README.md"].decode())
    assert repository.private and card.data.base_model == "org/base"
    assert f"| org/base | {commit} | mit |" in card.text
    base = AutoModelForCausalLM.from_pretrained(counter)
    fetched = HfApi(endpoint=hub.url).snapshot_download("me/policy")
    torch.testing.assert_close(logits(PeftModel.from_pretrained(base, fetched)), expected)


def test_a_whole_policy_loads_with_plain_transformers(cli, trained, counter):
    policy = trained(weights="all")
    cli("publish", "trained", "me/policy", "--policy", "--dry-run", "out")
    assert places_of([counter.parent, Path.cwd()], "out") == []
    assert "optimizer.pt" not in files_of("out")
    published, own = (AutoModelForCausalLM.from_pretrained(place) for place in ("out", policy))
    torch.testing.assert_close(logits(published), logits(own))
    published, own = (AutoTokenizer.from_pretrained(place) for place in ("out", policy))
    messages = [{"role": "user", "content": "abc"}]
    assert published.apply_chat_template(messages) == own.apply_chat_template(messages)

    cli("merge", policy, "--out", "merged")
    cli("publish", "merged", "me/policy", "--dry-run", "out")
    assert places_of([counter.parent, Path.cwd()], "out") == []
    assert "policy.json" not in files_of("out") and AutoModelForCausalLM.from_pretrained("out")

    Path("private").write_text("secret")
    (policy / "merges.txt").symlink_to(Path("private").absolute())
    assert "is a link" in cli("publish", policy, "me/policy", code=2).message
