"""Log-probabilities of the trained tokens, computed in bounded memory.

A tensor's name ends in its shape: T trained tokens, U the distinct positions that predict them
(tokens after a shared prefix have one between them), and V the vocabulary. What the environment
wrote passes through the layers, and gets no logits.
"""

from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from rollmill.pipeline.models.loading import Network
from rollmill.pipeline.models.micro_batches import MicroBatch
from rollmill.pipeline.models.prefix_tree import enable_row_attention, logits_match, supports_trees

_LOGITS_AT_ONCE = 1 << 26  # 256 MB in float32


class LogprobModel(torch.nn.Module):
    """A module, so that DDP and FSDP can wrap all that a forward pass does."""

    def __init__(self, network: Network, autocast_dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.network, self._autocast_dtype = network, autocast_dtype
        self.supports_trees = supports_trees(network)
        self._row_attention = self.supports_trees and enable_row_attention(network)
        self._config = network.config.get_text_config()
        self._chunks_head = self._head_is_separable()

    def forward(self, batch: MicroBatch[Any]) -> tuple[torch.Tensor, torch.Tensor]:
        """Log-probability and entropy at each trained token, at the sampling temperature."""
        device, dtype = self.network.device.type, self._autocast_dtype
        # Its cache would hold a copy of all weights, even with checkpointing or FSDP.
        with torch.autocast(device, dtype, enabled=dtype is not None, cache_enabled=False):
            return self._logprobs(batch)

    def _logprobs(self, batch: MicroBatch[Any]) -> tuple[torch.Tensor, torch.Tensor]:
        network, temperature = self.network, batch.examples[0].temperature
        inputs, positions = batch.inputs(network, row_attention=self._row_attention)
        tokens = [token for e in batch.examples for token in e.trained(e.completion)]
        # Tokens are sorted into chunks on the CPU: a size read from a GPU would wait for its work.
        size = max(1, _LOGITS_AT_ONCE // self._config.vocab_size)
        positions_T, order_T = torch.tensor(positions).sort(stable=True)
        positions_U, rows_T = positions_T.unique_consecutive(return_inverse=True)
        counts = (rows_T // size).bincount().tolist()
        indices = positions_U, rows_T % size, torch.tensor(tokens)[order_T], order_T.argsort()
        positions_U, rows_T, tokens_T, unsorted_T = (one.to(network.device) for one in indices)
        if self._chunks_head:
            outputs = network.get_decoder()(**inputs, use_cache=False).last_hidden_state
        else:
            outputs = network(**inputs, use_cache=False).logits
        outputs_U = outputs.flatten(0, 1)[positions_U]

        *earlier, last = zip(
            outputs_U.split(size), rows_T.split(counts), tokens_T.split(counts), strict=True
        )
        recomputed = partial(checkpoint, self._of_chunk, use_reentrant=False)
        of_chunk: Any = recomputed if torch.is_grad_enabled() else self._of_chunk
        results = [of_chunk(*chunk, temperature) for chunk in earlier]
        # The backward pass starts with the last chunk, so that one may stay in memory.
        results.append(self._of_chunk(*last, temperature))
        logprobs_T, entropy_T = (torch.cat(one)[unsorted_T] for one in zip(*results, strict=True))
        return logprobs_T, entropy_T

    def _of_chunk(
        self,
        outputs_U: torch.Tensor,
        rows_T: torch.Tensor,
        tokens_T: torch.Tensor,
        temperature: float,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        logits_UV = self._head(outputs_U) if self._chunks_head else outputs_U
        return token_logprobs(logits_UV, rows_T, tokens_T, temperature)

    def _head(self, hidden_U: torch.Tensor) -> torch.Tensor:
        """The output layer, with the scaling of Cohere, Falcon-H1 and Granite, and Gemma's cap."""
        logits_UV: torch.Tensor = self.network.get_output_embeddings()(hidden_U)
        for name in ("logit_scale", "lm_head_multiplier"):
            if factor := getattr(self._config, name, None):
                logits_UV = logits_UV * factor
        if divisor := getattr(self._config, "logits_scaling", None):
            logits_UV = logits_UV / divisor
        if cap := getattr(self._config, "final_logit_softcapping", None):
            logits_UV = torch.tanh(logits_UV / cap) * cap
        return logits_UV

    @torch.no_grad()
    def _head_is_separable(self) -> bool:
        """Whether `_head` gives the model's own logits. If not, a pass holds all of its logits."""
        network = self.network
        inputs = {"input_ids": torch.tensor([[5, 6, 7]], device=network.device), "use_cache": False}
        expected = network(**inputs).logits[0]
        try:
            logits = self._head(network.get_decoder()(**inputs).last_hidden_state[0])
            return logits_match(logits, expected)
        except (AttributeError, TypeError, IndexError, ValueError, RuntimeError):
            return False


def token_logprobs(
    logits_UV: torch.Tensor, rows_T: torch.Tensor, tokens_T: torch.Tensor, temperature: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """With the entropy at each token, which has no gradient. Tokens may share a row."""
    apply: Any = _TokenLogprobs.apply
    logprobs_T, entropy_T = apply(logits_UV, rows_T, tokens_T, temperature)
    return logprobs_T, entropy_T


class _TokenLogprobs(torch.autograd.Function):
    """A log-softmax and a gather, whose backward pass needs one tensor of the logits' size."""

    @staticmethod
    def forward(
        ctx: Any,
        logits_UV: torch.Tensor,
        rows_T: torch.Tensor,
        tokens_T: torch.Tensor,
        temperature: float,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        shifted_UV = (logits_UV - logits_UV.amax(-1, keepdim=True).float()).div_(temperature)
        shifted_T, exp_UV = shifted_UV[rows_T, tokens_T], shifted_UV.exp()
        total_U = exp_UV.sum(-1)
        mean_U = shifted_UV.mul_(exp_UV).nansum(-1) / total_U  # a logit may be -inf
        entropy_T = (total_U.log() - mean_U)[rows_T]
        ctx.temperature = temperature
        ctx.save_for_backward(exp_UV, total_U, rows_T, tokens_T)
        ctx.mark_non_differentiable(entropy_T)
        return shifted_T - total_U.log()[rows_T], entropy_T

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        exp_UV, total_U, rows_T, tokens_T = ctx.saved_tensors
        grad_T = gradients[0] / ctx.temperature
        grad_U = torch.zeros_like(total_U).index_put_((rows_T,), grad_T, accumulate=True)
        grad_UV = exp_UV.mul_((-grad_U / total_U)[:, None])
        return grad_UV.index_put_((rows_T, tokens_T), grad_T, accumulate=True), None, None, None
