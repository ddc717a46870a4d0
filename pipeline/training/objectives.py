"""The objectives, as pure functions. `_T` is a flat tensor of tokens, and `_P` one of pairs."""

from collections.abc import Sequence
from statistics import fmean, stdev
from typing import NamedTuple

import torch

from rollmill.pipeline.recipe.training import LossMean

_STD_FLOOR = 1e-4


class GrpoTerms(NamedTuple):
    loss_T: torch.Tensor
    clipped_T: torch.Tensor
    capped_T: torch.Tensor


def advantages(rewards: Sequence[float], *, scale: bool) -> list[float]:
    """Of one group, which has at least two rewards."""
    mean = fmean(rewards)
    spread = stdev(rewards) + _STD_FLOOR if scale else 1.0
    return [(reward - mean) / spread for reward in rewards]


def grpo_terms(
    logprobs_T: torch.Tensor,
    proximal_T: torch.Tensor,
    behaviour_T: torch.Tensor,
    advantages_T: torch.Tensor,
    *,
    clip_low: float,
    clip_high: float,
    weight_cap: float,
) -> GrpoTerms:
    """The decoupled objective. With the behaviour policy as the proximal one, it is plain PPO's.

    The clip holds the policy near the proximal one (the trainer's at the start of the round), and
    the weight corrects for the behaviour policy (the sampler's) being another.
    """
    ratio_T = (logprobs_T - proximal_T).exp()
    weight_T = (proximal_T - behaviour_T).exp()
    capped_T = weight_T > weight_cap
    plain_T = ratio_T * advantages_T
    held_T = ratio_T.clamp(1 - clip_low, 1 + clip_high) * advantages_T
    # Zeroed before the product: an infinite weight times 0 would be NaN.
    loss_T = -weight_T.masked_fill(capped_T, 0) * torch.minimum(plain_T, held_T)
    return GrpoTerms(loss_T, held_T < plain_T, capped_T)


def kl_terms(
    logprobs_T: torch.Tensor, proximal_T: torch.Tensor, reference_T: torch.Tensor
) -> torch.Tensor:
    """An estimate of KL(policy, reference) that is never negative.

    Without the ratio, its gradient would be that of the divergence the other way round.
    """
    log_ratio_T = reference_T - logprobs_T
    return (log_ratio_T.exp() - log_ratio_T - 1) * (logprobs_T - proximal_T).exp()


def token_share(
    mean: LossMean, *, own_tokens: int, tokens: int, replies: int, constant_length: int
) -> float:
    """What each token of one reply counts for.

    `tokens` and `replies` are those of the whole update, so any part of it can be summed alone.
    """
    divisors = {
        "token": tokens,
        "sequence": replies * own_tokens,
        "constant": replies * constant_length,
    }
    return 1 / max(1, divisors[mean])


def dpo_terms(
    chosen_P: torch.Tensor, rejected_P: torch.Tensor, *, beta: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Loss and reward margin, from each reply's log-probability less the reference's."""
    margin_P = beta * (chosen_P - rejected_P)
    return -torch.nn.functional.logsigmoid(margin_P), margin_P
