"""Many sequences as one row, in which a shared prefix is computed once.

Each node attends to its ancestors only, so every sequence sees what it would see alone. There are
two ways to tell the model that. A mask costs the square of the tree's size, and suits short replies
to a long prompt. Row attention computes the attention alone as padded rows, one for each branch,
and suits long replies. All other layers see each node once either way.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from rollmill.pipeline.models.loading import Network

_WINDOW_FIELDS = ("sliding_window", "window_size", "attention_chunk_size")
_SDPA, _ROW_ATTENTION = "sdpa", "tree_rows"
_FLOAT32_ERROR, _USUAL_16_BIT_ERROR, _MOST_16_BIT_ERROR = 1e-4, 0.04, 0.12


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

    def inputs(self, network: Network) -> dict[str, torch.Tensor]:
        """The model's arguments, with a mask."""
        inputs = self._nodes(network)
        if self._depths[-1] == len(self) - 1:  # one chain needs no mask, and gets faster kernels
            return {"input_ids": inputs["input_ids"]}
        visible_NN = torch.eye(len(self), dtype=torch.bool)
        rows = visible_NN.numpy()
        for node, parent in enumerate(self._parents):
            if parent >= 0:
                rows[node] |= rows[parent]
        inputs["attention_mask"] = attention_bias(visible_NN[None, None], network)
        return inputs

    def row_attention_inputs(self, network: Network) -> dict[str, Any]:
        """The model's arguments, after `enable_row_attention`."""
        # Given a mask of four dimensions, the model builds none of its own.
        unread = torch.zeros(1, 1, 1, 1, dtype=network.dtype, device=network.device)
        rows = _Rows(self.branches(), len(self), network.device)
        return self._nodes(network) | {"attention_mask": unread, "tree_rows": rows}

    def _nodes(self, network: Network) -> dict[str, torch.Tensor]:
        return {
            "input_ids": torch.tensor([self._tokens], device=network.device),
            "position_ids": torch.tensor([self._depths], device=network.device),
        }


def attention_bias(visible: torch.Tensor, network: Network) -> torch.Tensor:
    bias = torch.zeros(visible.shape, dtype=network.dtype, device=network.device)
    return bias.masked_fill_(~visible.to(network.device), torch.finfo(network.dtype).min)


def supports_trees(network: Network) -> bool:
    """False for windowed, recurrent and ALiBi models, which ignore or misread a tree's mask."""
    config = network.config.get_text_config()
    if layer_types := getattr(config, "layer_types", None):
        if set(layer_types) != {"full_attention"}:
            return False
    elif any(getattr(config, name, None) for name in _WINDOW_FIELDS):
        return False
    return _matches_plain_pass(network, PrefixTree.inputs)


def enable_row_attention(network: Network) -> bool:
    """For a model that supports trees. False if its attention cannot be replaced."""
    if not network.is_backend_compatible():
        return False
    try:
        network.set_attn_implementation(_SDPA)
    except ValueError:  # its attention does something that SDPA lacks
        return False
    AttentionInterface.register(_ROW_ATTENTION, _attend)
    AttentionMaskInterface.register(_ROW_ATTENTION, AttentionMaskInterface()[_SDPA])
    network.set_attn_implementation(_ROW_ATTENTION)
    layouts = PrefixTree.row_attention_inputs, PrefixTree.inputs
    if not (works := all(_matches_plain_pass(network, inputs) for inputs in layouts)):
        network.set_attn_implementation(_SDPA)
    return works


@torch.no_grad()
def _matches_plain_pass(
    network: Network, inputs: Callable[[PrefixTree, Network], dict[str, Any]]
) -> bool:
    """Whether a tree, given in this way, has the logits of a plain pass."""
    tree = PrefixTree()
    tree.add([5, 6, *range(20, 32)])
    path = tree.add(second := [5, 6, 7, 8, 9])
    alone = network(input_ids=torch.tensor([second], device=network.device), use_cache=False)

    def error_without(*names: str) -> float:
        given = {name: value for name, value in inputs(tree, network).items() if name not in names}
        return _relative_error(network(**given, use_cache=False).logits[0, path], alone.logits[0])

    try:
        error = error_without()
        if network.dtype == torch.float32:
            return error < _FLOAT32_ERROR
        # A deep model rounds further. One that ignores the mask or the positions does not get
        # much worse without them.
        parts = ("attention_mask", "tree_rows"), ("position_ids",)
        return error < _USUAL_16_BIT_ERROR or (
            error < _MOST_16_BIT_ERROR and all(error_without(*part) > 3 * error for part in parts)
        )
    except (RuntimeError, ValueError, TypeError, IndexError):
        return False


def logits_match(logits: torch.Tensor, expected: torch.Tensor) -> bool:
    """Equal but for the rounding of float32."""
    return _relative_error(logits, expected) < _FLOAT32_ERROR


def _relative_error(logits: torch.Tensor, expected: torch.Tensor) -> float:
    return float((logits.float() - expected.float()).norm() / expected.float().norm())


class _Rows:
    """Maps a tree's N nodes to B padded rows of T tokens, and back. H heads have D numbers each."""

    def __init__(self, paths: Sequence[list[int]], nodes: int, device: torch.device) -> None:
        width = max(map(len, paths))
        padded = [path + [0] * (width - len(path)) for path in paths]
        positions = [0] * nodes
        for row, path in enumerate(paths):
            for column, node in enumerate(path):
                positions[node] = row * width + column
        self._nodes_BT = torch.tensor(padded, device=device)
        self._positions_1N = torch.tensor([positions], device=device)

    def from_nodes(self, states_1HND: torch.Tensor) -> torch.Tensor:
        return _gather(states_1HND.squeeze(0).transpose(0, 1), self._nodes_BT).transpose(1, 2)

    def to_nodes(self, states_BTHD: torch.Tensor) -> torch.Tensor:
        return _gather(states_BTHD.flatten(0, 1), self._positions_1N)


def _gather(states_NHD: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """Unlike that of indexing, this one's gradient is always summed in the same order."""
    gathered = torch.nn.functional.embedding(indices, states_NHD.flatten(1))
    return gathered.view(*indices.shape, *states_NHD.shape[1:])


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    tree_rows: _Rows | None = None,
    **options: Any,
) -> Any:
    sdpa = AttentionInterface()[_SDPA]
    if tree_rows is None:
        return sdpa(module, query, key, value, attention_mask, **options)
    output, _ = sdpa(module, *map(tree_rows.from_nodes, (query, key, value)), None, **options)
    return tree_rows.to_nodes(output), None
