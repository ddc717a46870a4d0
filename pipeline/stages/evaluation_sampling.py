"""Samples the answers that an evaluation still lacks, for a policy or for its opponent."""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from rollmill.pipeline.envs.task import Reply, Task, TaskKey, Verdict
from rollmill.pipeline.progress import Progress
from rollmill.pipeline.sampling.engine import Engine
from rollmill.pipeline.stages.evaluation_results import OPPONENT, eval_id
from rollmill.pipeline.stages.evaluation_set import EvaluationSet
from rollmill.pipeline.stages.format_failures import FormatFailures
from rollmill.pipeline.stages.groups import Group, GroupMaker, Order
from rollmill.pipeline.stages.panel import GroupPanel
from rollmill.pipeline.stages.position import group_id
from rollmill.pipeline.stages.scheduling import make_groups
from rollmill.pipeline.stages.site import Site
from rollmill.pipeline.stages.workspace import Workspace
from rollmill.pipeline.store.policies import Policy
from rollmill.pipeline.store.views import connect
from rollmill.schemas.records import EvalRollout, Rollout

log = logging.getLogger(__name__)

NumberedScoring = Callable[[Site, Task, dict[int, Reply], GroupPanel], Awaitable[list[Verdict]]]
"""Is given a task's replies by their `sample_index`. It may be pickled, with all that it holds."""

_STORED = """
SELECT task_index, count(DISTINCT group_seq), max(group_seq),
       list(sample_index) FILTER (status NOT IN ('request_failed', 'judge_error', 'sandbox_error'))
FROM evals WHERE eval_id = ? GROUP BY task_index
"""


@dataclass(frozen=True)
class _Gap:
    """The answers to one task that were never asked for, or that failed for a passing cause."""

    task_index: int
    sample_indices: list[int]
    earlier_tries: int


class _PlainGroupMaker(GroupMaker):
    def _primed_index(self, draft: object) -> None:
        """A primed answer would measure the prompt, not the policy."""


@dataclass(frozen=True)
class EvaluationSampler:
    workspace: Workspace
    held_out: EvaluationSet
    round: int
    side: int | str
    scoring_of: Callable[[int], NumberedScoring] | None
    """By a task's index, in place of the environment's own."""
    opponent_policy_id: str | None = None

    def sample(self, policy: Policy) -> bool:
        """Returns whether any answer was still missing."""
        workspace, total = self.workspace, len(self.held_out.tasks)
        gaps, next_seq = self._gaps()
        if not gaps:
            return False

        engine, waiting, workshop = workspace.ready_engine(policy), iter(gaps), workspace.workshop
        is_opponent = self.side == OPPONENT
        title = "Sampling the opponent" if is_opponent else f"Evaluating policy {self.side}"
        done = before = total - len(gaps)
        failures = FormatFailures(workspace.env, workspace.recipe.max_format_error_rate)
        # A model that a `run` is yet to teach, or an opponent, may well fail the format.
        may_warn = workspace.invocation.command == "evaluate" and not is_opponent
        with Progress(title, total, "tasks", done=done) as progress:

            def make(gap: _Gap, on_sampled: Callable[[], None]) -> Awaitable[Group]:
                return workshop.make(self._maker(engine, gap), self._order(gap), on_sampled)

            def store(group: Group) -> None:
                nonlocal done, next_seq, may_warn
                for row in group.rows:
                    row.group_seq = next_seq
                workspace.store_group(group.task, group.rows, group.held)
                next_seq, done = next_seq + 1, done + 1
                progress.update(done, f"{(done - before) / progress.elapsed_s:.1f} tasks/s")
                workspace.env.check_rows(group.rows)
                failures.observe(group.rows)
                if may_warn and failures.are_too_many:
                    log.warning("So far, %s", failures.describe())
                    may_warn = False

            def next_gap(_: int) -> _Gap | None:
                return next(waiting, None)

            workspace.loop.run(make_groups(make, next_gap, store, workshop.capacity))
        workspace.writer.seal()
        return True

    @property
    def _name(self) -> str:
        return eval_id(self.held_out, self.side)

    def _gaps(self) -> tuple[list[_Gap], int]:
        """With the next `group_seq`."""
        with connect(self.workspace.folder) as database:
            rows = database.execute(_STORED, [self._name]).fetchall()
        stored = {index: (tries, settled or []) for index, tries, _, settled in rows}
        gaps = []
        for index in range(len(self.held_out.tasks)):
            tries, settled = stored.get(index, (0, []))
            if missing := sorted(set(range(self.held_out.samples)).difference(settled)):
                gaps.append(_Gap(index, missing, tries))
        return gaps, max((last_seq + 1 for _, _, last_seq, _ in rows), default=0)

    def _order(self, gap: _Gap) -> Order:
        index, prefix = gap.task_index, f"{self.workspace.run_id}-{self._name}"
        key = TaskKey(self.workspace.recipe.seed, "eval", index, self.held_out.tasks[index].level)
        return Order(group_id(prefix, index, gap.earlier_tries), key)

    def _maker(self, engine: Engine, gap: _Gap) -> GroupMaker:
        """Of a group that holds only the gap's answers, under their own numbers."""
        held_out, own_scoring = self.held_out, self.scoring_of and self.scoring_of(gap.task_index)
        # The next two functions may go to a worker, so they hold neither `self` nor `held_out`.
        name, set_name, opponent = self._name, held_out.name, self.opponent_policy_id
        number_of: dict[str, int] = {}

        def recast(plain: Rollout) -> EvalRollout:
            row = EvalRollout(eval_id=name, eval_set=set_name, **vars(plain))
            row.opponent_policy_id = opponent
            row.sample_index = number_of[row.rollout_id] = gap.sample_indices[row.sample_index]
            return row

        def scoring(
            site: Site, key: TaskKey, task: Task, replies: list[Reply], panel: GroupPanel
        ) -> Awaitable[list[Verdict]]:
            assert own_scoring is not None
            numbers = [number_of[rollout_id] for rollout_id in panel.rollout_ids]
            return own_scoring(site, task, dict(zip(numbers, replies, strict=True)), panel)

        stream = OPPONENT if self.side == OPPONENT else "sampling"
        if len(gap.sample_indices) < held_out.samples:
            stream += f"-{gap.earlier_tries}"  # the first seeds would repeat the stored answers
        return _PlainGroupMaker(
            self.workspace,
            engine,
            held_out.sampling.model_copy(update={"group_size": len(gap.sample_indices)}),
            self.round,
            lambda key: held_out.tasks[key.index],
            recast,
            scoring if own_scoring else None,
            stream,
        )
