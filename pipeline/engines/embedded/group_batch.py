"""A KV cache that holds a group's prompt once: a slot is the prompt, then all its rows' tokens.

A row that forks copies nothing. In return each row looks at its siblings' tokens too, behind a
mask, so this pays only while a group's replies together are not much longer than its prompt.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention

from rollmill.pipeline.engines.embedded.batches import Room, SlotBatch, with_fewest_moves
from rollmill.pipeline.models.loading import Network
from rollmill.pipeline.models.prefix_tree import agree, attention_bias


class _Row(NamedTuple):
    slot: int
    prompt_length: int
    own_columns: list[int]


class GroupBatch(SlotBatch):
    """For a network with row attention."""

    def clear(self) -> None:
        super().clear()
        self._rows: list[_Row] = []

    def add(self, prompts: list[list[int]], room: Room) -> torch.Tensor:
        slots = enumerate(prompts, len(self._lengths))
        self._rows += [_Row(slot, len(prompt), []) for slot, prompt in slots]
        return super().add(prompts, room)

    def advance(self, parents: list[int], tokens: list[int]) -> torch.Tensor:
        before = [self._rows[parent] for parent in parents]
        sources = with_fewest_moves(sorted({row.slot for row in before}), lambda slot: slot)
        slot_of = {source: slot for slot, source in enumerate(sources)}
        lengths = [self._lengths[source] for source in sources]
        self._rows = []
        for row in before:
            slot = slot_of[row.slot]
            self._rows.append(_Row(slot, row.prompt_length, [*row.own_columns, lengths[slot]]))
            lengths[slot] += 1
        self._rearrange(sources, lengths)
        return self._step(
            tokens,
            [row.prompt_length + len(row.own_columns) for row in before],
            [row.slot for row in self._rows],
            [row.own_columns[-1] for row in self._rows],
            # Given a mask of four dimensions, the model builds none of its own.
            attention_mask=attention_bias(torch.ones(1, 1, 1, 1, dtype=torch.bool), self._network),
            attend=self._attention(),
        )

    def _attention(self) -> partial[torch.Tensor]:
        members: list[list[int]] = [[] for _ in self._lengths]
        seats = []
        for index, row in enumerate(self._rows):
            seats.append(len(members[row.slot]))
            members[row.slot].append(index)
        most = max(map(len, members))
        visible_SRT = torch.zeros(len(members), most, max(self._lengths), dtype=torch.bool)
        visible = visible_SRT.numpy()
        for row, seat in zip(self._rows, seats, strict=True):
            visible[row.slot, :, : row.prompt_length] = visible[row.slot, seat, row.own_columns] = (
                True
            )
        filled = [index for own in members for index in own + own[:1] * (most - len(own))]
        return partial(
            _attend_by_slot,
            self._tensor(filled).view(-1, most),
            self._tensor([row.slot for row in self._rows]),
            self._tensor(seats),
            attention_bias(visible_SRT, self._network),
        )


def _attend_by_slot(
    rows_SR: torch.Tensor,
    slots_B: torch.Tensor,
    seats_B: torch.Tensor,
    bias_SRT: torch.Tensor,
    query_BH1D: torch.Tensor,
    key_SKTD: torch.Tensor,
    value_SKTD: torch.Tensor,
    scale: float | None,
) -> torch.Tensor:
    """All the heads and rows that share a slot's keys are one run of queries."""
    slots, key_heads = key_SKTD.shape[:2]
    sharing = query_BH1D.shape[1] // key_heads
    query_SHRD = query_BH1D[:, :, 0][rows_SR].transpose(1, 2)
    query_SKQD = query_SHRD.reshape(slots, key_heads, -1, query_BH1D.shape[3])
    bias_S1QT = bias_SRT.repeat(1, sharing, 1)[:, None]
    output_SKQD = scaled_dot_product_attention(
        query_SKQD, key_SKTD, value_SKTD, bias_S1QT, scale=scale
    )
    output_SKGRD = output_SKQD.unflatten(2, (sharing, -1))
    output_BKGD: torch.Tensor = output_SKGRD[slots_B, :, :, seats_B]
    return output_BKGD.flatten(1, 2)[:, None]


@torch.inference_mode()
def takes_groups(network: Network) -> bool:
    """False for a model that works on its cache row by row, before it attends."""
    batch, prompt = GroupBatch(network), [5, 6, 7]
    alone = network(input_ids=torch.tensor([[*prompt, 9]], device=network.device), use_cache=False)
    try:
        batch.add([[4], prompt], Room(2, len(prompt) + 2))
        logits_BV = batch.advance([0, 1, 1], [8, 8, 9])
    except (RuntimeError, ValueError, TypeError, IndexError):
        return False
    return agree(logits_BV[2], alone.logits[0, -1], network.dtype)
