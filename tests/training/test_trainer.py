import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from support.runs import read, snapshot
from support.tiny_models import (
    load_plain,
    make_model,
    make_tokenizer,
    plain_logprobs,
)
from support.training import steps_of

FAST = ["--set", "train.learning_rate=0.003"]


def total_logprob(network, rows):
    pairs = ((row["prompt_token_ids"], row["completion_token_ids"]) for row in rows)
    return sum(plain_logprobs(network, *pair).sum().item() for pair in pairs)


def test_grpo_makes_right_answers_likelier_and_the_policy_loads_with_plain_peft(
    cli, sample, counter
):
    kept = [row for row in sample() if row["kept"]]
    cli("train", "data", "--algo", "grpo", "--out", "trained", "--set", "train.batch_size=256")
    before, after = load_plain(counter), load_plain(counter, "trained/policies/0001")
    right, wrong = ([row for row in kept if row["correct"] is value] for value in (True, False))
    assert total_logprob(after, right) > total_logprob(before, right)
    assert total_logprob(after, wrong) < total_logprob(before, wrong)
    [step] = steps_of("trained")
    assert step["rollouts"] == len(kept) and step["logprob_gap"] < 1e-4


def test_later_updates_are_clipped_against_the_start_of_the_round(cli, sample):
    sample()
    several = ["--set", "train.batch_size=16", "--set", "train.epochs=4"]
    cli("train", "data", "--out", "trained", *FAST, *several)
    steps = steps_of("trained")
    assert max(step["logprob_gap"] for step in steps) < 1e-4  # the proximal policy never moved
    assert steps[0]["clipped_share"] == 0 < max(step["clipped_share"] for step in steps)


@pytest.mark.parametrize("change", ["micro_batch_tokens=1", "gradient_checkpointing=true"])
def test_memory_settings_do_not_change_the_update(cli, sample, change):
    sample()
    cli("train", "data", "--out", "a", "--set", "train.batch_size=32")
    cli("train", "data", "--out", "b", "--set", "train.batch_size=32", "--set", f"train.{change}")
    for one, other in zip(steps_of("a"), steps_of("b"), strict=True):
        assert one["grad_norm"] == pytest.approx(other["grad_norm"], rel=1e-3)
    weights = [load_file(f"{run}/policies/0001/adapter_model.safetensors") for run in "ab"]
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)


def test_sft_learns_from_a_teacher_that_is_always_right(cli, on_server, server, tiny_model):
    from support.scripted_server import counts_with

    server.reply = counts_with(1)
    cli("generate", *on_server, "--groups", 8, "--group-size", 2, "--out", "teacher")
    assert not any(row["kept"] for row in read("teacher"))
    student = ["--model", tiny_model("gpt2"), "--set", "train.epochs=12", *FAST]
    cli("train", "teacher", "--algo", "sft", "--out", "student", *student)
    steps = steps_of("student")
    assert steps[0]["rollouts"] == 16 and steps[-1]["loss"] < 0.8 * steps[0]["loss"]
    replies = (make_tokenizer().encode(row["completion"]) for row in read("teacher"))
    assert steps[0]["tokens"] == sum(len(reply) + 1 for reply in replies)


def test_training_needs_only_the_files_and_leaves_them_alone(cli, sample):
    rows = sample() + sample("--seed", 1, out="more")
    shutil.move("data", "moved [1]")
    before = snapshot("moved [1]")
    cli("train", "moved [1]", "more", "--algo", "sft", "--out", "trained")
    assert sum(s["rollouts"] for s in steps_of("trained")) == sum(row["correct"] for row in rows)
    assert snapshot("moved [1]") == before
    done = snapshot("trained")
    cli("train", "moved [1]", "more", "--out", "trained")
    assert snapshot("trained") == done


@pytest.mark.parametrize("setting", ["top_p=0.99", "top_k=5"])
def test_grpo_refuses_logprobs_of_a_cut_distribution_unless_told(cli, sample, setting):
    sample("--set", f"sampling.{setting}")
    assert "top-p or top-k" in cli("train", "data", code=2).message
    cli("train", "data", "--out", "trained", "--set", "train.assume_on_policy=true")
    assert steps_of("trained")[0]["logprob_gap"] == 0


def test_grpo_refuses_text_and_foreign_tokens(cli, sample, on_server, counter, tmp_path):
    cli("generate", *on_server, "--groups", 2, "--out", "text")
    refusal = cli("train", "text", "--model", counter, code=2).message
    assert "no token ids" in refusal and "--algo sft" in refusal
    sample()
    other = make_model(tmp_path / "other", tokenizer=make_tokenizer(["banana"]))
    assert "another tokenizer" in cli("train", "data", "--model", other, code=2).message


def test_nothing_to_learn_from_is_said_and_leaves_no_folder(cli, sample):
    sample("--group-size", 1)
    assert "no kept group" in cli("train", "data", "--out", "trained", code=2).message
    assert not Path("trained").exists()


def test_a_gradient_that_is_not_a_number_saves_nothing(cli, sample):
    sample()
    wild = ["--set", "train.learning_rate=1e30", "--set", "train.epochs=3"]
    assert "not a number" in cli("train", "data", "--out", "trained", *wild, code=1).message
    assert not Path("trained/policies").exists()
