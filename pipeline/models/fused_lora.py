"""A faster forward pass for PEFT's LoRA layers in a bfloat16 model.

PEFT copies each layer's input to the adapter's float32, and then scales, adds and rounds the whole
output in three more passes. Here the two small matrices are rounded instead, as vLLM rounds them,
and their product is added as it is computed. Trained weights and their gradients stay float32.
"""

from typing import Any

import torch
from peft.tuners.lora import Linear


def fuse_lora(network: torch.nn.Module) -> None:
    """float16 is left to PEFT, as small gradients would vanish in it."""
    for layer in network.modules():
        if type(layer) is Linear and _is_plain(layer):
            layer.__class__ = _FusedLinear
            if not any(weight.requires_grad for weight in layer.parameters()):
                layer.to(torch.bfloat16)  # once, and not for each sampled token


def _is_plain(layer: Any) -> bool:
    base = layer.base_layer
    return (
        type(base) is torch.nn.Linear
        and base.weight.dtype == torch.bfloat16
        and not layer.lora_variant
        and not any(layer.lora_bias.values())
    )


class _FusedLinear(Linear):
    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if self.training or self.merged or self.disable_adapters:  # the first may have dropout
            return super().forward(x, *args, **kwargs)
        rows = x.reshape(-1, x.shape[-1])
        result: torch.Tensor = self.base_layer(rows)
        for name in self.lora_A:
            factors: Any = self.lora_A[name], self.lora_B[name]
            down, up = (factor.weight.to(x.dtype) for factor in factors)
            result.addmm_(rows @ down.T, up.T, alpha=self.scaling[name])
        return result.view(*x.shape[:-1], result.shape[-1])
