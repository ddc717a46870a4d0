"""The steps of `rollmill curate`, in the order in which they run."""

from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from rollmill.pipeline.inputs.source import Source
from rollmill.pipeline.recipe.section import Section, Share


class CurateSettings(Section):
    where: list[str] = []
    """SQL conditions over `rollouts`. A row stays if all of them are true."""
    min_pass_rate: Share | None = None
    """Removes tasks whose pass rate, over all of one policy's samples, is below this."""
    max_pass_rate: Share | None = None
    """Removes those whose pass rate is above this."""
    overlap: list[Source] = []
    """Evaluation sets. Removes rows that share a run of words with one of their prompts."""
    overlap_words: int = Field(default=13, ge=4, le=100)
    """The length of that run."""
    cut_off: bool = False
    """Removes replies that reached the token limit."""
    max_reply_tokens: PositiveInt | None = None
    """Removes replies with more tokens."""
    max_reply_chars: PositiveInt | None = None
    """Removes replies with more characters."""
    looping: bool = False
    """Removes replies that mostly repeat themselves."""
    looping_share: float = Field(default=0.5, gt=0, lt=1)
    """How much of a reply may be repetition."""
    copied_groups: bool = False
    """Removes groups that have the prompt and all the replies of another."""
    exact_duplicates: bool = False
    """Removes rows that have the prompt and the reply of an earlier row, in any group."""
    near_duplicates: bool = False
    """Removes rows whose reply is nearly that of an earlier row."""
    similarity: float = Field(default=0.8, ge=0.3, le=1)
    """The Jaccard similarity from which two replies are near duplicates."""
    max_groups_per_task: PositiveInt | None = None
    """Leaves at most this many groups with one prompt."""
    max_per_task: PositiveInt | None = None
    """Leaves at most this many rollouts with one prompt."""
    balance: list[Literal["level", "env"]] = []
    """Leaves equally many groups of each level, each environment, or each pair of the two."""
    balance_ratio: float = Field(default=1.0, ge=1)
    """How many times the smallest one's groups each may have."""
    seed: int = 0
    """Decides between equals in the limits and the balance."""

    @field_validator("where", "overlap", "balance", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | dict) else [] if value is None else value

    @model_validator(mode="after")
    def _is_a_band(self) -> Self:
        if self.max_pass_rate is not None and (self.min_pass_rate or 0) > self.max_pass_rate:
            raise ValueError("min_pass_rate is above max_pass_rate, so no task could stay")
        return self
