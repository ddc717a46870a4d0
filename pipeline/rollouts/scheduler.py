"""Keeps the engine busy. Each group goes at its own pace, so a slow one holds up no other."""

import asyncio
import itertools
from collections.abc import Callable

from rollmill.pipeline.errors import RollmillError, StoppedEarlyError
from rollmill.pipeline.rollouts.budget import BudgetSpentError
from rollmill.pipeline.rollouts.executor import Executor
from rollmill.pipeline.rollouts.group import Group, GroupRequest, failed_tries
from rollmill.pipeline.rollouts.scorer import first_cause

_UNFINISHED_PER_REQUEST = 4  # bounds memory when scoring is the slower side
_MOST_FAILURES_IN_A_ROW = 32
_STREAKS_REMEMBERED = 1 << 14


class _ScorerFailsError(RollmillError):
    """The replies are good, so all that were bought are stored for `rescore`."""


# After these the groups in flight still end, as far as they need nothing that is refused.
_ORDERLY_STOPS = (BudgetSpentError, StoppedEarlyError, _ScorerFailsError)


async def run_groups(
    executor: Executor,
    next_request: Callable[[], GroupRequest | None],
    on_group: Callable[[Group], None],
    *,
    in_flight: int | None = None,
    ask_again: asyncio.Event | None = None,
) -> None:
    """Until no group is unfinished and `next_request` has none. It is asked as each one ends.

    `in_flight` is in place of the executor's capacity.
    """
    changed, streak = ask_again or asyncio.Event(), _FailureStreak()
    sampling, unfinished, numbers = set[int](), set[int](), itertools.count()
    stop: Exception | None = None

    def has_room() -> bool:
        most = in_flight or executor.capacity()
        most_awake = most * _UNFINISHED_PER_REQUEST
        return len(sampling) < most and executor.has_room(len(unfinished), most_awake)

    async def run(request: GroupRequest, number: int) -> None:
        nonlocal stop

        def on_sampled() -> None:
            sampling.discard(number)
            changed.set()

        try:
            group = await executor.run(request, on_sampled)
            on_group(group)
            streak.observe(number, group)
        except* _ORDERLY_STOPS as reasons:
            stop = stop or first_cause(reasons)
        unfinished.remove(number)
        on_sampled()

    try:
        async with asyncio.TaskGroup() as groups:
            while True:
                try:
                    while stop is None and has_room() and (request := next_request()):
                        sampling.add(number := next(numbers))
                        unfinished.add(number)
                        groups.create_task(run(request, number))
                        await executor.wait_for_room()
                except _ORDERLY_STOPS as reason:
                    stop = reason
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
        if any(row.status == "ok" for row in group.rollouts):
            return
        # A repeated command begins with all that failed, and most may well fail again.
        if failed_tries(group.request.group_id):
            return
        before = self._streak_ending_at.pop(number - 1, 0)
        after = self._streak_starting_at.pop(number + 1, 0)
        length = before + 1 + after
        self._streak_starting_at[number - before] = self._streak_ending_at[number + after] = length
        for ends in (self._streak_starting_at, self._streak_ending_at):
            if len(ends) > _STREAKS_REMEMBERED:
                del ends[next(iter(ends))]

        if length >= _MOST_FAILURES_IN_A_ROW:
            row = group.rollouts[0]
            has_replies = row.status in ("scorer_error", "env_error")
            raise (_ScorerFailsError if has_replies else RollmillError)(
                f"Stopped, since {length} groups in a row failed. The last of them "
                f"({row.status}): {row.error}"
            )
