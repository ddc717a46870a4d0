"""Linear layers for the few rows of a decoding step on a CPU.

A product first copies the whole weight into a layout of its own, which for few rows costs as much
as the rest. oneDNN lets us keep that copy. MKL copies only the states if the factors are swapped.
"""

from collections.abc import Callable
from functools import partial

import torch

from rollmill.pipeline.models.loading import Network
from rollmill.pipeline.models.products import onednn_product, prefers_onednn, product

_MOST_PACKED_BYTES = 1 << 30
_MOST_ROWS = 128
_KERNEL_ROWS = 8

_Product = Callable[[torch.Tensor], torch.Tensor]


def use_narrow_products(network: Network) -> None:
    if network.device.type != "cpu" or network.dtype != torch.float32:
        return
    weight_bytes = 0
    for layer in network.modules():
        if type(layer) is not torch.nn.Linear:
            continue
        # None holds the layer itself, which would then outlive its engine until a collection.
        weight, bias = layer.weight, layer.bias
        weight_bytes += weight.nbytes
        own: _Product
        if prefers_onednn() and weight_bytes <= _MOST_PACKED_BYTES:
            own = _Packed(weight, bias)
        elif prefers_onednn() or not torch.backends.mkl.is_available():
            own = partial(product, right_OI=weight, bias_O=bias)
        else:
            own = partial(_swapped, weight, bias)
        layer.forward = partial(_on_rows, own)  # type: ignore[method-assign]


def _on_rows(multiply: _Product, states: torch.Tensor) -> torch.Tensor:
    output_NO = multiply(states.reshape(-1, states.shape[-1]))
    return output_NO.view(*states.shape[:-1], output_NO.shape[1])


class _Packed:
    """Packs again when the weight has changed, as it does when an adapter is merged."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        self._weight, self._bias, self._version = weight, bias, -1

    def __call__(self, states_NI: torch.Tensor) -> torch.Tensor:
        if self._version != self._weight._version:
            self._packed = torch.ops.mkldnn._reorder_linear_weight(self._weight, _MOST_ROWS)
            self._version = self._weight._version
        return onednn_product(states_NI, self._packed, self._bias)


def _swapped(
    weight: torch.Tensor, bias: torch.Tensor | None, states_NI: torch.Tensor
) -> torch.Tensor:
    if not 0 < (rows := len(states_NI)) <= _MOST_ROWS:
        return torch.nn.functional.linear(states_NI, weight, bias)
    if missing := _fast_count(rows) - rows:
        states_NI = torch.constant_pad_nd(states_NI, (0, 0, 0, missing))
    output_NO = torch.mm(weight, states_NI.T).T[:rows].contiguous()
    return output_NO if bias is None else output_NO.add_(bias)


def _fast_count(rows: int) -> int:
    """One row alone gets one thread, and rows beyond whole kernels cost as much as eight."""
    return 2 if rows <= 2 else 4 if rows <= 4 else rows + -rows % _KERNEL_ROWS
