"""Linear layers for the few rows of a decoding step on a CPU.

For `states @ weight.T`, MKL first copies the whole weight into a layout of its own, which for few
rows costs as much as the product. With the factors swapped, it copies only the states.
"""

from functools import partial

import torch

from rollmill.pipeline.models.loading import Network

_MOST_ROWS = 128
_KERNEL_ROWS = 8


def use_narrow_products(network: Network) -> None:
    if network.device.type != "cpu" or network.dtype != torch.float32:
        return
    for layer in network.modules() if torch.backends.mkl.is_available() else ():
        if type(layer) is torch.nn.Linear:
            # Not the layer itself, which would then outlive its engine until a collection.
            layer.forward = partial(_forward, layer.weight, layer.bias)  # type: ignore[method-assign]


def _forward(weight: torch.Tensor, bias: torch.Tensor | None, states: torch.Tensor) -> torch.Tensor:
    states_NI = states.reshape(-1, states.shape[-1])
    if not 0 < (rows := len(states_NI)) <= _MOST_ROWS:
        return torch.nn.functional.linear(states, weight, bias)
    if missing := _fast_count(rows) - rows:
        states_NI = torch.constant_pad_nd(states_NI, (0, 0, 0, missing))
    output_NO = torch.mm(weight, states_NI.T).T[:rows].contiguous()
    if bias is not None:
        output_NO += bias
    return output_NO.view(*states.shape[:-1], -1)


def _fast_count(rows: int) -> int:
    """One row alone gets one thread, and rows beyond whole kernels cost as much as eight."""
    return 2 if rows <= 2 else 4 if rows <= 4 else rows + -rows % _KERNEL_ROWS
