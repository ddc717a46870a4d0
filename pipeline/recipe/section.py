"""The base of every part of a recipe."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

Share = Annotated[float, Field(ge=0, le=1)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )


class EnvSettings(Section):
    """An environment adds its own fields in a subclass."""

    name: str
    """Which environment makes and scores the tasks."""
