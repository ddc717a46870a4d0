"""Samples, scores, filters and stores the groups of the rounds that are open, in the background.

The earliest round that wants a group gets it, so the next one begins while stragglers end. With no
open round left that wants any, sampling pauses. All state changes on the event loop.
"""

import asyncio
import itertools
import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from rollmill.pipeline.curriculum.filter import mark_group, mark_too_stale
from rollmill.pipeline.curriculum.ladder import Ladder
from rollmill.pipeline.engines.base import Engine
from rollmill.pipeline.envs.task import TaskKey
from rollmill.pipeline.errors import StoppedEarlyError
from rollmill.pipeline.progress import Progress
from rollmill.pipeline.rollouts.format_failures import FormatFailures
from rollmill.pipeline.rollouts.group import Group, GroupRunner, Order
from rollmill.pipeline.rollouts.position import Counts, group_id, run_position
from rollmill.pipeline.rollouts.scheduler import make_groups
from rollmill.pipeline.run.context import RunContext
from rollmill.pipeline.run.coverage import target_of
from rollmill.pipeline.run.task_memory import TaskMemory

log = logging.getLogger(__name__)


@dataclass
class _Round:
    number: int
    groups: int
    kept: int
    oldest_version: int = 0
    unfinished: int = 0
    rollouts: int = 0
    maker: GroupRunner | None = None
    progress: Progress | None = None
    seconds: float | None = None
    complete: asyncio.Event = field(default_factory=asyncio.Event)


class RoundSampler:
    def __init__(
        self, context: RunContext, title: Callable[[int], str], most: int | None = None
    ) -> None:
        """`most` stops a round after so many groups, without changing what the run is to do."""
        self._most = most
        self._context, self._recipe, self._title = context, context.recipe, title
        self._ladder = Ladder(self._recipe.curriculum, context.env.levels)
        self._memory = TaskMemory(context)
        self._at = run_position(context.folder, self._ladder, self._memory.first)
        self._size = context.env.size("train")
        self._target = target_of(context)
        self._end, self._first_pass = self._target.end, context.first_pass
        self.format_failures = FormatFailures(context.env, self._recipe.max_format_error_rate)

        self._rounds: dict[int, _Round] = {}
        self._failed: list[tuple[int, int]] = []
        self._exhausted = self._paused = False
        self._engine: Engine | None = None
        self._changed = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        context.at_exit(lambda: context.loop.run(self._cancel()))

    def open(self, oldest_versions: Mapping[int, int], ready: Callable[[], Engine]) -> None:
        """Opens these rounds, each with the oldest policy whose rows its training could take.

        `ready` gives the engine with the newest policy. It is called only if there is work.
        """
        new = {n: _Round(n, *self._at.groups[n]) for n in oldest_versions}
        rounds = new | self._rounds
        if any(round.unfinished or self._wants_more(round) for round in rounds.values()):
            self._engine = ready()
        self._context.loop.run(self._open(dict(sorted(rounds.items())), oldest_versions))

    def wait_for(self, number: int) -> None:
        """Returns when all of a round's groups are committed. It has been opened."""
        if round := self._rounds.get(number):
            self._context.loop.run(self._wait_for(round))

    def close_round(self, number: int) -> float | None:
        """Waits for it, and gives its seconds of sampling: None if it was already complete."""
        self.wait_for(number)
        closed = self._rounds[number]
        self._at.groups[number] = Counts(closed.groups, closed.kept)
        self._rounds = {n: round for n, round in self._rounds.items() if n != number}
        return closed.seconds

    def pause(self) -> None:
        """Returns when no group is in flight. `open` goes on."""
        self._context.loop.run(self._pause())

    async def _open(self, rounds: dict[int, _Round], oldest_versions: Mapping[int, int]) -> None:
        self._rounds, self._paused = rounds, False
        for number, version in oldest_versions.items():
            rounds[number].oldest_version = version
        self._settle()
        self._changed.set()
        if self._task is None or (self._task.done() and not self._task.exception()):
            capacity = self._context.workshop.capacity
            work = make_groups(self._make, self._next_order, self._store, capacity, self._changed)
            self._task = asyncio.create_task(work)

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

    def _wants_more(self, round: _Round) -> bool:
        keep = self._recipe.keep
        if self._exhausted or round.groups + round.unfinished >= self._limit():
            return False
        if keep is None:
            return True
        # No more in flight than are likely to be needed, going by the share kept so far.
        likely = (keep - round.kept) * (round.groups + 1) / (round.kept + 1)
        return round.unfinished < math.ceil(likely)

    def _next_order(self, unfinished: int) -> tuple[_Round, int, Order] | None:
        round = next(filter(self._wants_more, self._rounds.values()), None)
        if round is None or self._paused:
            return None
        if self.format_failures.are_too_many:
            if unfinished:  # bad replies are often the quick ones, so those in flight count too
                return None
            raise StoppedEarlyError(
                f"Stopped early, as {self.format_failures.describe()} To go on as it is, set "
                "max_format_error_rate=1."
            )
        if round.progress is None:
            self._begin(round)
        memory = self._memory
        for index, failed_tries in self._at.free:
            if self._end is not None and index >= self._end:
                break
            if self._first_pass.skips(index):
                continue
            key = self._key(index)
            if not (memory.may_retire and memory.is_retired(key)):
                round.unfinished += 1
                name = group_id(self._context.run_id, index, failed_tries)
                return round, failed_tries, Order(name, key, memory.plan_for(key))
            if self._size and all(memory.is_retired(self._key(own)) for own in range(self._size)):
                log.warning("Every task is solved and retired.")
                break
            if self._end is not None and self._end != self._first_pass.end:
                self._end += 1  # a retired task uses up none of the further passes asked for
        self._exhausted = True
        self._settle()
        return None

    def _begin(self, round: _Round) -> None:
        context, keep = self._context, self._recipe.keep
        assert self._engine is not None
        sampling, task_for = self._recipe.sampling, context.env.task
        round.maker = GroupRunner(context, self._engine, sampling, round.number, task_for)
        total, unit = (keep, "kept") if keep else (self._limit(), "groups")
        round.progress = Progress(self._title(round.number), total, unit, done=self._done(round))
        if self._failed:  # a task whose request failed comes up again in the next round
            self._at.free, self._failed = itertools.chain(sorted(self._failed), self._at.free), []

    async def _make(self, ordered: tuple[_Round, int, Order], sampled: Callable[[], None]) -> Group:
        round, failed_tries, order = ordered
        assert round.maker is not None
        group = await self._context.workshop.make(round.maker, order, sampled)
        if all(row.status == "request_failed" for row in group.rows):
            self._failed.append((order.key.index, failed_tries + 1))
        return group

    def _store(self, group: Group) -> None:
        at, ladder, rows = self._at, self._ladder, group.rows
        round = self._rounds[rows[0].round]
        mark_group(rows, self._recipe.filter)
        mark_too_stale(rows, round.oldest_version)
        ladder.observe(rows[0].level, self._memory.observe(rows))
        for row in rows:
            row.group_seq, row.ladder_level = at.next_seq, ladder.level
        self._context.store_group(group.task, rows, group.held)
        at.next_seq += 1
        round.unfinished -= 1
        round.groups += (answered := group.answered)
        round.kept += any(row.kept for row in rows)
        round.rollouts += len(rows) * answered

        assert round.progress is not None
        round.progress.update(self._done(round), lambda: self._details(round))
        self.format_failures.observe(rows)
        self._context.env.check_rows(rows)
        self._settle()

    def _details(self, round: _Round) -> str:
        assert round.progress is not None
        details = f"{round.rollouts / round.progress.elapsed_s:.1f} rollouts/s"
        details += f", {round.kept / max(1, round.groups):.0%} kept"
        return details + (f", level {self._ladder.level}" if self._ladder.level else "")

    def _settle(self) -> None:
        for round in self._rounds.values():
            if not (round.complete.is_set() or round.unfinished or self._wants_more(round)):
                if round.progress is not None:
                    round.seconds = round.progress.elapsed_s
                    round.progress.close(finished=True)
                round.complete.set()

    def _done(self, round: _Round) -> int:
        return round.kept if self._recipe.keep else round.groups

    def _key(self, index: int) -> TaskKey:
        return TaskKey(self._recipe.seed, "train", index, self._ladder.level)

    def _limit(self) -> int:
        return min(self._target.groups, self._most or self._target.groups)
