"""The recipe fields of the trainer."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from rollmill.pipeline.recipe.engine import Dtype
from rollmill.pipeline.recipe.section import Section, Share


class Optimisation(Section):
    learning_rate: PositiveFloat = 1e-5
    """AdamW's highest rate."""
    schedule: Literal["constant", "linear"] = "constant"
    """`linear` falls towards 0 over the updates that make one policy."""
    warmup_steps: NonNegativeInt = 0
    """Updates over which the rate rises from 0 at the start."""
    batch_size: PositiveInt = 256
    """Rollouts in one update. GRPO rounds it up to whole groups."""
    epochs: PositiveInt = 1
    """Passes over the rows."""


class WarmStartSettings(Optimisation):
    """SFT on the environment's own worked answers, as round 0 of `rollmill run`."""

    demonstrations: NonNegativeInt = 0
    """How many worked answers. 0: no warm start."""


class TrainSettings(Optimisation):
    algo: Literal["grpo", "sft"] = "grpo"
    """`grpo` or `sft`."""
    lora_rank: PositiveInt = 16
    """Of a new adapter. An adapter that is trained further keeps its own rank and layers."""
    lora_alpha: PositiveInt = 32
    """LoRA's scale is this over the rank."""
    lora_layers: list[str] | None = None
    """Names of the modules to adapt. Default: every linear layer but the output."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's."""
    max_grad_norm: PositiveFloat = 1.0
    """Gradients are clipped to this norm."""
    clip_low: Share = 0.2
    """GRPO: the ratio is clipped at 1 minus this."""
    clip_high: NonNegativeFloat = 0.2
    """GRPO: the ratio is clipped at 1 plus this."""
    weight_cap: float = Field(default=5.0, gt=1)
    """GRPO: a token whose importance weight is above this adds no gradient."""
    scale_advantages: bool = True
    """GRPO: divide advantages by the group's standard deviation."""
    assume_on_policy: bool = False
    """GRPO: accept rows without usable log-probabilities, and give every token the weight 1."""
    micro_batch_tokens: PositiveInt = 4096
    """Tokens in one forward pass. It changes memory and speed, never the update."""
    gradient_checkpointing: bool = False
    """Recompute activations in the backward pass, to save memory."""
    device: str = "auto"
    """`cpu`, `mps`, `cuda`, `cuda:1`, or the best there is."""
    dtype: Dtype = "auto"
    """The frozen weights' type. `auto` is bfloat16 on CUDA and float32 elsewhere."""
