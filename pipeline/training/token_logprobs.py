"""From logits to the log-probabilities of chosen tokens, keeping one tensor of the logits' size."""

from typing import Any

import torch

_IN_CPU_CACHE = 1 << 19


def token_logprobs(
    logits_UV: torch.Tensor, rows_T: torch.Tensor, tokens_T: torch.Tensor, temperature: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """With the entropy at each token, which has no gradient. Tokens may share a row."""
    apply: Any = _TokenLogprobs.apply
    logprobs_T, entropy_T = apply(logits_UV, rows_T, tokens_T, temperature)
    return logprobs_T, entropy_T


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits_UV: torch.Tensor, rows_T: torch.Tensor, tokens_T: torch.Tensor, heat: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        count, vocabulary = logits_UV.shape
        weights_UV = torch.empty(count, vocabulary, device=logits_UV.device)
        highest_U = logits_UV.amax(-1).float()
        total_U, moment_U = torch.empty_like(highest_U), torch.empty_like(highest_U)
        size = max(1, _IN_CPU_CACHE // vocabulary) if logits_UV.is_cpu else count
        for start in range(0, count, size):
            some = slice(start, start + size)
            shifted_SV = (logits_UV[some] - highest_U[some, None]).div_(heat)
            weights_SV = torch.exp(shifted_SV, out=weights_UV[some])
            total_U[some] = weights_SV.sum(-1)
            moment_U[some] = shifted_SV.mul_(weights_SV).nansum(-1)  # a logit may be -inf
        shifted_T = (logits_UV[rows_T, tokens_T] - highest_U[rows_T]) / heat
        entropy_T = (total_U.log() - moment_U / total_U)[rows_T]
        ctx.heat = heat
        ctx.save_for_backward(weights_UV, total_U, rows_T, tokens_T)
        ctx.mark_non_differentiable(entropy_T)
        return shifted_T - total_U.log()[rows_T], entropy_T

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        weights_UV, total_U, rows_T, tokens_T = ctx.saved_tensors
        pull_T = gradients[0] / ctx.heat
        pull_U = torch.zeros_like(total_U).index_put_((rows_T,), pull_T, accumulate=True)
        gradient_UV = weights_UV.mul_((-pull_U / total_U)[:, None])
        return gradient_UV.index_put_((rows_T, tokens_T), pull_T, accumulate=True), None, None, None
