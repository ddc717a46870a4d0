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
    """Multiplies the function's value."""
    full_mark: PositiveFloat | None = None
    """In `env.rewards`, the value for a correct answer. Default: the one value of 1 or more that
    the function returns."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"function": value} if isinstance(value, str) else value


class EnvSettings(RecipeSection):
    """An environment adds its own fields in a subclass."""

    name: str
    """A built-in environment, `FILE.py`, `FILE.py:CLASS`, `package.module:CLASS` or an entry
    point."""
    shaping: list[RewardTerm] = []
    """Reward functions whose weighted values are added to the reward. They never change the
    score."""
    score_timeout_s: PositiveFloat = 60
    """How long your own code may take to score one completion."""
