"""What one line of either kind of file becomes, and the checks that both need."""

import math
from dataclasses import dataclass, field
from typing import Any

from rollmill.pipeline import limits
from rollmill.pipeline.inputs.rows import BadRowError

_SMALL_FIELD_CHARS = 512


@dataclass(frozen=True)
class Line:
    """One group."""

    env: str
    rollouts: list[dict[str, Any]]
    """Columns of `rollouts`, with `metadata` not yet as JSON text."""
    payload: dict[str, Any] = field(default_factory=dict)
    pass_rate: float | None = None
    """Where the file states one that the rollouts do not show."""

    def __post_init__(self) -> None:
        for place, rollout in enumerate(self.rollouts):
            if fault := limits.reply_fault(rollout["completion"] or ""):
                raise BadRowError(f"in rollout {place}, {fault}")


def number(value: Any, name: str) -> float:
    if isinstance(value, int | float) and abs(value) < 1e300 and math.isfinite(value):
        return float(value)
    raise BadRowError(
        f"{name} is {'missing or NaN' if value is None else f'{value!r:.40}'}, not a finite number"
    )


def is_small(value: Any) -> bool:
    is_long_list = isinstance(value, list) and len(value) > _SMALL_FIELD_CHARS
    return not is_long_list and len(str(value)) <= _SMALL_FIELD_CHARS
