"""The base of every part of a recipe."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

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
    """How long your own code may take to score one completion, or for one `step`."""
    tools: list[str] = []
    """Tools that the model may call: `python`, `FILE.py:NAME` or `package.module:NAME`."""
    max_turns: PositiveInt = 10
    """The most replies of the model in an episode."""
    max_tool_calls: PositiveInt | None = None
    """An episode ends when the model asks for more tool calls than this."""
    max_sampled_tokens: PositiveInt | None = None
    """The most tokens in all of an episode's replies."""
    max_episode_tokens: PositiveInt | None = None
    """The most tokens in an episode, with its prompt and its tools' results. Default: the model's
    context."""
    episode_timeout_s: PositiveFloat | None = None
    """An episode ends once its tools and steps have taken this long in all. Waiting for the model
    does not count."""
    tool_timeout_s: PositiveFloat = 30
    """A tool call that takes longer is stopped, and the model is told."""
    max_tool_result_chars: int = Field(default=4000, ge=100)
    """A longer result loses its middle, and says so."""
