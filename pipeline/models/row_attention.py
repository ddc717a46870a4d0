"""A prefix tree whose attention alone is computed as padded rows.

It needs no mask, whose cost is the square of the tree's size. All other layers still see each
node once.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.functional import embedding, scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from rollmill.pipeline.models.loading import Network
from rollmill.pipeline.models.prefix_tree import PrefixTree, steered_by

_PLAIN, _NAME = "sdpa", "tree_rows"
_STRIP, _LONGEST_IN_STRIPS = 96, 1024
_TREE_STRIP, _MOST_COPIES_A_NODE = 64, 4


class _Rows:
    def __init__(self, paths: Sequence[list[int]], nodes: int, device: torch.device) -> None:
        width = max(map(len, paths))
        padded = [path + [0] * (width - len(path)) for path in paths]
        places = [0] * nodes
        for row, path in enumerate(paths):
            for column, node in enumerate(path):
                places[node] = row * width + column
        self._nodes_BT = torch.tensor(padded, device=device)
        self._places_1N = torch.tensor([places], device=device)

    def from_nodes(self, states_1HND: torch.Tensor) -> torch.Tensor:
        return _taken(states_1HND.squeeze(0).transpose(0, 1), self._nodes_BT).transpose(1, 2)

    def to_nodes(self, states_BTHD: torch.Tensor) -> torch.Tensor:
        return _taken(states_BTHD.flatten(0, 1), self._places_1N)


def _taken(states_NHD: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """Unlike that of indexing, this one's gradient is always summed in the same order."""
    taken: torch.Tensor = embedding(places, states_NHD.flatten(1))
    return taken.unflatten(-1, states_NHD.shape[1:])  # type: ignore[no-any-return]


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    tree_rows: _Rows | None = None,
    attend: Callable[..., torch.Tensor] | None = None,
    **options: Any,
) -> Any:
    """`attend` stands in for all of it, where the caller has laid the keys out in its own way."""
    scale, length = options.get("scaling"), query.shape[2]
    if attend is not None:
        return attend(query, key, value, scale), None
    if tree_rows is not None:
        query, key, value = map(tree_rows.from_nodes, (query, key, value))
        attention_mask = None
    is_one_tree = attention_mask is not None and attention_mask.shape == (1, 1, length, length)
    if is_one_tree and query.is_cpu and (seen := _few_ancestors(attention_mask)):
        output = _among_ancestors(query, key, value, attention_mask, seen, scale)
    elif (tree_rows or is_one_tree) and query.is_cpu and query.shape[2] <= _LONGEST_IN_STRIPS:
        output = _in_strips(query, key, value, attention_mask, scale)
    else:
        plain = AttentionInterface()[_PLAIN]
        output, _ = plain(module, query, key, value, attention_mask, **options)
    return tree_rows.to_nodes(output) if tree_rows else output, None


def _in_strips(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    scale: float | None,
) -> torch.Tensor:
    """No token sees a later one, yet for short rows the CPU's kernel computes the whole square."""
    if mask is None:
        mask = query.new_full((query.shape[2],) * 2, -torch.inf).triu_(1)
    strips, end = [], 0
    for strip in query.split(_STRIP, 2):
        start, end = end, end + strip.shape[2]
        seen = key[:, :, :end], value[:, :, :end], mask[..., start:end, :end]
        strips.append(scaled_dot_product_attention(strip, *seen, scale=scale, enable_gqa=True))
    return torch.cat([strip.transpose(1, 2) for strip in strips], 1)


def _few_ancestors(mask: Any) -> list[torch.Tensor] | None:
    """The nodes that each strip sees. None if copies of them all would take too much memory."""
    hidden = False if mask.dtype == torch.bool else torch.finfo(mask.dtype).min
    seen = [(own.amax(0) > hidden).nonzero()[:, 0] for own in mask[0, 0].split(_TREE_STRIP)]
    return seen if sum(map(len, seen)) <= _MOST_COPIES_A_NODE * mask.shape[2] else None


def _among_ancestors(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: Any,
    seen: list[torch.Tensor],
    scale: float | None,
) -> torch.Tensor:
    """Neighbouring nodes have few ancestors between them, and no other key need be looked at."""
    keys, values = (
        _taken(part[0].transpose(0, 1), torch.cat(seen)[None])
        .transpose(1, 2)
        .split(list(map(len, seen)), 2)
        for part in (key, value)
    )
    masks = (own[..., nodes] for own, nodes in zip(mask.split(_TREE_STRIP, 2), seen, strict=True))
    strips = zip(query.split(_TREE_STRIP, 2), keys, values, masks, strict=True)
    attended = (scaled_dot_product_attention(*own, scale=scale, enable_gqa=True) for own in strips)
    return torch.cat([strip.transpose(1, 2) for strip in attended], 1)


def row_attention_inputs(tree: PrefixTree, network: Network) -> dict[str, Any]:
    # Given a mask of four dimensions, the model builds none of its own.
    unread = torch.zeros(1, 1, 1, 1, dtype=network.dtype, device=network.device)
    rows = _Rows(tree.branches(), len(tree), network.device)
    return tree.nodes(network) | {"attention_mask": unread, "tree_rows": rows}


def enable_row_attention(network: Network) -> bool:
    """For a model that supports trees. False if its attention cannot be replaced."""
    if network.config._attn_implementation != _PLAIN or not network.is_backend_compatible():
        return False
    AttentionInterface.register(_NAME, _attend)
    AttentionMaskInterface.register(_NAME, AttentionMaskInterface()[_PLAIN])
    network.set_attn_implementation(_NAME)
    works = steered_by(network, row_attention_inputs) and steered_by(network, PrefixTree.inputs)
    if not works:
        network.set_attn_implementation(_PLAIN)
    return works
