"""What a training is asked to do, and what it says on the way. Both cross process borders."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.models.chat_format import ChatFormat
from rollmill.pipeline.models.identity import PinnedModel
from rollmill.pipeline.models.policy import Policy
from rollmill.pipeline.recipe.training import TrainSettings
from rollmill.pipeline.store.sources import RolloutFile
from rollmill.pipeline.training.cache import TrainerCache
from rollmill.pipeline.training.schedule import Stretch

Measurements = dict[str, float]


@dataclass(frozen=True, kw_only=True)
class TrainingJob:
    files: Sequence[RolloutFile]
    base: PinnedModel
    chat: ChatFormat
    start: Policy
    settings: TrainSettings
    seed: int
    round: int
    max_tokens: int
    """The longest reply that sampling allowed."""
    oldest_version: int | None
    """Rows from older policies are left out. None where the rows' versions are another run's."""
    stretch: Stretch
    policy_folder: Path
    checkpoint_folder: Path
    shelf: TrainerCache | None = None
    """Given only if the learner may stay in memory after the training."""


@dataclass(frozen=True)
class TrainingEvent:
    phase: str
    """Empty for the updates themselves."""
    done: int
    total: int
    measurements: Measurements | None = None
    unit: str = "updates"
    checkpointed: bool = False
    warning: str | None = None


Reporter = Callable[[TrainingEvent], None]


def refuse_unfit_start(start: Policy, settings: TrainSettings) -> None:
    if start.whole and settings.weights == "lora":
        raise InputError(
            "The policy to start from is a whole model, and an adapter belongs to the base model. "
            "Go on with --set train.weights=all, or give that policy's folder as --model."
        )
