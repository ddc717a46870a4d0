"""Cuts an update into forward passes of about so many tokens."""

from collections.abc import Iterator, Sequence

import torch

from rollmill.pipeline.models.loading import Network
from rollmill.pipeline.models.prefix_tree import PrefixTree
from rollmill.pipeline.training.examples import Example, Unit


class MicroBatch:
    """Examples of one temperature, as a prefix tree or as padded rows."""

    def __init__(self, examples: list[Example], *, as_tree: bool) -> None:
        self.examples, self._as_tree = examples, as_tree

    def inputs(self, network: Network) -> tuple[dict[str, torch.Tensor], list[int]]:
        """With, for each completion token, the flat position whose output predicts it."""
        sequences = [_sequence(example) for example in self.examples]
        paths: Sequence[Sequence[int]]
        if self._as_tree:
            tree = PrefixTree()
            paths = [tree.add(sequence) for sequence in sequences]
            inputs = tree.inputs(network)
        else:
            # Padding that follows a sequence needs no mask, since the model is causal.
            width = max(map(len, sequences))
            paths = [range(i * width, i * width + len(row)) for i, row in enumerate(sequences)]
            rows = [sequence + [0] * (width - len(sequence)) for sequence in sequences]
            inputs = {"input_ids": torch.tensor(rows, device=network.device)}
        ends = zip(paths, self.examples, strict=True)
        return inputs, [place for path, own in ends for place in path[len(own.prompt) - 1 :]]


def in_tree_order(units: Sequence[Unit]) -> list[Unit]:
    """Units with a common prefix end up side by side."""
    return sorted(units, key=lambda u: (u[0].temperature, u[0].prompt, u[0].completion))


def micro_batches(units: Sequence[Unit], budget: int, *, trees: bool) -> Iterator[MicroBatch]:
    """A unit over the budget goes alone, as rows: a tree's mask grows with its square."""
    examples: list[Example] = []
    tree, width = PrefixTree(), 0
    for unit in in_tree_order(units):
        sequences = [_sequence(example) for example in unit]
        if trees:
            size = len(tree) + sum(map(tree.growth, sequences))
        else:
            size = max(width, *map(len, sequences)) * (len(examples) + len(unit))
        if examples and (size > budget or unit[0].temperature != examples[0].temperature):
            yield MicroBatch(examples, as_tree=trees and len(tree) <= budget)
            examples, tree, width = [], PrefixTree(), 0
        examples += unit
        width = max(width, *map(len, sequences))
        for sequence in sequences if trees else ():
            tree.add(sequence)
    if examples:
        yield MicroBatch(examples, as_tree=trees and len(tree) <= budget)


def _sequence(example: Example) -> list[int]:
    return example.prompt + example.completion[:-1]
