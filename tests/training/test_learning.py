"""Each algorithm learns a task whose answer depends on the prompt."""

import pytest

from rollmill.pipeline.training import example_loader, losses
from support.rounds import opened, play


@pytest.fixture
def accuracies(counter, tmp_path):
    def run(algo, **fields):
        fields |= {"policy.model": str(counter), "train.algo": algo, "rounds": 8}
        fields["train.batch_size"] = 32 if algo == "grpo" else 8
        with opened(tmp_path / "run", fields) as plan:
            before = plan.evaluate(0).overall.accuracy
            play(plan)
            return before, plan.evaluate(7).overall.accuracy

    return run


@pytest.mark.parametrize("algo", ["grpo", "dpo"])
def test_it_learns(accuracies, algo):
    before, after = accuracies(algo)
    assert before < 0.6 and after > 0.85


def test_sft_learns_from_the_replies_that_passed(accuracies):
    # With room for the end of the turn, as SFT leaves cut-off replies out.
    before, after = accuracies("sft", **{"sampling.max_tokens": 4})
    assert before < 0.6 and after > 0.85


def test_all_weights_learn(accuracies):
    before, after = accuracies("grpo", **{"train.weights": "all"})
    assert before < 0.6 and after > 0.85


def test_grpo_unlearns_with_the_advantages_sign_flipped(accuracies, monkeypatch):
    advantages = example_loader.group_advantages

    def flipped(rewards, scale):
        return [-value for value in advantages(rewards, scale=scale)]

    monkeypatch.setattr(example_loader, "group_advantages", flipped)
    assert accuracies("grpo")[1] < 0.25


def test_dpo_unlearns_with_its_pairs_the_wrong_way_round(accuracies, monkeypatch):
    terms = losses.dpo_terms
    monkeypatch.setattr(losses, "dpo_terms", lambda a, b, beta: terms(b, a, beta=beta))
    assert accuracies("dpo")[1] < 0.25
