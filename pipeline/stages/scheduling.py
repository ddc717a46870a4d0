"""Keeps the engine busy. Each group goes at its own pace, so a slow one holds up no other."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.stages.groups import Group
from rollmill.pipeline.stages.scoring import first_cause

_Order = TypeVar("_Order")

_UNFINISHED_PER_REQUEST = 4  # bounds memory when scoring is the slower side
_MOST_FAILURES_IN_A_ROW = 32
_LONGEST_OUTAGE_S = 60


async def make_groups(
    make_group: Callable[[_Order, Callable[[], None]], Awaitable[Group]],
    next_order: Callable[[int], _Order | None],
    on_group: Callable[[Group], None],
    requests_in_flight: int,
    ask_again: asyncio.Event | None = None,
) -> None:
    """`next_order` is told how many groups are unfinished, and asked again as each one ends."""
    changed, streak = ask_again or asyncio.Event(), _FailureStreak()
    sampling = unfinished = 0
    numbers = itertools.count()

    def on_sampled() -> None:
        nonlocal sampling
        sampling -= 1
        changed.set()

    async def make(order: _Order, number: int) -> None:
        nonlocal unfinished
        group = await make_group(order, on_sampled)
        on_group(group)
        streak.observe(number, group)
        unfinished -= 1
        changed.set()

    try:
        async with asyncio.TaskGroup() as groups:
            while True:
                while (
                    sampling < requests_in_flight
                    and unfinished < requests_in_flight * _UNFINISHED_PER_REQUEST
                    and (order := next_order(unfinished))
                ):
                    sampling, unfinished = sampling + 1, unfinished + 1
                    groups.create_task(make(order, next(numbers)))
                if not unfinished:
                    return
                await changed.wait()
                changed.clear()
    except ExceptionGroup as failures:
        first = first_cause(failures)
        raise first from first.__cause__


class _FailureStreak:
    """Failed groups don't use up `--groups`, so without this a dead server would never end."""

    def __init__(self) -> None:
        # In the order asked, not the order ended: refusals come at once, and good answers slowly.
        self._streak_ending_at: dict[int, int] = {}
        self._streak_starting_at: dict[int, int] = {}
        self._outage_began: float | None = None

    def observe(self, number: int, group: Group) -> None:
        if any(row.status == "ok" for row in group.rows):
            self._outage_began = None
            return
        before = self._streak_ending_at.pop(number - 1, 0)
        after = self._streak_starting_at.pop(number + 1, 0)
        length = before + 1 + after
        self._streak_starting_at[number - before] = self._streak_ending_at[number + after] = length

        row, outage_s = group.rows[0], 0.0
        if row.status in ("request_failed", "judge_error"):
            self._outage_began = self._outage_began or time.monotonic()
            outage_s = time.monotonic() - self._outage_began
        if length >= _MOST_FAILURES_IN_A_ROW or (length > 2 and outage_s > _LONGEST_OUTAGE_S):
            raise RollmillError(
                f"Stopped, since {length} groups in a row failed. The last of them "
                f"({row.status}): {row.error}"
            )
