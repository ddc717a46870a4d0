"""The level of the next task, moved by the pass rates of the current level's latest groups."""

from collections import deque
from collections.abc import Iterable
from math import fsum

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.recipe.schema import CurriculumSettings


def reachable_levels(settings: CurriculumSettings, levels: int | None) -> list[int]:
    """Empty for an environment without levels."""
    if levels is None:
        if settings.level is not None:
            raise InputError("This environment has no levels, so --level cannot apply.")
        return []
    for name in ("level", "start", "lowest", "highest"):
        if (getattr(settings, name) or 1) > levels:
            raise InputError(
                f"curriculum.{name} is {getattr(settings, name)}, and this environment has the "
                f"levels 1 to {levels}."
            )
    if settings.level is not None:
        return [settings.level]
    return list(range(settings.lowest, (settings.highest or levels) + 1))


class Ladder:
    def __init__(self, settings: CurriculumSettings, levels: int | None) -> None:
        self._settings = settings
        self._levels = reachable_levels(settings, levels)
        self.window = settings.window
        self._pass_rates: deque[float] = deque(maxlen=settings.window)
        self.level = self._within_reach(settings.start)

    def restore(self, level: int, pass_rates: Iterable[float]) -> None:
        """Continues from a stored level, and the pass rates seen there since the last move."""
        self.level = self._within_reach(level)
        self._pass_rates.clear()
        if self.level == level:
            self._pass_rates.extend(pass_rates)

    def observe(self, level: int | None, pass_rate: float | None) -> None:
        # A group that was in flight during a move says nothing about the new level.
        if self.level is None or level != self.level or pass_rate is None:
            return
        self._pass_rates.append(pass_rate)
        if len(self._levels) == 1 or len(self._pass_rates) < self._settings.groups_to_move:
            return
        # Rounded, so that an average exactly at a threshold is not tipped over by float error.
        average = round(fsum(self._pass_rates) / len(self._pass_rates), 9)
        settings = self._settings
        up = (
            average >= settings.up_above
            if settings.up_at_threshold
            else average > settings.up_above
        )
        step = up - (average < settings.down_below)
        if (target := self._within_reach(self.level + step)) != self.level:
            self.level = target
            self._pass_rates.clear()

    def _within_reach(self, level: int) -> int | None:
        return min(max(level, self._levels[0]), self._levels[-1]) if self._levels else None
