"""Keeps the engine busy. Each group goes at its own pace, so a slow one holds up no other."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from typing import TypeVar

from rollmill.pipeline.errors import RollmillError, StoppedEarlyError
from rollmill.pipeline.rollouts.budget import BudgetSpentError
from rollmill.pipeline.rollouts.group import Group
from rollmill.pipeline.rollouts.scorer import first_cause

_Order = TypeVar("_Order")

_UNFINISHED_PER_REQUEST = 4  # bounds memory when scoring is the slower side
_MOST_FAILURES_IN_A_ROW = 32
_STREAKS_REMEMBERED = 1 << 14


class _ScorerFailsError(RollmillError):
    """The replies are good, so all that were bought are stored for `rescore`."""


async def make_groups(
    make_group: Callable[[_Order, Callable[[], None]], Awaitable[Group]],
    next_order: Callable[[int], _Order | None],
    on_group: Callable[[Group], None],
    capacity: Callable[[], int],
    ask_again: asyncio.Event | None = None,
) -> None:
    """`next_order` is told how many groups are unfinished, and asked again as each one ends."""
    changed, streak = ask_again or asyncio.Event(), _FailureStreak()
    sampling = unfinished = 0
    numbers = itertools.count()
    stop: Exception | None = None

    def on_sampled() -> None:
        nonlocal sampling
        sampling -= 1
        changed.set()

    async def make(order: _Order, number: int) -> None:
        nonlocal unfinished, stop
        try:
            group = await make_group(order, on_sampled)
            on_group(group)
            streak.observe(number, group)
        # The groups in flight still end, as far as they need nothing that is refused.
        except* (BudgetSpentError, StoppedEarlyError, _ScorerFailsError) as reasons:
            stop = stop or first_cause(reasons)
        unfinished -= 1
        changed.set()

    try:
        async with asyncio.TaskGroup() as groups:
            while True:
                while (
                    stop is None
                    and sampling < (most := capacity())
                    and unfinished < most * _UNFINISHED_PER_REQUEST
                    and (order := next_order(unfinished))
                ):
                    sampling, unfinished = sampling + 1, unfinished + 1
                    groups.create_task(make(order, next(numbers)))
                if not unfinished:
                    break
                await changed.wait()
                changed.clear()
    except ExceptionGroup as failures:
        first = first_cause(failures)
        raise first from first.__cause__
    if stop is not None:
        raise stop


class _FailureStreak:
    """Failed groups don't use up `--groups`, so without this a run of them would never end."""

    def __init__(self) -> None:
        # In the order asked, not the order ended: refusals come at once, and good answers slowly.
        self._streak_ending_at: dict[int, int] = {}
        self._streak_starting_at: dict[int, int] = {}

    def observe(self, number: int, group: Group) -> None:
        if any(row.status == "ok" for row in group.rows):
            return
        before = self._streak_ending_at.pop(number - 1, 0)
        after = self._streak_starting_at.pop(number + 1, 0)
        length = before + 1 + after
        self._streak_starting_at[number - before] = self._streak_ending_at[number + after] = length
        for ends in (self._streak_starting_at, self._streak_ending_at):
            if len(ends) > _STREAKS_REMEMBERED:
                del ends[next(iter(ends))]

        if length >= _MOST_FAILURES_IN_A_ROW:
            row = group.rows[0]
            raise (_ScorerFailsError if row.status == "scorer_error" else RollmillError)(
                f"Stopped, since {length} groups in a row failed. The last of them "
                f"({row.status}): {row.error}"
            )
