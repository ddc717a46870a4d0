"""Loads a model onto a device, or builds it without weights, and frees its memory."""

import ctypes
import gc
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, GradientCheckpointingLayer
from transformers.utils import logging as transformers_logging

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.models.devices import choose_device
from rollmill.pipeline.models.fused_lora import fuse_lora
from rollmill.pipeline.models.identity import PinnedModel

Network = Any  # a transformers causal language model, of any architecture


def choose_dtype(name: str, device: torch.device) -> str:
    if name != "auto":
        return name
    return "bfloat16" if device.type == "cuda" and torch.cuda.is_bf16_supported() else "float32"


def load_network(model: PinnedModel, device_name: str, dtype_name: str) -> Network:
    device = choose_device(device_name)
    dtype_name = choose_dtype(dtype_name, device)
    if device.type == "cuda":
        # cuDNN's attention makes a plan for each new shape, as nearly every pass of ours is. The
        # switch is the whole process's, so a thread could not safely turn it back after a pass.
        torch.backends.cuda.enable_cudnn_sdp(False)
    transformers_logging.disable_progress_bar()
    try:
        network: Network = AutoModelForCausalLM.from_pretrained(
            model.name, **model.loading_options, dtype=getattr(torch, dtype_name)
        )
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load the model {model.name}: {error}") from error
    return network.to(device).eval()


def meta_network(model: PinnedModel, dtype_name: str = "float32") -> Network:
    """The modules and shapes that `load_network` would give. Only the config is read."""
    try:
        config = AutoConfig.from_pretrained(model.name, **model.loading_options)
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(
                config, dtype=getattr(torch, dtype_name), trust_remote_code=False
            )
    except (OSError, ValueError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]  # the rest lists every architecture
        raise InputError(f"Cannot load the model {model.name}: {cause}") from error


def is_quantised(network: Network) -> bool:
    configs = network.config, network.config.get_text_config()
    return any(getattr(config, "quantization_config", None) for config in configs)


def decoder_layers(network: Network) -> list[torch.nn.Module]:
    """Of the language model, so without those of a vision tower."""
    modules = network.get_decoder().modules()
    return [module for module in modules if isinstance(module, GradientCheckpointingLayer)]


def attach_adapter(network: Network, adapter: Path, *, trainable: bool) -> PeftModel:
    try:
        model = PeftModel.from_pretrained(network, adapter, is_trainable=trainable)
    except Exception as error:  # PEFT, safetensors and torch each have their own kinds
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"The policy {adapter} does not fit this model: {cause}") from error
    fuse_lora(model)
    return model


def context_length(network: Network) -> int | None:
    return _context_length(network.config)


def declared_context_length(model: PinnedModel) -> int | None:
    """Without loading the weights."""
    return _context_length(_declared_config(model))


def declared_hidden_size(model: PinnedModel) -> int:
    return int(_declared_config(model).get_text_config().hidden_size)


def _declared_config(model: PinnedModel) -> Any:
    try:
        return AutoConfig.from_pretrained(model.name, **model.loading_options)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load the model {model.name}: {error}") from error


def _context_length(config: Any) -> int | None:
    length: int | None = getattr(config.get_text_config(), "max_position_embeddings", None)
    return length


def release_memory() -> None:
    """Hands freed memory back, for a sampler that shares the GPU or the machine."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc keeps freed activations
        trim(0)
    release_gpu_cache()


def release_gpu_cache() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
