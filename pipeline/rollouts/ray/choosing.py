"""Decides whether a run uses Ray, which is imported only if it does."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe.cluster import OFF
from rollmill.pipeline.recipe.fields import Recipe

if TYPE_CHECKING:
    from rollmill.pipeline.rollouts.ray.cluster import Cluster


def cluster_for(recipe: Recipe, trainer_devices: Sequence[str]) -> "Cluster | None":
    if recipe.ray is None or recipe.ray.address == OFF:
        return None
    if find_spec("ray") is None:
        raise InputError(
            "Ray is not installed here. Install the extra (pip install '.[ray]') on every node, "
            "or stay on this machine with --ray off."
        )
    from rollmill.pipeline.rollouts.ray.cluster import Cluster

    return Cluster(recipe, trainer_devices)
