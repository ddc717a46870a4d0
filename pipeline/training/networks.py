"""The networks of a training: the policy that learns, and the reference that it is held to."""

from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, get_peft_model
from safetensors import safe_open
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.hashing import stable_seed
from rollmill.pipeline.models.identity import PinnedModel
from rollmill.pipeline.models.loading import (
    Network,
    attach_adapter,
    choose_dtype,
    load_network,
    meta_network,
)
from rollmill.pipeline.models.lora_layers import default_layers
from rollmill.pipeline.models.policy import Policy
from rollmill.pipeline.models.products import use_onednn_in_training
from rollmill.pipeline.recipe.training import TrainSettings
from rollmill.pipeline.training import checkpoints
from rollmill.pipeline.training.fused_lora import fuse_lora_layers
from rollmill.pipeline.training.job import TrainingJob, refuse_unfit_start
from rollmill.pipeline.training.logprobs import Scorer
from rollmill.pipeline.training.team import Team

EVERY_LINEAR_LAYER = "all-linear"  # PEFT's word


def reference_scorer(job: TrainingJob, team: Team) -> Scorer:
    """The base model without any adapter, computing just as the policy does."""
    network, compute_in = _load(job.base, job, team)
    return Scorer(network.requires_grad_(False), compute_in)


def policy_scorer(job: TrainingJob, team: Team) -> tuple[Scorer, Any]:
    """With the model that saves the policy: PEFT's wrapper, or the network itself."""
    start, settings = job.start, job.settings
    refuse_unfit_start(start, settings)
    network, compute_in = _load(start.model_to_load(job.base), job, team)
    if start.adapter is not None:
        model = attach_adapter(network, start.adapter, trainable=True)
        if settings.weights == "all":
            model = network = model.merge_and_unload().requires_grad_(True)
    elif settings.weights == "all":
        model = network
    else:
        model = _with_new_adapter(network, _with_layers_begun(job, network), job.seed)
    # No dropout, or the ratio to the sampler's probabilities would be noise.
    model.eval()
    fuse_lora_layers(network)
    scorer = Scorer(network, compute_in)
    if settings.gradient_checkpointing:
        _recompute_layers(network)
    return scorer, model


def policy_outline(
    base: PinnedModel, start: Policy, settings: TrainSettings
) -> tuple[Network, torch.dtype]:
    """The network that a GPU would train, without weights, and the type that it computes in."""
    dtype = "bfloat16" if settings.dtype == "auto" else settings.dtype
    model = start.model_to_load(base)
    network = meta_network(model, "float32" if settings.weights == "all" else dtype)
    with torch.device("meta"):
        if settings.weights == "lora" and start.adapter:
            _with_adapter_like(network, start.adapter)
        elif settings.weights == "lora":
            _with_new_adapter(network, settings, seed=0)
    return network, getattr(torch, dtype)


def _with_adapter_like(network: Network, adapter: Path) -> None:
    try:
        config: Any = PeftConfig.from_pretrained(str(adapter))
        config.inference_mode, config.base_model_name_or_path = False, None
        config.init_lora_weights = True  # other ways read the base model's weights
        get_peft_model(network, config)
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"The policy {adapter} does not fit this model: {error}") from error


def _load(model: PinnedModel, job: TrainingJob, team: Team) -> tuple[Network, torch.dtype | None]:
    """Weights that learn are float32, as 16 bits would round a small update away."""
    dtype = choose_dtype(job.settings.dtype, team.device)
    if job.settings.weights == "all" and dtype != "float32":
        return load_network(model, str(team.loading_device), "float32"), getattr(torch, dtype)
    network = load_network(model, str(team.loading_device), dtype)
    if team.device.type == "cpu":
        use_onednn_in_training(network)
    return network, None


def _with_layers_begun(job: TrainingJob, network: Network) -> TrainSettings:
    """A checkpoint from when every linear layer was the default goes on with those."""
    if not job.settings.lora_layers and (checkpoint := checkpoints.newest(job.checkpoint_folder)):
        with safe_open(checkpoint.path / checkpoints.WEIGHTS_FILE, "pt") as saved:
            if len(saved.keys()) != 2 * len(default_layers(network)):
                return job.settings.model_copy(update={"lora_layers": [EVERY_LINEAR_LAYER]})
    return job.settings


def _with_new_adapter(network: Network, settings: TrainSettings, seed: int) -> Any:
    layers = settings.lora_layers or default_layers(network)
    config = LoraConfig(
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        target_modules=EVERY_LINEAR_LAYER if layers == [EVERY_LINEAR_LAYER] else layers,
        task_type="CAUSAL_LM",
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in network.modules()),
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(stable_seed(seed, "adapter"))
        try:
            return get_peft_model(network, config)
        except ValueError as error:
            raise InputError(f"Check train.lora_layers: {error}") from error


def _recompute_layers(network: Network) -> None:
    enable = getattr(network, "activation_checkpointing_enable", None)  # transformers renames it
    try:
        (enable or network.gradient_checkpointing_enable)({"use_reentrant": False})
    except ValueError as error:
        raise InputError(f"Set train.gradient_checkpointing to false: {error}") from error
    for module in network.modules():
        # Only the checkpointed layers themselves need to be told of training.
        module.training = isinstance(module, GradientCheckpointingLayer)
