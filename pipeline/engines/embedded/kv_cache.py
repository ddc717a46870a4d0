"""The KV cache of the sequences being decoded, one slot each. Both kinds return next logits."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from transformers import Cache, DynamicCache, DynamicLayer

from rollmill.pipeline.models.loading import Network
from rollmill.pipeline.models.prefix_tree import PrefixTree, attention_bias

_T = TypeVar("_T")

_PREFILL_TOKENS = 1024  # a tree's mask grows with the square of this


class CacheSize(NamedTuple):
    """The most that the cache can grow to, until more prompts join."""

    slots: int
    width: int


class KVCache(Protocol):
    joinable: bool
    """Whether prompts can be added while others are being decoded."""

    def add(self, prompts: list[list[int]], max_size: CacheSize) -> torch.Tensor:
        """Appends one row a prompt."""

    def advance(self, parents: list[int], tokens: list[int]) -> torch.Tensor:
        """Row i becomes the old row `parents[i]` followed by `tokens[i]`. Other rows leave."""

    def clear(self) -> None: ...


def _cache_argument(network: Network) -> str:
    """transformers is renaming it, one architecture at a time."""
    parameters = inspect.signature(network.forward).parameters
    newer_names = (name for name in ("cache", "cache_params") if name in parameters)
    return next(newer_names, "past_key_values")


class _WriteIndex(NamedTuple):
    """Where a step's rows write, and the part of the buffers that is then in use."""

    slots_B: torch.Tensor
    columns_B: torch.Tensor
    width: int


class _SlotLayer(DynamicLayer):
    """Slots of unequal length in one buffer, so that a step writes its tokens and copies none."""

    write_index: _WriteIndex

    def __init__(self, like: DynamicLayer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.buffers = [
            part.new_zeros(0, part.shape[1], 0, part.shape[3]) for part in _keys_and_values(like)
        ]

    def reserve(self, slots: int, width: int, max_size: CacheSize) -> None:
        for index, old in enumerate(self.buffers):
            old_slots, heads, old_width, depth = old.shape
            if slots > old_slots or width > old_width:
                new_slots = _grown(old_slots, slots, slots // 4, max_size.slots)
                new_width = _grown(old_width, width, max(16, width // 4), max_size.width)
                self.buffers[index] = old.new_zeros(new_slots, heads, new_width, depth)
                self.buffers[index][:old_slots, :, :old_width] = old

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        slots_B, columns_B, width = self.write_index
        for buffer, new in zip(self.buffers, (key_states, value_states), strict=True):
            buffer[slots_B, :, columns_B] = new[:, :, 0]
        keys, values = (buffer[: len(slots_B), :, :width] for buffer in self.buffers)
        return keys, values

    def get_seq_length(self) -> int:
        return self.write_index.width - 1


def _grown(size: int, needed: int, spare: int, most: int) -> int:
    return size if needed <= size else max(needed, min(most, needed + spare))


def with_fewest_moves(items: list[_T], place_of: Callable[[_T], int]) -> list[_T]:
    """An order in which most keep their old place, and so its cache with no copy."""
    placed: dict[int, _T] = {}
    displaced = []
    for item in items:
        if (place := place_of(item)) < len(items) and place not in placed:
            placed[place] = item
        else:
            displaced.append(item)
    return [placed[place] if place in placed else displaced.pop() for place in range(len(items))]


def _keys_and_values(layer: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return layer.keys, layer.values


class SlotCache:
    """Prompts join at any step, and those that join together share their common prefixes."""

    joinable = True

    def __init__(self, network: Network) -> None:
        self._network, self._cache_argument = network, _cache_argument(network)
        self.clear()

    def clear(self) -> None:
        self._layers: list[_SlotLayer] = []
        self._lengths: list[int] = []
        self._max_size = CacheSize(0, 0)

    def add(self, prompts: list[list[int]], max_size: CacheSize) -> torch.Tensor:
        self._max_size, logits = max_size, []
        tree, paths = PrefixTree(), list[list[int]]()
        for prompt in prompts:
            # The shared prefix does not count, or a long one would be computed for each request.
            growth = tree.growth(prompt)
            if paths and len(tree) + growth > _PREFILL_TOKENS + len(prompt) - growth:
                logits.append(self._prefill(tree, paths))
                tree, paths = PrefixTree(), []
            paths.append(tree.add(prompt))
        return torch.cat([*logits, self._prefill(tree, paths)])

    def advance(self, parents: list[int], tokens: list[int]) -> torch.Tensor:
        positions = [self._lengths[parent] for parent in parents]
        self._rearrange(parents, [position + 1 for position in positions])
        every_column_T = torch.arange(max(self._lengths))
        visible_BT = every_column_T <= torch.tensor(positions)[:, None]
        mask = attention_bias(visible_BT[:, None, None], self._network)
        write_index = _WriteIndex(
            self._tensor(range(len(tokens))), self._tensor(positions), max(self._lengths)
        )
        for layer in self._layers:
            layer.write_index = write_index
        logits: torch.Tensor = self._network(
            input_ids=self._tensor(tokens)[:, None],
            position_ids=write_index.columns_B[:, None],
            attention_mask=mask,
            use_cache=True,
            **{self._cache_argument: Cache(layers=list(self._layers))},
        ).logits
        return logits[:, -1]

    def _rearrange(self, sources: list[int], lengths: list[int]) -> None:
        """Slot i becomes a copy of the old slot `sources[i]`, with room for this length."""
        self._lengths, width = lengths, max(lengths)
        moved = [slot for slot, source in enumerate(sources) if slot != source]
        targets, origins = self._tensor(moved), self._tensor([sources[slot] for slot in moved])
        for layer in self._layers:
            layer.reserve(len(sources), width, self._max_size)
            for buffer in layer.buffers if moved else ():
                buffer[targets, :, :width] = buffer[origins, :, :width]

    def _tensor(self, numbers: Sequence[int]) -> torch.Tensor:
        return torch.tensor(numbers, dtype=torch.long, device=self._network.device)

    def _prefill(self, tree: PrefixTree, paths: list[list[int]]) -> torch.Tensor:
        network, cache = self._network, DynamicCache()
        ends_B = torch.tensor([path[-1] for path in paths], device=network.device)
        logits: torch.Tensor = network(
            **tree.inputs(network),
            use_cache=True,
            logits_to_keep=ends_B,
            **{self._cache_argument: cache},
        ).logits

        first, width = len(self._lengths), max(map(len, paths))
        self._lengths += map(len, paths)
        padded = [path + [0] * (width - len(path)) for path in paths]
        nodes_BT = torch.tensor(padded, device=network.device)
        computed_layers: list[Any] = cache.layers
        self._layers = self._layers or [_SlotLayer(layer) for layer in computed_layers]
        for layer, computed in zip(self._layers, computed_layers, strict=True):
            layer.reserve(len(self._lengths), width, self._max_size)
            for buffer, part in zip(layer.buffers, _keys_and_values(computed), strict=True):
                buffer[first : len(self._lengths), :, :width] = part[0][:, nodes_BT].transpose(0, 1)
        return logits[0]


class SinglePromptCache:
    """One prompt at a time in the model's own cache, for models that take no prefix tree."""

    joinable = False

    def __init__(self, network: Network) -> None:
        self._network, self._cache_argument = network, _cache_argument(network)
        self.clear()

    def clear(self) -> None:
        self._cache: Any = None
        self._rows = 1

    def add(self, prompts: list[list[int]], max_size: CacheSize) -> torch.Tensor:
        return self._forward(prompts)

    def advance(self, parents: list[int], tokens: list[int]) -> torch.Tensor:
        if parents != list(range(self._rows)):
            self._cache.reorder_cache(torch.tensor(parents, device=self._network.device))
            self._rows = len(parents)
        return self._forward([[token] for token in tokens])

    def _forward(self, token_ids: list[list[int]]) -> torch.Tensor:
        output = self._network(
            input_ids=torch.tensor(token_ids, device=self._network.device),
            use_cache=True,
            logits_to_keep=1,
            **{self._cache_argument: self._cache},
        )
        self._cache = output[self._cache_argument]
        logits: torch.Tensor = output.logits
        return logits[:, -1]
