"""The model's log-probabilities of stored completion tokens, in bounded memory."""

from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from rollmill.pipeline.models.loading import Network
from rollmill.pipeline.models.prefix_tree import agree, supports_trees
from rollmill.pipeline.models.row_attention import enable_row_attention
from rollmill.pipeline.training.micro_batches import MicroBatch
from rollmill.pipeline.training.token_logprobs import token_logprobs

_LOGITS_AT_ONCE = 1 << 26  # 256 MB in float32


class Scorer(torch.nn.Module):
    """A module, so that DDP and FSDP can wrap all that a forward pass does."""

    def __init__(self, network: Network, compute_in: torch.dtype | None = None) -> None:
        super().__init__()
        self.network, self._compute_in = network, compute_in
        self.takes_trees = supports_trees(network)
        self._row_attention = self.takes_trees and enable_row_attention(network)
        self._vocabulary = network.config.get_text_config().vocab_size
        self._body_output = self._separable_output()

    def forward(self, batch: MicroBatch) -> tuple[torch.Tensor, torch.Tensor]:
        """Log-probability and entropy at each completion token, at the sampling temperature."""
        mixed = self._compute_in is not None
        # Its cache would hold a copy of all weights, even with checkpointing or FSDP.
        device = self.network.device.type
        with torch.autocast(device, self._compute_in, enabled=mixed, cache_enabled=False):
            return self._logprobs(batch)

    def _logprobs(self, batch: MicroBatch) -> tuple[torch.Tensor, torch.Tensor]:
        network, device = self.network, self.network.device
        tokens_T = torch.tensor([t for e in batch.examples for t in e.completion], device=device)
        inputs, places = batch.inputs(network, row_attention=self._row_attention)
        places_U, rows_T = torch.tensor(places, device=device).unique(return_inverse=True)
        if self._body_output:
            outputs = network.get_decoder()(**inputs, use_cache=False).last_hidden_state
        else:
            outputs = network(**inputs, use_cache=False).logits
        states_U = outputs.flatten(0, 1)[places_U]

        temperature = batch.examples[0].temperature
        logprobs_T = torch.zeros(len(tokens_T), device=device)
        entropy_T = torch.zeros_like(logprobs_T)
        size = max(1, _LOGITS_AT_ONCE // self._vocabulary)
        for start in range(0, len(places_U), size):
            here_T = (rows_T >= start) & (rows_T < start + size)
            chunk = (states_U[start : start + size], rows_T[here_T] - start, tokens_T[here_T])
            # The backward pass starts with the last chunk, so that one may stay in memory.
            if start + size < len(places_U) and torch.is_grad_enabled():
                result = checkpoint(self._pick, *chunk, temperature, use_reentrant=False)
            else:
                result = self._pick(*chunk, temperature)
            logprobs_T[here_T], entropy_T[here_T] = result
        return logprobs_T, entropy_T

    def _pick(
        self, states_U: torch.Tensor, rows_T: torch.Tensor, tokens_T: torch.Tensor, heat: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        logits_UV = self._head(states_U, self._body_output) if self._body_output else states_U
        return token_logprobs(logits_UV, rows_T, tokens_T, heat)

    def _head(self, states_U: torch.Tensor, body_output: Any) -> torch.Tensor:
        """The model's own code with its body skipped, as some scale or cap their logits."""
        body = self.network.get_decoder()
        body.forward = lambda *_, **__: body_output(last_hidden_state=states_U[None])
        try:
            unread = torch.zeros(1, len(states_U), dtype=torch.long, device=states_U.device)
            logits_1UV: torch.Tensor = self.network(input_ids=unread, use_cache=False).logits
        finally:
            del body.forward
        return logits_1UV.squeeze(0)  # an index would copy them all in the backward pass

    @torch.no_grad()
    def _separable_output(self) -> type | None:
        """The class of the body's output, unless logits cannot be made from it alone."""
        network = self.network
        inputs = {"input_ids": torch.tensor([[5, 6, 7]], device=network.device), "use_cache": False}
        try:
            output = network.get_decoder()(**inputs)
            in_two_steps = self._head(output.last_hidden_state[0], type(output))
        except (AttributeError, TypeError, IndexError, ValueError):
            return None
        same = agree(in_two_steps, network(**inputs).logits[0], torch.float32)
        return type(output) if same else None
