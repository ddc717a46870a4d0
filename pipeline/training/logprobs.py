"""The model's log-probabilities of stored completion tokens, in bounded memory."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.utils.checkpoint import checkpoint

from rollmill.pipeline.models.loading import Network
from rollmill.pipeline.models.prefix_tree import PrefixTree, agree, supports_trees
from rollmill.pipeline.training.examples import Example

_LOGITS_AT_ONCE = 1 << 26  # 256 MB in float32


@dataclass
class MicroBatch:
    examples: list[Example]
    tree: PrefixTree
    nodes: list[int]
    """For each completion token, the node whose output predicts it."""


class Scorer:
    def __init__(self, network: Network, micro_batch_tokens: int) -> None:
        self._network, self._budget = network, micro_batch_tokens
        self._packs = supports_trees(network)
        self._head = network.get_output_embeddings()
        self._head_is_separable = self._check_head()

    def micro_batches(self, examples: list[Example]) -> Iterator[MicroBatch]:
        batch = MicroBatch([], PrefixTree(), [])
        # Sorted, so that examples with a common prefix meet in one tree.
        for example in sorted(examples, key=lambda e: (e.temperature, e.prompt, e.completion)):
            sequence = example.prompt + example.completion[:-1]
            if batch.examples and not (
                self._packs
                and example.temperature == batch.examples[0].temperature
                and len(batch.tree) + batch.tree.growth(sequence) <= self._budget
            ):
                yield batch
                batch = MicroBatch([], PrefixTree(), [])
            batch.examples.append(example)
            batch.nodes += batch.tree.add(sequence)[len(example.prompt) - 1 :]
        if batch.examples:
            yield batch

    def logprobs(self, batch: MicroBatch) -> tuple[torch.Tensor, torch.Tensor]:
        """Log-probability and entropy at each completion token, at the sampling temperature."""
        network = self._network
        tokens = [token for example in batch.examples for token in example.completion]
        tokens_T = torch.tensor(tokens, device=network.device)
        nodes_U, rows_T = torch.tensor(batch.nodes).unique(return_inverse=True)
        nodes_U, rows_T = nodes_U.to(network.device), rows_T.to(network.device)
        inputs = batch.tree.inputs(network)
        if self._head_is_separable:
            states_U = network.base_model(**inputs, use_cache=False).last_hidden_state[0, nodes_U]
        else:
            states_U = network(**inputs, use_cache=False).logits[0, nodes_U]

        temperature = batch.examples[0].temperature
        logprobs_T = torch.zeros(len(tokens), device=network.device)
        entropy_T = torch.zeros_like(logprobs_T)
        size = max(1, _LOGITS_AT_ONCE // self._head.weight.shape[0])
        for start in range(0, len(nodes_U), size):
            here_T = (rows_T >= start) & (rows_T < start + size)
            chunk = (states_U[start : start + size], rows_T[here_T] - start, tokens_T[here_T])
            if len(nodes_U) > size and torch.is_grad_enabled():
                result = checkpoint(self._pick, *chunk, temperature, use_reentrant=False)
            else:
                result = self._pick(*chunk, temperature)
            logprobs_T[here_T], entropy_T[here_T] = result
        return logprobs_T, entropy_T

    def _pick(
        self, states_U: torch.Tensor, rows_T: torch.Tensor, tokens_T: torch.Tensor, heat: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        logits_UV = self._head(states_U) if self._head_is_separable else states_U
        logprobs_UV = (logits_UV.float() / heat).log_softmax(-1)
        entropy_U = torch.special.entr(logprobs_UV.detach().exp()).sum(-1)
        return logprobs_UV[rows_T, tokens_T], entropy_U[rows_T]

    @torch.no_grad()
    def _check_head(self) -> bool:
        """Some models scale or cap their logits after the output layer; those make them whole."""
        network = self._network
        config = network.config.get_text_config()
        if network.base_model is network or getattr(config, "final_logit_softcapping", None):
            return False
        inputs = {"input_ids": torch.tensor([[5, 6, 7]], device=network.device), "use_cache": False}
        in_two_steps = self._head(network.base_model(**inputs).last_hidden_state)
        return agree(in_two_steps, network(**inputs).logits, torch.float32)
