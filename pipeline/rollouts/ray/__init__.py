"""Sampling and scoring on a Ray cluster. The run folder stays with the driver.

On the driver: `executor`, its `pool` of workers, and a `session` with each. On a node: `worker`.
Between them: `messages`. Ray is imported only by a run that uses it.
"""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe.schema import OFF, Recipe

if TYPE_CHECKING:
    from rollmill.pipeline.rollouts.ray.executor import RayExecutor


def ray_executor_for(recipe: Recipe, trainer_devices: Sequence[str]) -> "RayExecutor | None":
    if recipe.ray is None or recipe.ray.address == OFF:
        return None
    if find_spec("ray") is None:
        raise InputError(
            "Ray is not installed here. Install the extra (pip install '.[ray]') on every node, "
            "or stay on this machine with --ray off."
        )
    from rollmill.pipeline.rollouts.ray.executor import RayExecutor

    return RayExecutor(recipe, trainer_devices)
