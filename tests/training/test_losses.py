import math

import pytest
import torch

from rollmill.pipeline.recipe.training import OptimizerSettings
from rollmill.pipeline.training.example_loader import group_advantages
from rollmill.pipeline.training.job import SchedulePosition, scheduled_share
from rollmill.pipeline.training.losses import (
    dpo_terms,
    grpo_terms,
    kl_terms,
    token_weight,
)


def test_advantages_are_relative_to_the_group():
    assert group_advantages([1, 0, 0, 0], scale=False) == [0.75, -0.25, -0.25, -0.25]
    assert group_advantages([1, 0, 0, 0], scale=True)[:2] == pytest.approx(
        [0.75 / 0.5001, -0.25 / 0.5001]
    )


@pytest.mark.parametrize(
    ("ratio", "weight", "advantage", "loss", "gradient"),
    [
        (1.0, 1.0, 2.0, -2.0, -2.0),
        (1.1, 2.0, 1.0, -2.2, -2.2),
        (1.5, 2.0, 1.0, -2.6, 0.0),  # held at 1.3
        (1.5, 1.0, -1.0, 1.5, 1.5),  # a move the wrong way is never held
        (0.5, 1.0, -1.0, 0.8, 0.0),  # held at 0.8
        (0.5, 0.5, 1.0, -0.25, -0.25),
        (1.0, 5.1, 1.0, 0.0, 0.0),  # above the cap
        (1.0, math.inf, 1.0, 0.0, 0.0),
    ],
)
def test_the_decoupled_objective_on_paper(ratio, weight, advantage, loss, gradient):
    proximal = torch.tensor([-2.0])
    current = (proximal + math.log(ratio)).requires_grad_()
    terms = grpo_terms(
        current,
        proximal,
        proximal - math.log(weight),
        torch.tensor([advantage]),
        clip_low=0.2,
        clip_high=0.3,
        weight_cap=5,
    )
    terms.loss_T.sum().backward()
    assert (terms.loss_T.item(), current.grad.item()) == pytest.approx((loss, gradient), abs=1e-6)
    assert terms.capped_T.item() == (weight > 5)


def test_the_rate_rises_then_falls():
    settings = OptimizerSettings(schedule="linear", warmup_steps=1)
    assert [scheduled_share(settings, step, 5) for step in range(5)] == [0.5, 1, 0.75, 0.5, 0.25]


def test_a_cosine_falls_slowly_then_fast():
    settings = OptimizerSettings(schedule="cosine")
    rates = [scheduled_share(settings, step, 3) for step in range(3)]
    assert rates == pytest.approx([1, 0.75, 0.25])


def test_a_schedule_spans_rounds_of_unequal_size():
    settings = OptimizerSettings(schedule="linear", warmup_steps=1)
    first = [scheduled_share(settings, step, 3, SchedulePosition(0, 0, 2)) for step in range(3)]
    second = [scheduled_share(settings, step, 2, SchedulePosition(3, 1, 2)) for step in range(2)]
    assert first + second == [0.5, 1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize(
    ("mean", "loss"), [("token", 10 / 4), ("sequence", (4 + 2) / 2), ("constant", 10 / 20)]
)
def test_the_three_means_on_paper(mean, loss):
    replies = [[4.0], [1.0, 2.0, 3.0]]
    shares = [
        token_weight(mean, reply_tokens=len(reply), tokens=4, replies=2, constant_length=10)
        for reply in replies
    ]
    assert sum(s * sum(r) for s, r in zip(shares, replies, strict=True)) == pytest.approx(loss)


def test_the_kl_term_has_the_divergences_value_and_gradient_in_expectation():
    logits = torch.tensor([0.3, -1.0, 0.5], requires_grad=True)
    policy = logits.log_softmax(0)
    reference, proximal = torch.tensor([0.2, 0.5, 0.3]).log(), torch.tensor([0.6, 0.1, 0.3]).log()
    estimate = (proximal.exp() * kl_terms(policy, proximal, reference)).sum()
    exact = (policy.exp() * (policy - reference)).sum()
    torch.testing.assert_close(estimate, exact)
    gradients = [torch.autograd.grad(v, logits, retain_graph=True) for v in (estimate, exact)]
    torch.testing.assert_close(*gradients)


def test_dpo_on_paper():
    chosen = torch.tensor([0.0, math.log(9)], requires_grad=True)
    loss, margin = dpo_terms(chosen, torch.zeros(2), beta=0.5)
    loss.sum().backward()
    assert margin.tolist() == pytest.approx([0, math.log(3)])
    assert loss.tolist() == pytest.approx([math.log(2), math.log(4 / 3)])
    assert chosen.grad.tolist() == pytest.approx([-0.25, -0.125])
