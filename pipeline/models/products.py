"""Matrix products, by oneDNN where it beats MKL.

torch gives float32 products to MKL, which leaves AVX-512 unused on AMD's processors. The choice is
made by rule and not by timing, so that a resumed training rounds as the first part did.
"""

from functools import cache, partial
from typing import Any

import torch

from rollmill.pipeline.models.loading import Network

# Smaller ones don't repay oneDNN's call. Few rows cost as much as 32, as the weight must be read.
_LEAST_MULTIPLICATIONS, _LEAST_ROWS = 1 << 21, 32


@cache
def prefers_onednn() -> bool:
    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    is_amd = str(torch.cpu.get_capabilities().get("cpu_name")).startswith("AMD")
    return is_wide and is_amd and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def product(
    left_NI: torch.Tensor, right_OI: torch.Tensor, bias_O: torch.Tensor | None = None
) -> torch.Tensor:
    """`left @ right.T + bias`, with no gradient."""
    is_large = max(len(left_NI), _LEAST_ROWS) * right_OI.numel() >= _LEAST_MULTIPLICATIONS
    if is_large and left_NI.is_cpu and left_NI.dtype == torch.float32 and prefers_onednn():
        return onednn_product(left_NI, right_OI, bias_O)
    return torch.nn.functional.linear(left_NI, right_OI, bias_O)


def onednn_product(
    left_NI: torch.Tensor, right_OI: torch.Tensor, bias_O: torch.Tensor | None
) -> torch.Tensor:
    multiply: Any = torch.ops.mkldnn._linear_pointwise.default
    output_NO: torch.Tensor = multiply(left_NI, right_OI, bias_O, "none", [], "")
    return output_NO


def use_onednn_in_training(network: Network) -> None:
    """For a network that computes on a CPU, without autocast."""
    for layer in network.modules() if network.dtype == torch.float32 and prefers_onednn() else ():
        if type(layer) is torch.nn.Linear:
            layer.forward = partial(_forward, layer)  # type: ignore[method-assign]


def _forward(layer: torch.nn.Linear, states: torch.Tensor) -> torch.Tensor:
    apply: Any = _Linear.apply
    output_NO: torch.Tensor = apply(states.reshape(-1, layer.in_features), layer.weight, layer.bias)
    return output_NO.view(*states.shape[:-1], layer.out_features)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, states_NI: torch.Tensor, weight_OI: torch.Tensor, bias_O: torch.Tensor | None
    ) -> torch.Tensor:
        ctx.save_for_backward(states_NI if weight_OI.requires_grad else None, weight_OI)
        return product(states_NI, weight_OI, bias_O)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (states_NI, weight_OI), [pull_NO] = ctx.saved_tensors, gradients
        of_states, of_weight, of_bias = ctx.needs_input_grad
        return (
            product(pull_NO, weight_OI.T) if of_states else None,
            product(pull_NO.T, states_NI.T) if of_weight else None,
            pull_NO.sum(0) if of_bias else None,
        )
