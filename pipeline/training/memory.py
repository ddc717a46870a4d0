"""The least memory that a training takes of each GPU, known before any weights are loaded.

Only tensors that must exist at one moment are counted, so a training that is refused could not run.
"""

from dataclasses import dataclass

import torch
from peft.tuners.lora import LoraLayer

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.models.gpus import Gpu, gib
from rollmill.pipeline.models.loading import Network, decoder_layers, is_quantised
from rollmill.pipeline.recipe.training import TrainSettings

_FLOAT32 = 4
# What a plan allows for, beyond the least: copies of weights, temporaries, and CUDA's contexts.
_STATE_MARGIN, _ACTIVATIONS_MARGIN, _CONTEXTS = 1.25, 1.5, 3 << 30


@dataclass(frozen=True)
class TrainingMemory:
    """Bytes. The reference model adds none, as it is freed before the policy is loaded."""

    weights: int
    gradients: int
    activations: int
    keeps_gradients: bool
    """Whether one pass's activations meet the gradients of the passes before it."""

    @property
    def optimizer(self) -> int:
        return 2 * self.gradients

    @property
    def state(self) -> int:
        return self.weights + self.gradients + self.optimizer

    @property
    def total(self) -> int:
        if self.keeps_gradients:
            return self.state + self.activations
        return max(self.state, self.weights + self.activations)


@dataclass(frozen=True)
class Workload:
    max_length: int
    """The tokens of the longest row."""
    rows: int = 1
    """How many of that length one process has in an update."""
    repeats: bool = False
    """Whether passes as long come after the first update too."""


def training_memory(
    network: Network, settings: TrainSettings, work: Workload, compute_dtype: torch.dtype
) -> TrainingMemory:
    """`network` is as the trainer would hold it, adapter included, and may be without weights."""
    shards = settings.process_count if settings.parallel == "fsdp" else 1
    # A vision tower gets no gradient from text.
    used = {*network.get_decoder().parameters(), *network.get_output_embeddings().parameters()}
    rows_per_pass = max(1, min(work.rows, settings.micro_batch_tokens // max(1, work.max_length)))
    return TrainingMemory(
        weights=sum(weight.nbytes for weight in network.parameters()) // shards,
        gradients=sum(weight.nbytes for weight in used if weight.requires_grad) // shards,
        activations=_activations(network, settings, rows_per_pass * work.max_length, compute_dtype),
        keeps_gradients=work.repeats and rows_per_pass < work.rows,
    )


def shards_needed(
    network: Network,
    settings: TrainSettings,
    work: Workload,
    compute_dtype: torch.dtype,
    memory: int,
    most: int,
) -> int:
    """The fewest GPUs of `memory` bytes that have room to spare, or else any room at all."""
    if is_quantised(network):
        return 1
    one = settings.model_copy(update={"parallel": "ddp"})
    whole = training_memory(network, one, work, compute_dtype)
    ample = _STATE_MARGIN * whole.state, _ACTIVATIONS_MARGIN * whole.activations + _CONTEXTS
    for state, rest in (ample, (whole.state, whole.activations)):
        for count in range(1, most + 1):
            if state / count + rest <= memory:
                return count
    return most


def refuse_too_large(
    network: Network,
    settings: TrainSettings,
    work: Workload,
    compute_dtype: torch.dtype,
    gpu: Gpu,
    *,
    share: float = 1,
    share_advice: str = "",
    length_setting: str | None = None,
) -> None:
    """`share` is the part of the GPU that the engines leave, and `share_advice` the advice."""

    def memory_with(**changes: object) -> TrainingMemory:
        return training_memory(network, settings.model_copy(update=changes), work, compute_dtype)

    available, needed = share * gpu.memory, memory_with()
    if is_quantised(network) or needed.total <= available:
        return
    remedies = []
    if needed.total <= gpu.memory:
        remedies += [share_advice, "give the trainer a GPU of its own with train.device"]
    if memory_with(gradient_checkpointing=True).total <= available:
        remedies.append("set train.gradient_checkpointing to true")
    if memory_with(micro_batch_tokens=1).total <= available:
        remedies.append("lower train.micro_batch_tokens")
    elif needed.state < available and length_setting:
        remedies.append(f"lower {length_setting}")
    if settings.weights == "all":
        remedies.append("set train.weights to lora")
    if settings.dtype == "float32":
        remedies.append("set train.dtype to bfloat16")
    if needed.activations < available:
        sharded = settings.parallel == "fsdp" and settings.devices
        how = "more GPUs in train.devices" if sharded else "train.devices and train.parallel=fsdp"
        remedies.append(f"spread it with {how}")
    beside = f", of which the engines leave it {gib(available)}" * (share < 1)
    raise InputError(
        f"Training needs at least {gib(needed.total)} of GPU {gpu.index} ({gpu.name}, "
        f"{gib(gpu.memory)}{beside}): {gib(needed.weights)} for weights, "
        f"{gib(needed.gradients + needed.optimizer)} for gradients and optimizer, and "
        f"{gib(needed.activations)} for a pass over rows of {work.max_length:,} tokens. "
        f"To make it fit, {'; '.join([*remedies, 'or choose a smaller policy.model'])}."
    )


def _activations(
    network: Network, settings: TrainSettings, tokens: int, compute_dtype: torch.dtype
) -> int:
    layers = decoder_layers(network)
    trainable = [layer for layer in layers if any(p.requires_grad for p in layer.parameters())]
    # Nothing before the first trainable weight is kept, and that may come late in its layer.
    kept = [_saved_activations(layer, tokens, compute_dtype) for layer in trainable[1:]]
    if not settings.gradient_checkpointing:
        return sum(kept)
    width: int = network.config.get_text_config().hidden_size
    return len(kept) * tokens * width * compute_dtype.itemsize + min(kept[-1:], default=0)


def _saved_activations(layer: torch.nn.Module, tokens: int, compute_dtype: torch.dtype) -> int:
    """Bytes. Each linear layer's output is saved, or a tensor as large that is made from it."""
    total, size = 0, compute_dtype.itemsize
    for name, module in layer.named_modules():
        if "experts." in name or "indexer" in name or "lora_" in name:  # not of every token
            continue
        if isinstance(module, torch.nn.Linear):
            total += tokens * module.out_features * size
            if module.weight.requires_grad and size < module.weight.itemsize:
                total += module.weight.numel() * size  # its copy in that type
        elif isinstance(module, LoraLayer) and module.lora_A and compute_dtype == torch.float16:
            total += tokens * (module.in_features or 0) * _FLOAT32  # PEFT's copy of its input
    return total
