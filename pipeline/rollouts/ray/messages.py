"""What the driver tells a worker when it starts, and the work that it then gives it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rollmill.pipeline.engines.base import Engine, Launch
from rollmill.pipeline.models.policy import Policy
from rollmill.pipeline.recipe.files import Tree
from rollmill.pipeline.rollouts.ray.demand import Roles
from rollmill.pipeline.rollouts.ray.parcels import Parcel

Message = tuple[Any, ...]
"""A verb and its arguments. Each direction keeps its order."""


@dataclass(frozen=True)
class Setup:
    version: str
    run_id: str
    recipe: Tree
    """Plain data, as its classes may be in the user's files."""
    user_files: Parcel


@dataclass(frozen=True)
class Models:
    """What a worker's engines must be ready to sample from."""

    roles: Roles
    identities: Mapping[str, tuple[str | None, ...]]
    plans: Mapping[str, Launch]
    """Of the roles that the run has asked for so far."""
    policies: Mapping[str, Policy]
    weights: Parcel | None = None
    """The policy's, where the worker runs the model itself."""


def identity_of(engine: Engine) -> tuple[str | None, ...]:
    return engine.revision, engine.tokenizer_hash, engine.template_hash
