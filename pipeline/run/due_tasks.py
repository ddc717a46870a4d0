"""The tasks that a run samples next, at the curriculum's level, and the requests for them."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator

from rollmill.pipeline.curriculum.history import TaskHistory
from rollmill.pipeline.curriculum.ladder import Ladder
from rollmill.pipeline.envs.task import TaskKey
from rollmill.pipeline.rollouts.group import Group, GroupRequest, failed_tries, group_id
from rollmill.pipeline.run.context import RunContext
from rollmill.pipeline.run.coverage import Target
from rollmill.pipeline.run.position import Counts, Position, run_position
from rollmill.pipeline.run.retries import retry_condition
from rollmill.pipeline.run.row_queue import NOTE, Due

log = logging.getLogger(__name__)


class DueTasks:
    def __init__(self, context: RunContext, target: Target, most: int | None) -> None:
        self._context, self._recipe = context, context.recipe
        self._target, self._end, self._rows = target, target.end, target.rows
        self.ladder = Ladder(self._recipe.curriculum, context.env.levels)
        self._history = TaskHistory(self._recipe, context.env, context.folder)
        if rows := target.rows:
            counts = defaultdict(Counts, {0: Counts(rows.answered, rows.kept)})
            self.position = Position(counts, rows.next_seq, iter(()))
            limit = min(filter(None, (target.most, target.keep, most)), default=None)
            self._due = rows.due(limit, target.end)
        else:
            self.position = run_position(
                context.folder, self.ladder, self._history.first, retry_condition(context)
            )
            self._due = self._by_index()
        self._failed: list[tuple[int, int]] = []
        """The task indices whose request failed in this round, each with its failed tries."""
        self.are_exhausted = False

    def take_next(self) -> Due | None:
        """None if they are exhausted, or more of the file has to be read first."""
        history, retired_rows = self._history, set[int | None]()
        for due in self._due:
            if due is None or not history.is_retired(due.task):
                return due
            # Since the file changed, rows may be stored under hashes that `env.task` does not give.
            retired_rows.add(due.task.row_number)
            met_all = self._rows and len(retired_rows) == self._context.env.size("train")
            if met_all or history.are_all_retired(self.ladder.level):
                log.warning("Every task is solved and retired.")
                break
            # A retired task uses up none of the further passes asked for.
            if self._rows:
                self._rows.pass_over()
            elif self._end is not None and self._end != self._target.size:
                self._end += 1
        self.are_exhausted = True
        return None

    def take_out(self, indices: Collection[int], is_taken: Callable[[int, int], bool]) -> None:
        """Offers those of them that have no stored answer, each with its failed tries."""
        last, rest = max(indices, default=-1), []
        for own in self.position.free:
            if own[0] not in indices or not is_taken(*own):
                rest.append(own)
            if own[0] >= last:
                break
        self.position.free = itertools.chain(rest, self.position.free)

    def resume(self, index: int, tries: int) -> Due | None:
        """One that an earlier start left unfinished, unless its row has left the file."""
        due = self._rows.resume(index) if self._rows else self._at(index, tries)
        return due and due._replace(failed_tries=tries)

    def retry_failed(self) -> None:
        if self._failed:
            self.position.free = itertools.chain(sorted(self._failed), self.position.free)
            self._failed = []

    def request(self, due: Due, round_number: int) -> GroupRequest:
        recipe, (index, tries, task) = self._recipe, due
        if self._rows:
            self._rows.note(index, task)
        # The same seed would give the same empty, filtered or invalid reply.
        is_redrawn = tries and (recipe.filter.keep == "passed" or recipe.env.output_schema)
        return GroupRequest(
            group_id=group_id(self._context.run_id, index, tries),
            round=round_number,
            key=self._key(index),
            task=task,
            sampling=recipe.sampling,
            seed_stream=f"try {tries}" if is_redrawn else "sampling",
            screening=self._history.screening_plan(task),
        )

    def observe(self, group: Group) -> None:
        """A filtered group that is about to be stored. It gets its place in the run's order."""
        rollouts, index = group.rollouts, group.request.key.index
        self.ladder.observe(rollouts[0].level, self._history.observe(rollouts))
        for rollout in rollouts:
            rollout.group_seq, rollout.ladder_level = self.position.next_seq, self.ladder.level
        self.position.next_seq += 1
        group.journal_keys += [f"{NOTE}{index}"] * bool(self._rows)
        if all(rollout.status == "request_failed" for rollout in rollouts):
            self._failed.append((index, failed_tries(group.request.group_id) + 1))

    def _by_index(self) -> Iterator[Due | None]:
        while True:
            index, tries = next(self.position.free)  # a new round puts failed ones first
            if self._end is not None and index >= self._end:
                return
            yield self._at(index, tries)

    def _at(self, index: int, tries: int) -> Due:
        return Due(index, tries, self._context.env.task(self._key(index)))

    def _key(self, index: int) -> TaskKey:
        return TaskKey(self._recipe.seed, "train", index, self.ladder.level)
