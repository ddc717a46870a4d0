"""The learning rate of each update."""

import math
from typing import NamedTuple

from rollmill.pipeline.recipe.training import Optimisation


class Stretch(NamedTuple):
    """Where one training lies in a schedule that may span several."""

    updates_before: int = 0
    rounds_before: int = 0
    rounds: int = 1


def learning_rate(
    settings: Optimisation, step: int, total: int, stretch: Stretch | None = None
) -> float:
    updates_before, rounds_before, rounds = stretch or Stretch()
    rising = (updates_before + step + 1) / (settings.warmup_steps + 1)
    # Rounds differ in their number of updates, so each takes an equal part of the fall.
    warming = max(0, settings.warmup_steps - updates_before)
    left_of_round = min(1, (total - step) / max(1, total - warming))
    left = (rounds - rounds_before - 1 + left_of_round) / rounds
    falling = {"constant": 1, "linear": left, "cosine": (1 - math.cos(math.pi * left)) / 2}
    return settings.learning_rate * min(rising, falling[settings.schedule])
