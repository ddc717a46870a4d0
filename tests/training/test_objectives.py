import math

import pytest
import torch

from rollmill.pipeline.recipe.training import Optimisation
from rollmill.pipeline.training.objectives import advantages, grpo_terms
from rollmill.pipeline.training.trainer import learning_rate


def test_advantages_are_relative_to_the_group():
    assert advantages([1, 0, 0, 0], scale=False) == [0.75, -0.25, -0.25, -0.25]
    assert advantages([1, 0, 0, 0], scale=True)[:2] == pytest.approx(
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
    settings = Optimisation(learning_rate=1, schedule="linear", warmup_steps=1)
    assert [learning_rate(settings, step, 5) for step in range(5)] == [0.5, 1, 0.75, 0.5, 0.25]
