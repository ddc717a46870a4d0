"""Many sequences as one row, in which a shared prefix is computed once.

Each node attends to its ancestors only, so every sequence sees what it would see alone.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from rollmill.pipeline.models.loading import Network

_WINDOW_FIELDS = ("sliding_window", "window_size", "attention_chunk_size")


class PrefixTree:
    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._depths: list[int] = []
        self._parents: list[int] = []
        self._children: dict[tuple[int, int], int] = {}

    def __len__(self) -> int:
        return len(self._tokens)

    def growth(self, sequence: Sequence[int]) -> int:
        """How many nodes `add` would make."""
        node = -1
        for depth, token in enumerate(sequence):
            if (node, token) not in self._children:
                return len(sequence) - depth
            node = self._children[node, token]
        return 0

    def add(self, sequence: Sequence[int]) -> list[int]:
        """Returns the node of each token."""
        path, parent = [], -1
        for depth, token in enumerate(sequence):
            node = self._children.setdefault((parent, token), len(self._tokens))
            if node == len(self._tokens):
                self._tokens.append(token)
                self._depths.append(depth)
                self._parents.append(parent)
            path.append(parent := node)
        return path

    def branches(self) -> list[list[int]]:
        """The path to each leaf."""
        paths = []
        for leaf in sorted(set(range(len(self))) - set(self._parents)):
            path = [leaf]
            while (parent := self._parents[path[-1]]) >= 0:
                path.append(parent)
            paths.append(path[::-1])
        return paths

    def nodes(self, network: Network) -> dict[str, torch.Tensor]:
        return {
            "input_ids": torch.tensor([self._tokens], device=network.device),
            "position_ids": torch.tensor([self._depths], device=network.device),
        }

    def inputs(self, network: Network) -> dict[str, torch.Tensor]:
        inputs = self.nodes(network)
        if self._depths[-1] == len(self) - 1:  # one chain needs no mask, and gets faster kernels
            return {"input_ids": inputs["input_ids"]}
        visible_NN = torch.eye(len(self), dtype=torch.bool)
        rows = visible_NN.numpy()
        for node, parent in enumerate(self._parents):
            if parent >= 0:
                rows[node] |= rows[parent]
        inputs["attention_mask"] = attention_bias(visible_NN[None, None], network)
        return inputs


def attention_bias(visible: torch.Tensor, network: Network) -> torch.Tensor:
    bias = torch.zeros(visible.shape, dtype=network.dtype, device=network.device)
    return bias.masked_fill_(~visible.to(network.device), torch.finfo(network.dtype).min)


def supports_trees(network: Network) -> bool:
    """False for windowed, recurrent and ALiBi models, which a mask and positions cannot steer."""
    config = network.config.get_text_config()
    if layer_types := getattr(config, "layer_types", None):
        if set(layer_types) != {"full_attention"}:
            return False
    elif any(getattr(config, name, None) for name in _WINDOW_FIELDS):
        return False
    return steered_by(network, PrefixTree.inputs)


@torch.no_grad()
def steered_by(network: Network, inputs: Callable[[PrefixTree, Network], dict[str, Any]]) -> bool:
    """Whether a tree, given in this way, has the logits of a plain pass."""
    tree = PrefixTree()
    tree.add([5, 6, *range(20, 32)])
    path = tree.add(second := [5, 6, 7, 8, 9])
    alone = network(input_ids=torch.tensor([second], device=network.device), use_cache=False)
    try:
        together = network(**inputs(tree, network), use_cache=False)
    except (RuntimeError, ValueError, TypeError, IndexError):
        return False
    return agree(together.logits[0, path], alone.logits[0], network.dtype)


def agree(logits: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> bool:
    """Equal but for the rounding of this type."""
    error = (logits.float() - expected.float()).norm() / expected.float().norm()
    return bool(error < (1e-4 if dtype == torch.float32 else 0.04))
