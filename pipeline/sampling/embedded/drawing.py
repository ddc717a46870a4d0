"""Draws the next token of a whole batch, on the device that holds its logits."""

from collections import defaultdict
from collections.abc import Sequence

import torch

from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.recipe.engine import SamplingSettings

_LOGITS_AT_ONCE = 1 << 23  # 64 MB in float64

Drawn = list[tuple[int, float]]
"""A token and its log-probability, for each answer that shares a row."""


def draw_tokens(
    logits_BV: torch.Tensor, settings: Sequence[SamplingSettings], chances: Sequence[list[float]]
) -> list[Drawn]:
    """Each row has its own settings, and one uniform number from [0, 1) for each token wanted."""
    alike: dict[object, list[int]] = defaultdict(list)
    for row, own in enumerate(settings):
        alike[own.temperature, own.top_k, own.top_p].append(row)
    size = max(1, _LOGITS_AT_ONCE // logits_BV.shape[1])
    drawn: dict[int, Drawn] = {}
    for rows in alike.values():
        for start in range(0, len(rows), size):
            some = rows[start : start + size]
            results = _draw_alike(logits_BV[some], settings[some[0]], [chances[r] for r in some])
            drawn.update(zip(some, results, strict=True))
    return [drawn[row] for row in range(len(settings))]


def _draw_alike(
    logits_BV: torch.Tensor, sampling: SamplingSettings, chances: list[list[float]]
) -> list[Drawn]:
    if logits_BV.is_mps:  # it has no float64, and a float32 sum would lose the rare tokens
        logits_BV = logits_BV.cpu()
    logprobs_BV = _distribution(logits_BV.float(), sampling)
    most = max(map(len, chances))
    if sampling.temperature == 0:
        tokens_BA = logprobs_BV.argmax(-1, keepdim=True).expand(-1, most)
    else:
        cumulative_BV = logprobs_BV.exp().cumsum(-1, dtype=torch.float64)
        chances_BA = cumulative_BV.new_tensor([row + [0.0] * (most - len(row)) for row in chances])
        tokens_BA = torch.searchsorted(
            cumulative_BV, chances_BA * cumulative_BV[:, -1:], right=True
        )
    rows = zip(chances, tokens_BA.tolist(), logprobs_BV.gather(-1, tokens_BA).tolist(), strict=True)
    return [list(zip(tokens, values, strict=True))[: len(own)] for own, tokens, values in rows]


def _distribution(logits_BV: torch.Tensor, sampling: SamplingSettings) -> torch.Tensor:
    """Log-probabilities after temperature, top-k and top-p: those that are sampled from."""
    logits_BV = logits_BV / (sampling.temperature or 1.0)
    if sampling.top_k is not None and sampling.top_k < logits_BV.shape[1]:
        least_B1 = logits_BV.topk(sampling.top_k).values[:, -1:]
        logits_BV.masked_fill_(logits_BV < least_B1, -torch.inf)
    if sampling.top_p < 1:
        probabilities_BV, order_BV = logits_BV.softmax(-1).sort(descending=True)
        beyond_BV = probabilities_BV.cumsum(-1) - probabilities_BV >= sampling.top_p
        logits_BV.masked_fill_(beyond_BV.scatter(-1, order_BV, beyond_BV), -torch.inf)
    logprobs_BV = logits_BV.log_softmax(-1)
    if logprobs_BV[:, 0].isnan().any():
        raise RollmillError("The model's output is not a number. Try another policy.dtype.")
    return logprobs_BV
