"""The losses, one term a completion token. `_T` is a flat tensor of such tokens.

The trainer divides their sum by the update's token count, so micro-batches don't change it.
"""

from collections.abc import Sequence
from statistics import fmean, stdev
from typing import NamedTuple

import torch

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
    """The decoupled objective.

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
