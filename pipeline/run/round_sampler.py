"""Samples, scores, filters and stores the groups of the rounds that are open, in the background.

A group joins a round when it finishes, as `Booking` decides. With no place left in any open round,
sampling pauses. All state changes on the event loop.
"""

import asyncio
import sys
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from rollmill.pipeline.curriculum.filter import mark_group, mark_too_stale
from rollmill.pipeline.errors import StoppedEarlyError
from rollmill.pipeline.progress import Progress
from rollmill.pipeline.rollouts.format_failures import FormatFailures
from rollmill.pipeline.rollouts.group import Group, GroupRequest, failed_tries, group_id
from rollmill.pipeline.rollouts.scheduler import run_groups
from rollmill.pipeline.run.batches import bought_groups, wave_size
from rollmill.pipeline.run.booking import Booking
from rollmill.pipeline.run.context import RunContext
from rollmill.pipeline.run.coverage import Target
from rollmill.pipeline.run.due_tasks import DueTasks
from rollmill.pipeline.run.position import AGE_NOTE
from rollmill.pipeline.run.row_queue import Due

# Shorter replies mostly end before a sampler sleeps, so a head start would only make them stale.
_LONG_REPLY_TOKENS = 2048


@dataclass
class _Round:
    oldest_version: int = 0
    rollouts: int = 0
    """Since its progress began."""
    failed: int = 0
    """Groups of this start with no row that is `ok`."""
    progress: Progress | None = None
    """From when it is the earliest open round, so that the seconds of rounds add up."""
    seconds: float | None = None
    complete: asyncio.Event = field(default_factory=asyncio.Event)


class RoundSampler:
    def __init__(
        self,
        context: RunContext,
        target: Target,
        title: Callable[[int], str],
        most: int | None = None,
        *,
        takes_turns: bool = False,
    ) -> None:
        """`most` stops a round after so many groups, without changing what the run is to do.

        `takes_turns`: no group starts from the end of a round until the next `open`.
        """
        self._context, self._recipe, self._title = context, context.recipe, title
        self._target, self._most = target, most
        self._tasks = DueTasks(context, target, most)
        counts = self._tasks.position.groups
        self.format_failures = FormatFailures(context.env, self._recipe.max_format_error_rate)
        self._in_waves = bool(context.waves and context.waves.sends)
        self._wave_left = 0
        """With `keep` and batches: the groups that may still join the wave."""
        self._bought = bought_groups(context.waves, context.run_id)
        """They come first, whatever amounts this start is given."""
        self._with_bought = counts[0].answered + len(self._bought) if self._bought else 0
        self._notes_age = context.invocation.command == "run" and self._recipe.max_staleness > 0
        self._takes_turns, self._has_long_replies = takes_turns, False

        self._booking = Booking(counts, lambda: self._limit, self._recipe.keep)
        self._rounds: dict[int, _Round] = {}
        self._next_trained: int | None = None
        self._resumed: deque[tuple[int, int, int]] = deque()
        """Booked, but not yet running: task index, failed tries and deadline."""
        self._running: dict[int, int] = {}
        """The deadlines, by task index."""
        self._paused = False
        self._changed = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        context.cleanup.callback(lambda: context.loop.run(self._cancel()))

    def open(self, oldest_versions: Mapping[int, int], start_engines: Callable[[], None]) -> None:
        """Opens these rounds, each with the oldest policy whose rows its training could take.

        `start_engines` is called only if there is work.
        """
        if self._context.loop.run(self._open(oldest_versions)):
            start_engines()
        self._context.loop.run(self._go_on())

    def wait_for(self, number: int) -> None:
        """Returns when all of a round's groups are committed. It has been opened."""
        if round := self._rounds.get(number):
            self._context.loop.run(self._wait_for(round))

    def close_round(self, number: int) -> float | None:
        """Waits for it, and gives its seconds of sampling: None if it was already complete."""
        self.wait_for(number)
        seconds = self._rounds[number].seconds
        self._rounds = {n: round for n, round in self._rounds.items() if n != number}
        return seconds

    def wake(self) -> None:
        """More of the file has been read."""
        self._context.loop.run(self._go_on())

    @property
    def is_sampling(self) -> bool:
        return bool(self._running)

    @property
    def has_failed(self) -> bool:
        return self._task is not None and self._task.done() and self._task.exception() is not None

    def pause(self) -> None:
        """Returns when no group is in flight, which needs the engines awake. `open` goes on."""
        self._context.loop.run(self._pause())

    async def _open(self, oldest_versions: Mapping[int, int]) -> bool:
        """Pauses, as only the newest policy is fresh enough for them. Returns if there is work."""
        self._paused = True
        for number, version in oldest_versions.items():
            if number not in self._rounds:
                self._rounds[number] = _Round()
                self._booking.open(number)
                if self._booking.in_flight:
                    self._wave_left += self._wave_size(number)
            self._rounds[number].oldest_version = version
        if self._next_trained is None:
            self._book_unfinished()
        self._next_trained = min(oldest_versions)
        self._close_complete_rounds()
        return bool(self._booking.rounds) and not self._is_trainers_turn

    def _book_unfinished(self) -> None:
        """An earlier start's groups get the deadlines that their tokens' age allows."""
        booking, writer, bought = self._booking, self._context.writer, dict(self._bought)
        notes = [key for key in writer.resumed() if key.startswith(AGE_NOTE)]
        versions = {int(key.removeprefix(AGE_NOTE)): writer.take_resumed(key) for key in notes}

        def book(index: int, tries: int) -> bool:
            version = versions.get(index, sys.maxsize)
            fresh = [n for n in booking.rounds if self._rounds[n].oldest_version <= version]
            if index not in bought and not (fresh and booking.has_room(fresh[-1])):
                return False  # as limits were lowered. It comes up as any other task
            booking.start(deadline := (fresh or booking.rounds)[-1])
            self._resumed.append((index, tries, deadline))
            return True

        for index, tries in self._bought:
            book(index, tries)
        self._tasks.take_out(bought.keys() | versions, lambda i, n: i in bought or book(i, n))

    async def _go_on(self) -> None:
        self._paused = False
        for round in self._rounds.values():
            if round.progress and (total := self._total):
                round.progress.set_total(total)
        self._close_complete_rounds()
        self._changed.set()
        if self._task is None or (self._task.done() and not self._task.exception()):
            self._task = asyncio.create_task(self._sample())

    async def _sample(self) -> None:
        while self._changed.is_set():  # again, if more work came just as it was ending
            self._changed.clear()
            await run_groups(
                self._context.executor,
                self._next_request,
                self._filter_and_store,
                ask_again=self._changed,
            )

    async def _wait_for(self, round: _Round) -> None:
        """A failure waits its turn, so that the rounds that are complete still get trained on."""
        assert self._task is not None
        complete = asyncio.create_task(round.complete.wait())
        try:
            await asyncio.wait([complete, self._task], return_when=asyncio.FIRST_COMPLETED)
        finally:
            complete.cancel()
        if not round.complete.is_set():
            await self._task

    async def _pause(self) -> None:
        self._paused = True
        if self._task is not None:
            await asyncio.wait([self._task])

    async def _cancel(self) -> None:
        if self._task is not None:
            self._task.cancel()
            await asyncio.gather(self._task, return_exceptions=True)
        for round in self._rounds.values():
            if round.progress and not round.complete.is_set():
                round.progress.close(finished=False)

    @property
    def _limit(self) -> int:
        return min(self._target.groups, self._most or sys.maxsize)

    @property
    def _total(self) -> int | None:
        """None while it depends on rows that are still to be read."""
        groups = max(self._limit, self._with_bought)
        return self._recipe.keep or (groups if groups < sys.maxsize else None)

    @property
    def _is_trainers_turn(self) -> bool:
        return self._takes_turns and self._next_trained not in self._booking.rounds

    def _wants_more(self) -> bool:
        booking, keep = self._booking, self._recipe.keep
        if self._tasks.are_exhausted or not (rounds := booking.rounds):
            return False
        if self._in_waves and keep:  # only a whole wave's pass rate sizes the next
            is_open = self._wave_left > 0 or not booking.in_flight
            return is_open and any(map(booking.places, rounds)) and booking.has_room(rounds[-1])
        if self._takes_turns:  # later rounds only get what keeps the engine as full as it was
            full = (keep or self._limit) * self._has_long_replies
            if booking.in_flight >= max(booking.places(rounds[0]), full):
                return False
        return booking.needs_group()

    def _wave_size(self, number: int) -> int:
        (groups, kept), keep = self._booking.counts[number], self._recipe.keep
        return wave_size(keep, kept, groups) if keep and self._booking.places(number) else 0

    def _next_request(self) -> GroupRequest | None:
        if self._paused or self._is_trainers_turn or not (self._resumed or self._wants_more()):
            return None
        if self._waits_for_format_verdict():
            return None
        self._begin_earliest_round()
        booking = self._booking
        while self._resumed:
            index, tries, deadline = self._resumed.popleft()
            if due := self._tasks.resume(index, tries):
                return self._request(due, deadline)
            assert self._context.waves is not None  # and its row has left the file
            self._context.waves.forget(group_id(self._context.run_id, index, tries))
            booking.cancel(deadline)
        if not booking.in_flight:
            self._wave_left = sum(map(self._wave_size, booking.rounds))
        if self._wants_more() and (due := self._tasks.take_next()):
            self._wave_left -= 1
            booking.start(deadline := booking.rounds[-1])
            return self._request(due, deadline)
        self._close_complete_rounds()
        return None

    def _request(self, due: Due, deadline: int) -> GroupRequest:
        self._running[due.task_index] = deadline
        if self._notes_age:
            version = self._rounds[deadline].oldest_version
            self._context.writer.hold(f"{AGE_NOTE}{due.task_index}", version)
        return self._tasks.request(due, self._booking.likely_round(deadline))

    def _waits_for_format_verdict(self) -> bool:
        """Bad replies are often the quick ones, so those in flight count too before it stops."""
        if not self.format_failures.are_too_many:
            return False
        if self._running:
            return True
        raise StoppedEarlyError(
            f"Stopped early, as {self.format_failures.describe()} To go on as it is, set "
            "max_format_error_rate=1."
        )

    def _begin_earliest_round(self) -> None:
        number, keep = self._booking.rounds[0], self._recipe.keep
        if (round := self._rounds[number]).progress is not None:
            return
        units = ("passed", "tasks") if self._recipe.filter.keep == "passed" else ("kept", "groups")
        total, unit = self._total, units[0] if keep else units[1]
        round.progress = Progress(self._title(number), total, unit, done=self._done(number))
        round.rollouts = 0
        self._tasks.retry_failed()

    def _filter_and_store(self, group: Group) -> None:
        rollouts, index = group.rollouts, group.request.key.index
        deadline = self._running.pop(index)
        round = self._rounds[number := self._booking.round_for(deadline)]
        for rollout in rollouts:
            rollout.round = number
            self._has_long_replies |= (rollout.completion_tokens or 0) > _LONG_REPLY_TOKENS
        for attempt in group.rejected:
            attempt.round = number
        mark_group(rollouts, self._recipe.filter)
        mark_too_stale(rollouts, round.oldest_version)
        self._tasks.observe(group)
        group.journal_keys.append(f"{AGE_NOTE}{index}")
        self._context.store_group(group)

        answered, kept = group.answered, any(rollout.kept for rollout in rollouts)
        self._booking.finish(deadline, number, answered=answered, kept=kept)
        round.failed += all(rollout.status != "ok" for rollout in rollouts)
        round.rollouts += len(rollouts) * answered
        round.seconds = 0.0
        if round.progress:
            round.progress.update(self._done(number), lambda: self._details(round, number))
        if not failed_tries(group.request.group_id):  # those that failed before are no fair sample
            self.format_failures.observe(rollouts)
        self._context.env.check_rows(rollouts)
        self._close_complete_rounds()

    def _details(self, round: _Round, number: int) -> str:
        assert round.progress is not None
        groups, kept = self._booking.counts[number]
        details = f"{round.rollouts / round.progress.elapsed_s:.1f} rollouts/s"
        if self._recipe.filter.keep != "passed":
            details += f", {kept / max(1, groups):.0%} kept"
        elif self._context.env.score_kind != "none":
            details += f", {kept / max(1, groups):.0%} passed"
        details += f", {round.failed:,} failed" * bool(round.failed)
        return details + (f", level {level}" if (level := self._tasks.ladder.level) else "")

    def _close_complete_rounds(self) -> None:
        for number in self._booking.close_complete(has_more_tasks=not self._tasks.are_exhausted):
            if (round := self._rounds[number]).progress is not None:
                round.seconds = round.progress.elapsed_s
                round.progress.close(finished=True)
            round.complete.set()
        if self._running and not (self._paused or self._is_trainers_turn):
            self._begin_earliest_round()

    def _done(self, number: int) -> int:
        groups, kept = self._booking.counts[number]
        return kept if self._recipe.keep else groups
