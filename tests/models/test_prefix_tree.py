"""The load-time test of whether a model takes prefix trees, under the rounding of a deep model."""

import pytest
import torch

from rollmill.pipeline.models.prefix_tree import enable_row_attention, supports_trees
from support.tiny_models import load_plain


def with_error(network, size):
    """Two passes then differ by about this share of their logits."""
    noise = torch.Generator().manual_seed(0)

    def add(_, __, logits):
        return logits * (1 + size / 2**0.5 * torch.randn(logits.shape, generator=noise))

    network.get_output_embeddings().register_forward_hook(add)
    return network


@pytest.mark.parametrize(
    ("dtype", "error", "takes_trees"),
    [(torch.bfloat16, 0.07, True), (torch.bfloat16, 0.2, False), (torch.float32, 0.01, False)],
)
def test_rounding_does_not_switch_trees_off(tiny_model, dtype, error, takes_trees):
    network = with_error(load_plain(tiny_model()).to(dtype), error)
    assert supports_trees(network) == enable_row_attention(network) == takes_trees


@pytest.mark.parametrize("ignored", ["attention_mask", "position_ids"])
def test_a_small_fault_is_not_taken_for_rounding(tiny_model, ignored):
    network = load_plain(tiny_model()).bfloat16()
    for layer in network.model.layers:  # so that the fault alone would pass for a deep model's
        layer.self_attn.o_proj.weight.data *= 0.001
    network.register_forward_pre_hook(
        lambda _, given, named: (given, named | {ignored: None}), with_kwargs=True
    )
    assert not supports_trees(with_error(network, 0.07))
