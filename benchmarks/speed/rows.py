"""One line of the table, and how two sides are measured side by side."""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    work: str
    ours: float
    unit: str
    other: str
    """Whom or what we are measured against."""
    theirs: float
    target: float | None
    """The least ratio."""
    lower_is_better: bool = False
    note: str = ""

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours if self.lower_is_better else self.ours / self.theirs


def medians(sides: Mapping[str, Callable[[], float]], repeats: int) -> dict[str, float]:
    """The sides take turns, so that a slow spell of the machine meets them all."""
    taken = [{name: side() for name, side in sides.items()} for _ in range(repeats)]
    return {name: statistics.median(turn[name] for turn in taken) for name in sides}
