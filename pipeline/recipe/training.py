"""The recipe fields of the trainer."""

import re
from typing import Literal, NamedTuple, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from rollmill.pipeline.recipe.engine import Dtype
from rollmill.pipeline.recipe.section import RecipeSection, Share

Algo = Literal["grpo", "dpo", "sft", "distill"]
LossMean = Literal["token", "sequence", "constant"]
Loss = Literal["ppo", "cispo", "gspo"]


class LossOptions(NamedTuple):
    """The fields whose defaults depend on `loss`."""

    clip_low: float
    clip_high: float
    loss_mean: LossMean


LOSS_DEFAULTS: dict[Loss, LossOptions] = {
    "ppo": LossOptions(0.2, 0.2, "token"),
    "cispo": LossOptions(1.0, 4.0, "token"),
    "gspo": LossOptions(3e-4, 4e-4, "sequence"),
}

# Chosen on SmolLM2-135M. A step of Adam changes a wider model more, so that gets a lower rate.
_LORA_RATE, _WIDTH_OF_LORA_RATE = 2e-4, 576

# These decide where and how safely an update is computed, never what it is.
EXECUTION_FIELDS = (
    *("micro_batch_tokens", "gradient_checkpointing", "device", "devices", "nodes"),
    *("parallel", "checkpoint_every_s", "keep_checkpoints", "keep_policies"),
)


class OptimizerSettings(RecipeSection):
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """`constant`, or a `linear` or `cosine` decay towards 0."""
    warmup_steps: NonNegativeInt = 0
    """Updates over which the rate rises from 0 at the start."""
    epochs: PositiveInt = 1
    """Passes over the rows."""


class WarmStartSettings(OptimizerSettings):
    """SFT on the environment's own worked answers, as round 0 of `rollmill run`."""

    demonstrations: NonNegativeInt = 0
    """How many worked answers. 0: no warm start."""
    learning_rate: PositiveFloat = 1e-5
    """The peak rate of AdamW."""
    batch_size: PositiveInt = 256
    """Worked answers per update."""


class TrainSettings(OptimizerSettings):
    enabled: bool = True
    """If false (`--no-train`), `run` only samples and scores."""
    algo: Algo = "grpo"
    """The algorithm. `distill` learns from a `teacher`, and takes GRPO's settings."""
    learning_rate: PositiveFloat | None = None
    """The peak rate of AdamW, whose betas are 0.9 and 0.99. Default: 1e-5 for SFT and DPO. For
    GRPO and distillation it [goes by the model's width](training.md#defaults)."""
    batch_size: PositiveInt | None = None
    """Rollouts per update, over all processes. GRPO rounds it up to whole groups, and DPO to whole
    pairs. Default: 256 for SFT and DPO, and 64 for GRPO and distillation."""
    schedule_over: Literal["round", "run"] = "round"
    """In `run`, whether warm-up and decay restart each `round`, or span the `run`."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay."""
    max_grad_norm: PositiveFloat = 1.0
    """Gradients are clipped to this norm."""

    weights: Literal["lora", "all"] = "lora"
    """Train a `lora` adapter, or `all` weights."""
    lora_rank: PositiveInt = 16
    """The rank of a new adapter. An existing one keeps its own rank and layers."""
    lora_alpha: PositiveInt = 32
    """LoRA's scale is this over the rank."""
    lora_layers: list[str] | None = None
    """The target modules, or `[all-linear]` for PEFT's choice. Default: the linear layers that vLLM
    applies adapters to."""

    loss: Loss = "ppo"
    """GRPO: `ppo` clips each token's ratio, and `gspo` each completion's. `cispo` clips the ratio
    as a weight, so that no token loses its gradient."""
    decoupled: bool = True
    """GRPO: if false, the ratio is to the sampler's probabilities, as in plain PPO."""
    clip_low: Share | None = None
    """GRPO: the ratio is clipped at 1 minus this. Default: 0.2 for `ppo`, 1 for `cispo`, 0.0003 for
    `gspo`."""
    clip_high: NonNegativeFloat | None = None
    """GRPO: the ratio is clipped at 1 plus this. Default: 0.2 for `ppo`, 4 for `cispo`, 0.0004 for
    `gspo`."""
    weight_cap: float = Field(default=5.0, gt=1)
    """GRPO: a token whose importance weight is above this adds no gradient."""
    loss_mean: LossMean | None = None
    """GRPO: the mean over every `token` of an update; within each `sequence` first; or the sum over
    completions times a `constant` length. Default: `token`, but `sequence` for `gspo`."""
    constant_length: PositiveInt | None = None
    """GRPO: the length of the `constant` mean. Default: `sampling.max_tokens`."""
    scale_advantages: bool = True
    """GRPO: divide advantages by the group's standard deviation."""
    kl_weight: NonNegativeFloat = 0.0
    """GRPO: the weight of the KL divergence from the base model. Above 0, it costs one more forward
    pass."""
    mask_cut_off: bool = False
    """GRPO: a completion or an episode that a token limit ended adds no gradient. It still counts
    in advantages, and in the `sequence` and `constant` means."""
    assume_on_policy: bool = False
    """GRPO: accept rows without usable log-probabilities, and give every token the weight 1."""

    reward_weight: NonNegativeFloat = 0.0
    """Distillation: the weight of GRPO's advantage, which is added to each token's own."""

    beta: PositiveFloat = 0.1
    """DPO: how closely the policy is held to the base model."""
    min_margin: NonNegativeFloat = 0.0
    """DPO: the least difference between a pair's scores. Equal scores never make a pair."""
    pairs_per_task: PositiveInt = 1
    """DPO: the most pairs with one prompt, or of episodes of one task, over all the runs. The
    widest margins are taken."""

    micro_batch_tokens: PositiveInt = 4096
    """Tokens per forward pass; a longer row goes alone. It changes memory and speed, and the update
    only by rounding."""
    gradient_checkpointing: bool = False
    """Recompute activations in the backward pass, to save memory."""
    device: str = "auto"
    """`cpu`, `mps`, `cuda`, `cuda:1`, or `auto`: as the [plan](gpu.md#the-plan) says, which may be
    several GPUs."""
    devices: list[str] = []
    """In place of `device`, one process per entry: `[0, 1]` is two GPUs, and `[cpu, cpu]` two CPU
    processes."""
    nodes: PositiveInt | None = None
    """With `--ray`: the [machines that train together](gpu.md#train-on-several-machines), each with
    as many processes as `devices` has, or else with all its GPUs. Default: in `train`, all that
    have GPUs; `run` trains where you start it."""
    parallel: Literal["auto", "ddp", "fsdp"] = "auto"
    """With several processes: `ddp` copies the model, and `fsdp` shards weights, gradients and
    optimizer. `auto` is `fsdp` where one GPU is too small."""
    dtype: Dtype = "auto"
    """The type that the model computes in. `auto` is bfloat16 on CUDA and float32 elsewhere.
    Trained weights are float32, so `weights: all` needs 16 bytes per parameter."""

    checkpoint_every_s: NonNegativeFloat = 600
    """Seconds between checkpoints. 0: after every update."""
    keep_checkpoints: PositiveInt = 2
    """How many to keep. All are removed once the policy is saved."""
    keep_policies: PositiveInt | None = None
    """`run` keeps the weights of this many policies, of the best one by held-out score, and of any
    that are still sampled. Default: all."""

    @field_validator("devices")
    @classmethod
    def _are_of_one_kind(cls, devices: list[str]) -> list[str]:
        named = [f"cuda:{name}" if name.isdecimal() else name for name in devices]
        gpus = {name for name in named if re.fullmatch("cuda:[0-9]+", name)}
        if len(gpus) < len(named) and set(named) != {"cpu"}:
            raise ValueError("list different GPUs, such as [0, 1], or only cpu")
        return named

    @model_validator(mode="after")
    def _keeps_small_gradients(self) -> Self:
        if self.weights == "all" and self.dtype == "float16":
            raise ValueError("float16 would lose small gradients: use bfloat16 or float32")
        return self

    @property
    def is_policy_gradient(self) -> bool:
        """It trains on the sampled tokens, by their advantages."""
        return self.algo in ("grpo", "distill")

    def peak_rate(self, hidden_size: int) -> float:
        if self.learning_rate or not self.is_policy_gradient:
            return self.learning_rate or 1e-5
        rate = _LORA_RATE * min(1, _WIDTH_OF_LORA_RATE / hidden_size)
        return rate if self.weights == "lora" else rate / 20

    @property
    def rollouts_per_update(self) -> int:
        return self.batch_size or (64 if self.is_policy_gradient else 256)

    @property
    def algo_name(self) -> str:
        return "Distillation" if self.algo == "distill" else self.algo.upper()

    @property
    def loss_options(self) -> LossOptions:
        given = self.model_dump(include=set(LossOptions._fields), exclude_none=True)
        return LOSS_DEFAULTS[self.loss]._replace(**given)

    @property
    def all_devices(self) -> list[str]:
        return self.devices or [self.device]

    @property
    def process_count(self) -> int:
        return len(self.all_devices) * (self.nodes or 1)
