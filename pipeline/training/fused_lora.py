"""LoRA layers that add their part in place, where PEFT makes three more tensors of that size."""

from functools import partial
from typing import Any

import torch
from peft.tuners import lora

from rollmill.pipeline.models.loading import Network
from rollmill.pipeline.models.products import product

_ADAPTER = "default"


def fuse_lora_layers(network: Network) -> None:
    """Those of plain LoRA in one type. Dropout is skipped, as the trainer has it off."""
    for layer in network.modules():
        if type(layer) is lora.Linear and _is_plain(layer):
            layer.forward = partial(_forward, layer)  # type: ignore[method-assign]


def _is_plain(layer: Any) -> bool:
    base, up = layer.base_layer, layer.lora_B[_ADAPTER]
    return (
        type(base) is torch.nn.Linear
        and not any(parameter.requires_grad for parameter in base.parameters())
        and not layer.lora_variant
        and up.bias is None
        and up.weight.dtype == base.weight.dtype
    )


def _forward(layer: Any, states: torch.Tensor) -> torch.Tensor:
    base, down, up = layer.base_layer, layer.lora_A[_ADAPTER], layer.lora_B[_ADAPTER]
    apply: Any = _LoraLinear.apply
    states_NI = states.reshape(-1, states.shape[-1])
    output_NO: torch.Tensor = apply(
        states_NI, down.weight, up.weight, base.weight, base.bias, layer.scaling[_ADAPTER]
    )
    return output_NO.view(*states.shape[:-1], base.out_features)


class _LoraLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        states_NI: torch.Tensor,
        down_RI: torch.Tensor,
        up_OR: torch.Tensor,
        weight_OI: torch.Tensor,
        bias_O: torch.Tensor | None,
        scale: float,
    ) -> torch.Tensor:
        low_NR = product(states_NI, down_RI).mul_(scale)
        ctx.scale = scale
        ctx.save_for_backward(states_NI, low_NR, down_RI, up_OR, weight_OI)
        return product(states_NI, weight_OI, bias_O).addmm_(low_NR, up_OR.T)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        states_NI, low_NR, down_RI, up_OR, weight_OI = ctx.saved_tensors
        [pull_NO] = gradients
        pull_NR, pull_NI = product(pull_NO, up_OR.T).mul_(ctx.scale), None
        if ctx.needs_input_grad[0]:
            pull_NI = product(pull_NO, weight_OI.T).addmm_(pull_NR, down_RI)
        return pull_NI, pull_NR.T @ states_NI, (low_NR.T @ pull_NO).T, None, None, None
