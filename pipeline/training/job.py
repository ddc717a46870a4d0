"""A training's inputs, its learning rate schedule and its progress events. It needs no torch.

Jobs and events are sent between processes.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.models.identity import PinnedModel
from rollmill.pipeline.models.policy import Policy
from rollmill.pipeline.recipe.engine import EngineSettings
from rollmill.pipeline.recipe.training import OptimizerSettings, TrainSettings

if TYPE_CHECKING:  # so that an update can be computed where only torch's libraries are installed
    from rollmill.pipeline.models.chat_format import ChatFormat
    from rollmill.pipeline.store.sources import RolloutFile

StepMetrics = dict[str, float]


class SchedulePosition(NamedTuple):
    """Where one training lies in a schedule that may span several rounds."""

    updates_before: int = 0
    rounds_before: int = 0
    rounds: int = 1


def scheduled_share(
    settings: OptimizerSettings, step: int, total: int, position: SchedulePosition | None = None
) -> float:
    """Of the peak learning rate."""
    updates_before, rounds_before, rounds = position or SchedulePosition()
    warmup = (updates_before + step + 1) / (settings.warmup_steps + 1)
    # Rounds differ in their number of updates, so each takes an equal part of the decay.
    warmup_steps = max(0, settings.warmup_steps - updates_before)
    left_of_round = min(1, (total - step) / max(1, total - warmup_steps))
    left = (rounds - rounds_before - 1 + left_of_round) / rounds
    decay = {"constant": 1, "linear": left, "cosine": (1 - math.cos(math.pi * left)) / 2}
    return min(warmup, decay[settings.schedule])


@dataclass(frozen=True, kw_only=True)
class TrainingJob:
    files: Sequence["RolloutFile"]
    other_template: frozenset[str]
    """The names of the files that are not known to have been sampled with `chat`'s template."""
    base: PinnedModel
    chat: "ChatFormat"
    start: Policy
    settings: TrainSettings
    seed: int
    round: int
    max_tokens: int
    """The longest reply that sampling allowed, in one turn."""
    oldest_version: int | None
    """Tokens from older policies are left out. None where the rows' versions are another run's."""
    schedule_position: SchedulePosition
    policy_folder: Path
    checkpoint_folder: Path
    embedded_sampler: EngineSettings | None = None
    """Given if the rows were sampled by the embedded engine, on this machine."""

    @property
    def needs_reference(self) -> bool:
        settings = self.settings
        return settings.algo == "dpo" or (settings.is_policy_gradient and settings.kl_weight > 0)


@dataclass(frozen=True)
class TrainingEvent:
    phase: str
    """Empty for the updates themselves."""
    done: int
    total: int
    metrics: StepMetrics | None = None
    unit: str = "updates"
    checkpointed: bool = False
    warning: str | None = None


EventCallback = Callable[[TrainingEvent], None]


def refuse_unfit_start(start: Policy, settings: TrainSettings) -> None:
    if start.whole and settings.weights == "lora":
        raise InputError(
            "The policy to start from is a whole model, and an adapter belongs to the base model. "
            "Go on with --set train.weights=all, or give that policy's folder as --model."
        )
