"""`rollmill train` against TRL's trainers, on the same rows and weights."""

import os
from unittest import mock

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

from rollmill.pipeline.training.train_state import TrainState
from support.tiny_models import load_plain, make_tokenizer, plain_logprobs
from support.training import settings, stale_rows, steps_of, write_rows

PLAIN = {"use_cpu": True, "bf16": False, "report_to": "none", "gradient_checkpointing": False}
LONGEST = 16
GSPO = {
    "importance_sampling_level": "sequence",
    "loss_type": "grpo",
    "epsilon": 3e-4,
    "epsilon_high": 4e-4,
}


@pytest.fixture(autouse=True)
def environment_that_trl_may_change():
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(params=["llama", "qwen", "gpt2"])
def model(request, tiny_model):
    return tiny_model(request.param)


@pytest.fixture
def our_last_update(cli, model, monkeypatch):
    """Starts from an adapter that is not the base, and returns weights, gradients and measures."""
    torch.manual_seed(1)
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, lora_alpha=1)
    get_peft_model(load_plain(model), config).save_pretrained("start")
    seen, step = {}, TrainState.step

    def watched(state, *arguments):
        seen["weights"] = {name: p.detach().clone() for name, p in state.parameters.items()}
        seen["gradients"] = {name: p.grad.clone() for name, p in state.parameters.items()}
        return step(state, *arguments)

    def train(**fields):
        monkeypatch.setattr(TrainState, "step", watched)
        fields |= {"epochs": 3, "learning_rate": 0.01, "micro_batch_tokens": 48}
        cli("train", "data", "--policy", "start", "--out", "out", *settings(**fields))
        network = PeftModel.from_pretrained(load_plain(model), "start", is_trainable=True)
        network.load_state_dict(seen["weights"], strict=False)
        return network, seen["gradients"], steps_of("out")[-1]

    return train


def assert_same(loss, network, measured, gradients):
    loss.backward()
    theirs = {name: p.grad for name, p in network.named_parameters() if name in gradients}
    assert max(gradient.abs().max() for gradient in theirs.values()) > 1e-3
    assert measured["loss"] == pytest.approx(loss.item(), abs=1e-5)
    torch.testing.assert_close(gradients, theirs, atol=1e-5, rtol=0)


def padded(rows, side="right"):
    tensors = [torch.as_tensor(row) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_side=side)


@torch.no_grad()
def logprobs_of(network, rows):
    tokens = ((row.prompt_token_ids, row.completion_token_ids, row.temperature) for row in rows)
    return padded([plain_logprobs(network, *own) for own in tokens])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"loss_mean": "sequence", "mask_cut_off": True}, {"loss_type": "grpo"}),
        ({"loss_mean": "constant", "scale_advantages": False}, {"loss_type": "dr_grpo"}),
        (
            {"kl_weight": 0.3, "clip_low": 0.1, "clip_high": 0.28, "mask_cut_off": True},
            {"beta": 0.3, "epsilon": 0.1, "epsilon_high": 0.28},
        ),
        ({"decoupled": False}, {}),
    ],
)
def test_grpo(model, our_last_update, ours, theirs):
    assert_same_as_grpo_trainer(model, our_last_update, ours, theirs)


@pytest.mark.parametrize("model", ["llama"], indirect=True)
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"loss": "cispo", "decoupled": False}, {"loss_type": "cispo"}),
        ({"loss": "cispo", "clip_high": 0.1}, {"loss_type": "cispo", "epsilon_high": 1.1}),
        ({"loss": "gspo", "kl_weight": 0.3, "mask_cut_off": True}, GSPO | {"beta": 0.3}),
        ({"loss": "gspo", "decoupled": False}, GSPO),
    ],
)
def test_cispo_and_gspo(model, our_last_update, ours, theirs):
    assert_same_as_grpo_trainer(model, our_last_update, ours, theirs)


def assert_same_as_grpo_trainer(model, our_last_update, ours, theirs):
    rows = write_rows("data/rows.parquet", stale_rows(model))
    network, gradients, measured = our_last_update(constant_length=LONGEST, **ours)
    decoupled = ours.get("decoupled", True)
    assert measured["clipped_share"] > 0 and (measured["capped_share"] > 0) == decoupled

    config = GRPOConfig(
        output_dir="trl",
        num_generations=4,
        per_device_train_batch_size=len(rows),
        max_completion_length=LONGEST,
        temperature=0.8,
        disable_dropout=True,
        vllm_importance_sampling_mode="token_mask",
        vllm_importance_sampling_clip_max=5,
        **PLAIN,
        **theirs,
    )
    prompts = Dataset.from_dict({"prompt": ["unused"] * 3})
    trainer = GRPOTrainer(
        network, lambda **_: [], config, prompts, processing_class=make_tokenizer()
    )
    trainer.use_vllm = decoupled  # all that it changes in the loss is the importance weight

    rewards = torch.tensor([row.reward for row in rows]).view(-1, 4)
    advantages = rewards - rewards.mean(1, keepdim=True)
    if ours.get("scale_advantages", True):
        advantages /= rewards.std(1, keepdim=True) + 1e-4
    counts = [not (ours.get("mask_cut_off") and row.finish_reason == "length") for row in rows]
    mask = padded([[1] * len(row.logprobs) for row in rows]) * torch.tensor(counts)[:, None]
    sampled = padded([row.logprobs for row in rows])
    batch = {
        "prompt_ids": padded([row.prompt_token_ids for row in rows], "left"),
        "prompt_mask": padded([[1] * len(row.prompt_token_ids) for row in rows], "left"),
        "completion_ids": padded([row.completion_token_ids for row in rows]),
        "completion_mask": mask,
        "advantages": advantages.flatten(),
        "num_items_in_batch": mask.sum(),
        "sampling_per_token_logps": sampled,
        "old_per_token_logps": logprobs_of(load_plain(model, "start"), rows)
        if decoupled
        else sampled,
        "ref_per_token_logps": logprobs_of(load_plain(model), rows),
    }
    assert_same(trainer.compute_loss(network.eval(), batch), network, measured, gradients)


def test_dpo(model, our_last_update):
    rows = stale_rows(model)
    for row in rows:
        row.finish_reason = "stop"
    write_rows("data/rows.parquet", rows)
    network, gradients, measured = our_last_update(algo="dpo", beta=0.2)

    def reply(row):
        return [{"role": "assistant", "content": row.completion}]

    pairs = [
        {"prompt": best.task_prompt, "chosen": reply(best), "rejected": reply(worst)}
        for best, worst in zip(rows[::4], rows[1::4], strict=True)
    ]
    tokenizer = make_tokenizer()
    # TRL would train on a line break that follows the end of a turn, which no model samples.
    tokenizer.chat_template = tokenizer.chat_template.replace(
        "<|end|>\n", "<|end|>{% if m.role == 'user' %}{{ '\\n' }}{% endif %}"
    )
    trainer = DPOTrainer(
        network,
        load_plain(model),
        DPOConfig(output_dir="trl", beta=0.2, **PLAIN),
        train_dataset=Dataset.from_list(pairs),
        processing_class=tokenizer,
    )
    batch = trainer.data_collator(list(trainer.train_dataset))
    assert_same(trainer.compute_loss(network.eval(), batch), network, measured, gradients)
