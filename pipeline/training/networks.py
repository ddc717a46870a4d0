"""Loads the policy to train and the reference model, or builds the policy without weights."""

from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, get_peft_model
from safetensors import safe_open
from transformers import Conv1D, GradientCheckpointingLayer

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.hashing import stable_seed
from rollmill.pipeline.models.fused_lora import fuse_lora
from rollmill.pipeline.models.identity import PinnedModel
from rollmill.pipeline.models.loading import (
    Network,
    attach_adapter,
    choose_dtype,
    load_network,
    meta_network,
)
from rollmill.pipeline.models.logprobs import LogprobModel
from rollmill.pipeline.models.lora_layers import default_layers
from rollmill.pipeline.models.policy import Policy
from rollmill.pipeline.recipe.training import TrainSettings
from rollmill.pipeline.training import checkpoints
from rollmill.pipeline.training.distributed import ProcessGroup
from rollmill.pipeline.training.job import TrainingJob, refuse_unfit_start

_ALL_LINEAR = "all-linear"  # PEFT's word


def load_reference(job: TrainingJob, processes: ProcessGroup) -> LogprobModel:
    """The base model without any adapter, computing just as the policy does."""
    network, autocast_dtype = _load(job.base, job, processes)
    return LogprobModel(network.requires_grad_(False), autocast_dtype)


def load_policy(job: TrainingJob, processes: ProcessGroup) -> tuple[LogprobModel, Any]:
    """Also returns the model that saves the policy: PEFT's wrapper, or the network itself."""
    start, settings = job.start, job.settings
    refuse_unfit_start(start, settings)
    network, autocast_dtype = _load(start.model_to_load(job.base), job, processes)
    if start.adapter is not None:
        model = attach_adapter(network, start.adapter, trainable=True)
        if settings.weights == "all":
            model = network = model.merge_and_unload().requires_grad_(True)
    elif settings.weights == "all":
        model = network
    else:
        model = _add_adapter(network, _settings_for_checkpoint(job, network), job.seed)
        fuse_lora(model)
    # No dropout, or the ratio to the sampler's probabilities would be noise.
    model.eval()
    logprob_model = LogprobModel(network, autocast_dtype)
    if settings.gradient_checkpointing:
        _enable_gradient_checkpointing(network)
    return logprob_model, model


def meta_policy(
    base: PinnedModel, start: Policy, settings: TrainSettings
) -> tuple[Network, torch.dtype]:
    """The network that a GPU would train, without weights, and the type that it computes in."""
    dtype = "bfloat16" if settings.dtype == "auto" else settings.dtype
    model = start.model_to_load(base)
    network = meta_network(model, "float32" if settings.weights == "all" else dtype)
    with torch.device("meta"):
        if settings.weights == "lora" and start.adapter:
            _add_adapter_like(network, start.adapter)
        elif settings.weights == "lora":
            _add_adapter(network, settings, seed=0)
    return network, getattr(torch, dtype)


def _add_adapter_like(network: Network, adapter: Path) -> None:
    try:
        config: Any = PeftConfig.from_pretrained(str(adapter))
        config.inference_mode, config.base_model_name_or_path = False, None
        config.init_lora_weights = True  # other ways read the base model's weights
        get_peft_model(network, config)
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"The policy {adapter} does not fit this model: {error}") from error


def _load(
    model: PinnedModel, job: TrainingJob, processes: ProcessGroup
) -> tuple[Network, torch.dtype | None]:
    """Returns the autocast type too. Trained weights are float32: 16 bits lose small updates."""
    dtype = choose_dtype(job.settings.dtype, processes.device)
    if job.settings.weights == "all" and dtype != "float32":
        return load_network(model, str(processes.loading_device), "float32"), getattr(torch, dtype)
    return load_network(model, str(processes.loading_device), dtype), None


def _settings_for_checkpoint(job: TrainingJob, network: Network) -> TrainSettings:
    """A checkpoint that adapts every linear layer resumes with those, whatever the default is."""
    if not job.settings.lora_layers and (checkpoint := checkpoints.latest(job.checkpoint_folder)):
        with safe_open(checkpoint.path / checkpoints.WEIGHTS_FILE, "pt") as saved:
            if len(saved.keys()) != 2 * len(default_layers(network)):
                return job.settings.model_copy(update={"lora_layers": [_ALL_LINEAR]})
    return job.settings


def _add_adapter(network: Network, settings: TrainSettings, seed: int) -> Any:
    layers = settings.lora_layers or default_layers(network)
    config = LoraConfig(
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        target_modules=_ALL_LINEAR if layers == [_ALL_LINEAR] else layers,
        task_type="CAUSAL_LM",
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in network.modules()),
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(stable_seed(seed, "adapter"))
        try:
            return get_peft_model(network, config)
        except ValueError as error:
            raise InputError(f"Check train.lora_layers: {error}") from error


def _enable_gradient_checkpointing(network: Network) -> None:
    enable = getattr(network, "activation_checkpointing_enable", None)  # transformers renames it
    try:
        (enable or network.gradient_checkpointing_enable)({"use_reentrant": False})
    except ValueError as error:
        raise InputError(f"Set train.gradient_checkpointing to false: {error}") from error
    for module in network.modules():
        # Only the checkpointed layers themselves need to be told of training.
        module.training = isinstance(module, GradientCheckpointingLayer)
