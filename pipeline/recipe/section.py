"""The base of every part of a recipe."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, model_validator

Share = Annotated[float, Field(ge=0, le=1)]


class RecipeSection(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )


class RewardTerm(RecipeSection):
    function: str
    """`FILE.py:NAME` or `package.module:NAME`."""
    weight: float = 1.0
    full_mark: PositiveFloat | None = None
    """In `env.rewards`, the value for a right answer. Default: the one value from 1 up it gives."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"function": value} if isinstance(value, str) else value


class EnvSettings(RecipeSection):
    """An environment adds its own fields in a subclass."""

    name: str
    """Which environment makes and scores the tasks."""
    shaping: list[RewardTerm] = []
    """Functions whose weighted values are added to the reward. They never change the score."""
    score_timeout_s: PositiveFloat = 60
    """How long the user's own code may take to score one reply."""


Section = RecipeSection  # forwarded
