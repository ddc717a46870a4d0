"""Samples the next token of a whole batch, on the device that holds its logits."""

from collections import defaultdict
from collections.abc import Sequence

import torch

from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.recipe.engine import SamplingSettings

_MAX_LOGITS_PER_CHUNK = 1 << 23
_MAX_CPU_LOGITS_PER_CHUNK = 1 << 19
_BLOCK = 128

SampledTokens = list[tuple[int, float]]
"""A token and its log-probability, for each completion that shares a row."""


def sample_tokens(
    logits_BV: torch.Tensor, settings: Sequence[SamplingSettings], uniforms: Sequence[list[float]]
) -> list[SampledTokens]:
    """Each row has its own settings, and one uniform number from [0, 1) for each token wanted."""
    by_settings: dict[object, list[int]] = defaultdict(list)
    for row, own in enumerate(settings):
        by_settings[own.exact_temperature, own.top_k, own.exact_top_p].append(row)
    max_logits = (
        min(_MAX_LOGITS_PER_CHUNK, _MAX_CPU_LOGITS_PER_CHUNK)
        if logits_BV.is_cpu
        else _MAX_LOGITS_PER_CHUNK
    )
    size = max(1, max_logits // logits_BV.shape[1])
    sampled: dict[int, SampledTokens] = {}
    for rows in by_settings.values():
        for start in range(0, len(rows), size):
            some = rows[start : start + size]
            results = _sample_chunk(logits_BV[some], settings[some[0]], [uniforms[r] for r in some])
            sampled.update(zip(some, results, strict=True))
    return [sampled[row] for row in range(len(settings))]


def _sample_chunk(
    logits_BV: torch.Tensor, sampling: SamplingSettings, uniforms: list[list[float]]
) -> list[SampledTokens]:
    if logits_BV.is_mps:  # it has no float64, and a float32 sum would lose the rare tokens
        logits_BV = logits_BV.cpu()
    logprobs_BV = _distribution(logits_BV.float(), sampling)
    most = max(map(len, uniforms))
    if sampling.temperature == 0:
        tokens_BA = logprobs_BV.argmax(-1, keepdim=True).expand(-1, most)
    else:
        padded = [row + [0.0] * (most - len(row)) for row in uniforms]
        uniforms_BA = torch.tensor(padded, dtype=torch.float64, device=logprobs_BV.device)
        tokens_BA = _tokens_at(logprobs_BV.exp(), uniforms_BA)
    rows = zip(
        uniforms, tokens_BA.tolist(), logprobs_BV.gather(-1, tokens_BA).tolist(), strict=True
    )
    return [list(zip(tokens, values, strict=True))[: len(own)] for own, tokens, values in rows]


def _tokens_at(probabilities_BV: torch.Tensor, uniforms_BA: torch.Tensor) -> torch.Tensor:
    """First a block of tokens, then one in it: a running sum over all of them is slow."""
    if missing := -probabilities_BV.shape[1] % _BLOCK:
        probabilities_BV = torch.nn.functional.pad(probabilities_BV, (0, missing))
    blocks_BNK = probabilities_BV.reshape(len(uniforms_BA), -1, _BLOCK)
    blocks_BA, uniforms_BA = _invert_cdf(uniforms_BA, blocks_BNK.sum(-1))
    chosen_BAK = blocks_BNK.take_along_dim(blocks_BA[..., None], 1)
    within_BA1, _ = _invert_cdf(uniforms_BA[..., None], chosen_BAK)
    return blocks_BA * _BLOCK + within_BA1[..., 0]


def _invert_cdf(uniforms: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The weight that each uniform number falls on, which is never 0, and how far into it."""
    ends = weights.cumsum(-1, dtype=torch.float64)
    points = uniforms.clamp(0, 1 - 1e-15) * ends[..., -1:]
    index = torch.searchsorted(ends, points, right=True)
    return index, 1 - (ends.gather(-1, index) - points) / weights.gather(-1, index)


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
