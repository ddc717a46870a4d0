"""What a check gives. It gives nothing until it has enough evidence."""

from dataclasses import dataclass
from typing import Literal

from rollmill.pipeline.statistics import wilson_interval

MIN_GROUPS = 20
MIN_ANSWERS = 30
MIN_REQUESTS = 30


@dataclass(frozen=True)
class Finding:
    name: str
    severity: Literal["problem", "suspect", "warning"]
    title: str
    evidence: str
    advice: str = ""
    outcome: str | None = None
    """The groups of the browser that show it."""


@dataclass(frozen=True)
class Passed:
    text: str


CheckResult = Finding | Passed | None


def surely_above(limit: float, times: int, of: int) -> bool:
    """The whole 95% interval of the share lies above the limit."""
    return of > 0 and wilson_interval(times / of, of)[0] > limit


def passed_unless_above(limit: float, figure: float, text: str) -> Passed | None:
    """A figure past its limit, but not surely so, is neither a finding nor a pass."""
    return Passed(text) if figure <= limit else None
