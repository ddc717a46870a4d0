"""Draws the next token of a whole batch, on the device that holds its logits."""

from collections import defaultdict
from collections.abc import Sequence

import torch

from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.recipe.engine import SamplingSettings

_LOGITS_AT_ONCE = 1 << 23
_IN_CPU_CACHE = 1 << 19
_BLOCK = 128

Drawn = list[tuple[int, float]]
"""A token and its log-probability, for each answer that shares a row."""


def draw_tokens(
    logits_BV: torch.Tensor, settings: Sequence[SamplingSettings], chances: Sequence[list[float]]
) -> list[Drawn]:
    """Each row has its own settings, and one uniform number from [0, 1) for each token wanted."""
    alike: dict[object, list[int]] = defaultdict(list)
    for row, own in enumerate(settings):
        alike[own.exact_temperature, own.top_k, own.exact_top_p].append(row)
    at_once = min(_LOGITS_AT_ONCE, _IN_CPU_CACHE) if logits_BV.is_cpu else _LOGITS_AT_ONCE
    size = max(1, at_once // logits_BV.shape[1])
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
        padded = [row + [0.0] * (most - len(row)) for row in chances]
        chances_BA = torch.tensor(padded, dtype=torch.float64, device=logprobs_BV.device)
        tokens_BA = _tokens_at(logprobs_BV.exp(), chances_BA)
    rows = zip(chances, tokens_BA.tolist(), logprobs_BV.gather(-1, tokens_BA).tolist(), strict=True)
    return [list(zip(tokens, values, strict=True))[: len(own)] for own, tokens, values in rows]


def _tokens_at(probabilities_BV: torch.Tensor, chances_BA: torch.Tensor) -> torch.Tensor:
    """First a block of tokens, then one in it: a running sum over all of them is slow."""
    if missing := -probabilities_BV.shape[1] % _BLOCK:
        probabilities_BV = torch.nn.functional.pad(probabilities_BV, (0, missing))
    blocks_BNK = probabilities_BV.reshape(len(chances_BA), -1, _BLOCK)
    blocks_BA, chances_BA = _place_of(chances_BA, blocks_BNK.sum(-1))
    chosen_BAK = blocks_BNK.take_along_dim(blocks_BA[..., None], 1)
    within_BA1, _ = _place_of(chances_BA[..., None], chosen_BAK)
    return blocks_BA * _BLOCK + within_BA1[..., 0]


def _place_of(chances: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The weight that each chance falls on, which is never 0, and how far into it."""
    ends = weights.cumsum(-1, dtype=torch.float64)
    points = chances.clamp(0, 1 - 1e-15) * ends[..., -1:]
    places = torch.searchsorted(ends, points, right=True)
    return places, 1 - (ends.gather(-1, places) - points) / weights.gather(-1, places)


def _distribution(logits_BV: torch.Tensor, sampling: SamplingSettings) -> torch.Tensor:
    """Log-probabilities after temperature, top-k and top-p: those that are sampled from."""
    logits_BV = logits_BV / (sampling.temperature or 1.0)
    if sampling.top_k is not None and sampling.top_k < logits_BV.shape[1]:
        least_B1 = logits_BV.topk(sampling.top_k).values[:, -1:]
        logits_BV.masked_fill_(logits_BV < least_B1, -torch.inf)
    if sampling.exact_top_p < 1:
        probabilities_BV, order_BV = logits_BV.softmax(-1).sort(descending=True)
        beyond_BV = probabilities_BV.cumsum(-1) - probabilities_BV >= sampling.exact_top_p
        logits_BV.masked_fill_(beyond_BV.scatter(-1, order_BV, beyond_BV), -torch.inf)
    logprobs_BV = logits_BV.log_softmax(-1)
    if logprobs_BV[:, 0].isnan().any():
        raise RollmillError("The model's output is not a number. Try another policy.dtype.")
    return logprobs_BV
