"""Given tokens whose log-probabilities the trainer or a teacher computes. It needs no torch."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class TokenSequence:
    prompt: list[int]
    completion: list[int]
    """All that follows the prompt: in an episode, the environment's answers too."""
    mask: list[bool]
    """True on the tokens that are trained on."""
    temperature: float = 1.0

    def __len__(self) -> int:
        return len(self.prompt) + len(self.completion)

    @cached_property
    def trained_tokens(self) -> int:
        return sum(self.mask)

    def trained(self, values: Sequence[_Value]) -> Iterator[_Value]:
        """Of one value for each token of the completion, those in the mask."""
        return itertools.compress(values, self.mask)
