"""The shaped reward. It changes what the trainer maximises, never the verdict."""

import re
from typing import Self

from pydantic import Field, NonNegativeFloat, model_validator

from rollmill.pipeline.recipe.section import RecipeSection
from rollmill.pipeline.scoring.verdict import Reply

_THINK_OPENS = re.compile(r"\s*<think>", re.IGNORECASE)
_THINK_CLOSES = re.compile(r"</think>", re.IGNORECASE)


class RewardSettings(RecipeSection):
    right: float = 1.0
    """For a right answer."""
    wrong: float = -0.5
    """For a wrong or missing answer, or a reply that was cut off."""
    thinking: float = 0.2
    """Added for a closed think block that is not empty."""
    box: float = 0.2
    """Added for a box after the thinking."""
    length_penalty: NonNegativeFloat = 1.0
    """Taken from a right answer that reaches the token limit."""
    length_penalty_from: float = Field(default=0.6, ge=0, lt=1)
    """The share of the token limit from which that penalty grows, in a straight line from 0."""

    @model_validator(mode="after")
    def _right_beats_wrong(self) -> Self:
        if self.right - self.length_penalty <= self.wrong:
            raise ValueError(
                "right minus length_penalty must be above wrong, or a long right answer would "
                "earn no more than a wrong one"
            )
        return self


def reward_parts(
    settings: RewardSettings, reply: Reply, *, correct: bool, boxed: bool
) -> dict[str, float]:
    start = settings.length_penalty_from
    overrun = min(1.0, (reply.share_of_limit - start) / (1 - start))
    return {
        "answer": settings.right if correct else settings.wrong,
        "thinking": settings.thinking if _has_thought(reply.text) else 0.0,
        "box": settings.box if boxed else 0.0,
        "length": -settings.length_penalty * overrun if correct and overrun > 0 else 0.0,
    }


def _has_thought(text: str) -> bool:
    opens, closes = _THINK_OPENS.match(text), _THINK_CLOSES.search(text)
    return bool(opens and closes and text[opens.end() : closes.start()].strip())
