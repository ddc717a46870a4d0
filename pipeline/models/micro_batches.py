"""Splits an update into micro-batches by a token budget, each a prefix tree or padded rows."""

from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

import torch

from rollmill.pipeline.models.loading import Network
from rollmill.pipeline.models.prefix_tree import PrefixTree
from rollmill.pipeline.models.token_sequence import TokenSequence

_Example = TypeVar("_Example", bound=TokenSequence)

# Beyond this, the rows' copies of queries, keys and values would take too much memory.
_MAX_ROW_TOKENS_PER_NODE = 4
# Below this, a tree saves less than its mask costs.
_MIN_ROW_TOKENS_PER_NODE = 1.25


class MicroBatch(Generic[_Example]):
    """The examples of one forward pass, which have one temperature.

    `tree_budget` is the most nodes of a tree that needs a mask. None always gives padded rows.
    """

    def __init__(self, examples: list[_Example], *, tree_budget: int | None) -> None:
        self.examples, self._budget = examples, tree_budget

    def inputs(
        self, network: Network, *, row_attention: bool = False
    ) -> tuple[dict[str, Any], list[int]]:
        """The model's arguments, and the flat position that predicts each trained token."""
        sequences = [_sequence(example) for example in self.examples]
        inputs, paths = self._as_tree(sequences, network, row_attention) or _as_rows(
            sequences, network
        )
        pairs = zip(paths, self.examples, strict=True)
        return inputs, [n for path, e in pairs for n in e.trained(path[len(e.prompt) - 1 :])]

    def _as_tree(
        self, sequences: list[list[int]], network: Network, row_attention: bool
    ) -> tuple[dict[str, Any], Sequence[Sequence[int]]] | None:
        """None where padded rows cost less."""
        if self._budget is None:
            return None
        tree, width = PrefixTree(), max(map(len, sequences))
        paths = [tree.add(sequence) for sequence in sequences]
        rows, nodes, padded = len(tree.branches()), len(tree), len(sequences) * width
        if rows == 1:
            return tree.inputs(network), paths
        if row_attention and rows * width <= _MAX_ROW_TOKENS_PER_NODE * nodes and nodes < padded:
            return tree.row_attention_inputs(network), paths
        saves_little = padded <= min(self._budget, _MIN_ROW_TOKENS_PER_NODE * nodes)
        return None if saves_little or nodes > self._budget else (tree.inputs(network), paths)


def _as_rows(
    sequences: list[list[int]], network: Network
) -> tuple[dict[str, Any], Sequence[Sequence[int]]]:
    """Padding that follows a sequence needs no mask, since the model is causal."""
    width = max(map(len, sequences))
    paths = [range(i * width, i * width + len(row)) for i, row in enumerate(sequences)]
    rows = [sequence + [0] * (width - len(sequence)) for sequence in sequences]
    return {"input_ids": torch.tensor(rows, device=network.device)}, paths


def in_tree_order(units: Sequence[tuple[_Example, ...]]) -> list[tuple[_Example, ...]]:
    """Units with a common prefix end up side by side."""
    return sorted(units, key=lambda u: (u[0].temperature, u[0].prompt, u[0].completion))


def micro_batches(
    units: Sequence[tuple[_Example, ...]], budget: int, *, trees: bool
) -> Iterator[MicroBatch[_Example]]:
    """A unit is what one pass must hold together. One that is over the budget goes alone."""
    examples: list[_Example] = []
    tree, width, tree_budget = PrefixTree(), 0, budget if trees else None
    for unit in in_tree_order(units):
        sequences = [_sequence(example) for example in unit]
        if trees:
            size = len(tree) + sum(map(tree.growth, sequences))
        else:
            size = max(width, *map(len, sequences)) * (len(examples) + len(unit))
        if examples and (size > budget or unit[0].temperature != examples[0].temperature):
            yield MicroBatch(examples, tree_budget=tree_budget)
            examples, tree, width = [], PrefixTree(), 0
        examples += unit
        width = max(width, *map(len, sequences))
        for sequence in sequences if trees else ():
            tree.add(sequence)
    if examples:
        yield MicroBatch(examples, tree_budget=tree_budget)


def _sequence(example: TokenSequence) -> list[int]:
    return example.prompt + example.completion[:-1]
