"""Samples, scores, filters and stores the groups of the rounds that are open, in the background.

The earliest round that wants a group gets it, so the next one begins while stragglers end. With no
open round left that wants any, sampling pauses. All state changes on the event loop.
"""

import asyncio
import itertools
import logging
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from rollmill.pipeline.curriculum.filter import mark_group, mark_too_stale
from rollmill.pipeline.curriculum.history import TaskHistory
from rollmill.pipeline.curriculum.ladder import Ladder
from rollmill.pipeline.envs.task import TaskKey
from rollmill.pipeline.errors import StoppedEarlyError
from rollmill.pipeline.progress import Progress
from rollmill.pipeline.rollouts.format_failures import FormatFailures
from rollmill.pipeline.rollouts.group import Group, GroupRequest, group_id
from rollmill.pipeline.rollouts.scheduler import run_groups
from rollmill.pipeline.run.batches import bought_groups, wave_size
from rollmill.pipeline.run.context import RunContext
from rollmill.pipeline.run.coverage import Target
from rollmill.pipeline.run.position import Counts, Position, run_position
from rollmill.pipeline.run.retries import retry_condition
from rollmill.pipeline.run.row_queue import NOTE, Due

log = logging.getLogger(__name__)


@dataclass
class _Round:
    number: int
    groups: int
    kept: int
    oldest_version: int = 0
    unfinished: int = 0
    rollouts: int = 0
    failed: int = 0
    """Groups of this start with no row that is `ok`."""
    wave_left: int = 0
    """With `keep` and batches: the groups that may still join the wave."""
    progress: Progress | None = None
    seconds: float | None = None
    complete: asyncio.Event = field(default_factory=asyncio.Event)


class RoundSampler:
    def __init__(
        self,
        context: RunContext,
        target: Target,
        title: Callable[[int], str],
        most: int | None = None,
    ) -> None:
        """`most` stops a round after so many groups, without changing what the run is to do."""
        self._context, self._recipe, self._title = context, context.recipe, title
        self._target, self._end = target, target.end
        self._most, self._rows = most, target.rows
        self._ladder = Ladder(self._recipe.curriculum, context.env.levels)
        self._history = TaskHistory(self._recipe, context.env, context.folder)
        if rows := target.rows:
            counts = defaultdict(Counts, {0: Counts(rows.answered, rows.kept)})
            self._position = Position(counts, rows.next_seq, iter(()))
            limit = min(filter(None, (target.most, target.keep, most)), default=None)
            self._due = rows.due(limit, target.end)
        else:
            self._position = run_position(
                context.folder, self._ladder, self._history.first, retry_condition(context)
            )
            self._due = self._by_index()
        self.format_failures = FormatFailures(context.env, self._recipe.max_format_error_rate)
        self._in_waves = bool(context.waves and context.waves.sends)
        self._bought = bought_groups(context.waves, context.run_id)
        """They come first, whatever amounts this start is given."""
        self._with_bought = (
            self._position.groups[0].answered + len(self._bought) if self._bought else 0
        )
        if bought := {index for index, _ in self._bought}:
            self._position.free = (own for own in self._position.free if own[0] not in bought)

        self._rounds: dict[int, _Round] = {}
        self._failed: list[tuple[int, int]] = []
        """The task indices whose request failed in this round, each with its failed tries."""
        self._failed_tries: dict[int, int] = {}
        """Of the task indices in flight."""
        self._exhausted = self._paused = False
        self._changed = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        context.cleanup.callback(lambda: context.loop.run(self._cancel()))

    def open(self, oldest_versions: Mapping[int, int], start_engines: Callable[[], None]) -> None:
        """Opens these rounds, each with the oldest policy whose rows its training could take.

        `start_engines` is called only if there is work.
        """
        new = {n: _Round(n, *self._position.groups[n]) for n in oldest_versions}
        rounds = new | self._rounds
        if any(round.unfinished or self._wants_more(round) for round in rounds.values()):
            start_engines()
        self._context.loop.run(self._open(dict(sorted(rounds.items())), oldest_versions))

    def wait_for(self, number: int) -> None:
        """Returns when all of a round's groups are committed. It has been opened."""
        if round := self._rounds.get(number):
            self._context.loop.run(self._wait_for(round))

    def close_round(self, number: int) -> float | None:
        """Waits for it, and gives its seconds of sampling: None if it was already complete."""
        self.wait_for(number)
        closed = self._rounds[number]
        self._position.groups[number] = Counts(closed.groups, closed.kept)
        self._rounds = {n: round for n, round in self._rounds.items() if n != number}
        return closed.seconds

    def wake(self) -> None:
        """More of the file has been read."""
        self._context.loop.run(self._open(self._rounds, {}))

    @property
    def has_failed(self) -> bool:
        return self._task is not None and self._task.done() and self._task.exception() is not None

    def pause(self) -> None:
        """Returns when no group is in flight. `open` goes on."""
        self._context.loop.run(self._pause())

    async def _open(self, rounds: dict[int, _Round], oldest_versions: Mapping[int, int]) -> None:
        self._rounds, self._paused = rounds, False
        for number, version in oldest_versions.items():
            rounds[number].oldest_version = version
        for round in rounds.values():
            if round.progress and (total := self._total):
                round.progress.set_total(total)
        self._mark_complete_rounds()
        self._changed.set()
        if self._task is None or (self._task.done() and not self._task.exception()):
            work = run_groups(
                self._context.executor,
                self._next_request,
                self._filter_and_store,
                ask_again=self._changed,
            )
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
            if self._rows and not self._paused:  # it was ending just as the last rows came
                await self._open(self._rounds, {})
                await self._wait_for(round)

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

    def _wants_more(self, round: _Round) -> bool:
        keep = self._recipe.keep
        if self._bought:
            return True
        if self._exhausted or round.groups + round.unfinished >= self._limit:
            return False
        if keep is None:
            return True
        if self._in_waves:  # only a whole wave's pass rate sizes the next
            return round.kept < keep and bool(round.wave_left or not round.unfinished)
        # No more in flight than are likely to be needed, going by the share kept so far.
        likely = (keep - round.kept) * (round.groups + 1) / (round.kept + 1)
        return round.unfinished < math.ceil(likely)

    def _next_request(self) -> GroupRequest | None:
        round = next(filter(self._wants_more, self._rounds.values()), None)
        if round is None or self._paused or self._waits_for_format_verdict():
            return None
        if round.progress is None:
            self._begin(round)
        recipe, history = self._recipe, self._history
        while self._bought:
            index, failed_tries = self._bought.popleft()
            if due := self._rows.resume(index) if self._rows else self._at(index, failed_tries):
                return self._request(round, due._replace(failed_tries=failed_tries))
            assert self._context.waves is not None  # and its row has left the file
            self._context.waves.forget(group_id(self._context.run_id, index, failed_tries))
            if not self._wants_more(round):
                self._mark_complete_rounds()
                return None
        if self._in_waves and recipe.keep:
            if not round.unfinished:
                round.wave_left = wave_size(recipe.keep, round.kept, round.groups)
            round.wave_left -= 1
        retired_rows: set[int | None] = set()
        for due in self._due:
            if due is None:  # `wake` goes on
                return None
            if not history.is_retired(due.task):
                return self._request(round, due)
            # Since the file changed, rows may be stored under hashes that `env.task` does not give.
            retired_rows.add(due.task.row_number)
            met_all = self._rows and len(retired_rows) == self._context.env.size("train")
            if met_all or history.are_all_retired(self._ladder.level):
                log.warning("Every task is solved and retired.")
                break
            # A retired task uses up none of the further passes asked for.
            if self._rows:
                self._rows.pass_over()
            elif self._end is not None and self._end != self._target.size:
                self._end += 1
        self._exhausted = True
        self._mark_complete_rounds()
        return None

    def _by_index(self) -> Iterator[Due | None]:
        while True:
            index, failed_tries = next(self._position.free)  # a new round puts failed ones first
            if self._end is not None and index >= self._end:
                return
            yield self._at(index, failed_tries)

    def _at(self, index: int, failed_tries: int) -> Due:
        return Due(index, failed_tries, self._context.env.task(self._key(index)))

    def _key(self, index: int) -> TaskKey:
        return TaskKey(self._recipe.seed, "train", index, self._ladder.level)

    def _request(self, round: _Round, due: Due) -> GroupRequest:
        recipe, (index, failed_tries, task) = self._recipe, due
        round.unfinished += 1
        self._failed_tries[index] = failed_tries
        if self._rows:
            self._rows.note(index, task)
        # The same seed would give the same empty, filtered or invalid reply.
        is_redrawn = failed_tries and (recipe.filter.keep == "passed" or recipe.env.output_schema)
        return GroupRequest(
            group_id=group_id(self._context.run_id, index, failed_tries),
            round=round.number,
            key=self._key(index),
            task=task,
            sampling=recipe.sampling,
            seed_stream=f"try {failed_tries}" if is_redrawn else "sampling",
            screening=self._history.screening_plan(task),
        )

    def _waits_for_format_verdict(self) -> bool:
        """Bad replies are often the quick ones, so those in flight count too before it stops."""
        if not self.format_failures.are_too_many:
            return False
        if any(round.unfinished for round in self._rounds.values()):
            return True
        raise StoppedEarlyError(
            f"Stopped early, as {self.format_failures.describe()} To go on as it is, set "
            "max_format_error_rate=1."
        )

    def _begin(self, round: _Round) -> None:
        keep = self._recipe.keep
        units = ("passed", "tasks") if self._recipe.filter.keep == "passed" else ("kept", "groups")
        total, unit = self._total, units[0] if keep else units[1]
        round.progress = Progress(self._title(round.number), total, unit, done=self._done(round))
        if self._failed:  # a task whose request failed comes up again in the next round
            self._position.free = itertools.chain(sorted(self._failed), self._position.free)
            self._failed = []

    def _filter_and_store(self, group: Group) -> None:
        position, ladder, rollouts = self._position, self._ladder, group.rollouts
        round, index = self._rounds[group.request.round], group.request.key.index
        mark_group(rollouts, self._recipe.filter)
        mark_too_stale(rollouts, round.oldest_version)
        ladder.observe(rollouts[0].level, self._history.observe(rollouts))
        for rollout in rollouts:
            rollout.group_seq, rollout.ladder_level = position.next_seq, ladder.level
        group.journal_keys += [f"{NOTE}{index}"] * bool(self._rows)
        self._context.store_group(group)

        position.next_seq += 1
        failed_tries = self._failed_tries.pop(index)
        if all(rollout.status == "request_failed" for rollout in rollouts):
            self._failed.append((index, failed_tries + 1))
        round.unfinished -= 1
        round.groups += (answered := group.answered)
        round.failed += all(rollout.status != "ok" for rollout in rollouts)
        round.kept += any(rollout.kept for rollout in rollouts)
        round.rollouts += len(rollouts) * answered
        assert round.progress is not None
        round.progress.update(self._done(round), lambda: self._details(round))
        if not failed_tries:  # those that failed before are no fair sample
            self.format_failures.observe(rollouts)
        self._context.env.check_rows(rollouts)
        self._mark_complete_rounds()

    def _details(self, round: _Round) -> str:
        assert round.progress is not None
        details = f"{round.rollouts / round.progress.elapsed_s:.1f} rollouts/s"
        if self._recipe.filter.keep != "passed":
            details += f", {round.kept / max(1, round.groups):.0%} kept"
        elif self._context.env.score_kind != "none":
            details += f", {round.kept / max(1, round.groups):.0%} passed"
        details += f", {round.failed:,} failed" * bool(round.failed)
        return details + (f", level {self._ladder.level}" if self._ladder.level else "")

    def _mark_complete_rounds(self) -> None:
        for round in self._rounds.values():
            if not (round.complete.is_set() or round.unfinished or self._wants_more(round)):
                if round.progress is not None:
                    round.seconds = round.progress.elapsed_s
                    round.progress.close(finished=True)
                round.complete.set()

    def _done(self, round: _Round) -> int:
        return round.kept if self._recipe.keep else round.groups
