"""Samples the answers that an evaluation still lacks, for a policy or for its opponent."""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from rollmill.pipeline.engines.base import Engine
from rollmill.pipeline.envs.task import Task, TaskKey
from rollmill.pipeline.evaluation.held_out import EvaluationSet
from rollmill.pipeline.evaluation.results import OPPONENT, eval_id
from rollmill.pipeline.models.policy import Policy
from rollmill.pipeline.progress import Progress
from rollmill.pipeline.rollouts.context import RolloutContext
from rollmill.pipeline.rollouts.format_failures import FormatFailures
from rollmill.pipeline.rollouts.group import Group, GroupRunner, Order
from rollmill.pipeline.rollouts.judge_client import GroupJudgeClient
from rollmill.pipeline.rollouts.position import group_id
from rollmill.pipeline.rollouts.scheduler import make_groups
from rollmill.pipeline.run.context import RunContext
from rollmill.pipeline.scoring.verdict import Reply, Verdict
from rollmill.pipeline.store.views import connect
from rollmill.schemas.records import EvalRollout, Rollout

log = logging.getLogger(__name__)

NumberedScoring = Callable[
    [RolloutContext, Task, dict[int, Reply], GroupJudgeClient], Awaitable[list[Verdict]]
]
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


class _PlainGroupMaker(GroupRunner):
    def _primed_index(self, draft: object) -> None:
        """A primed answer would measure the prompt, not the policy."""


@dataclass(frozen=True)
class EvaluationSampler:
    context: RunContext
    held_out: EvaluationSet
    round: int
    side: int | str
    scoring_of: Callable[[int], NumberedScoring] | None
    """By a task's index, in place of the environment's own."""
    opponent_policy_id: str | None = None

    def sample(self, policy: Policy) -> bool:
        """Returns whether any answer was still missing."""
        context, total = self.context, len(self.held_out.tasks)
        gaps, next_seq = self._gaps()
        if not gaps:
            return False

        engine, waiting, workshop = context.ready_engine(policy), iter(gaps), context.workshop
        is_opponent = self.side == OPPONENT
        title = "Sampling the opponent" if is_opponent else f"Evaluating policy {self.side}"
        done = before = total - len(gaps)
        failures = FormatFailures(context.env, context.recipe.max_format_error_rate)
        # A model that a `run` is yet to teach, or an opponent, may well fail the format.
        may_warn = context.invocation.command == "evaluate" and not is_opponent
        with Progress(title, total, "tasks", done=done) as progress:

            def make(gap: _Gap, on_sampled: Callable[[], None]) -> Awaitable[Group]:
                return workshop.make(self._maker(engine, gap), self._order(gap), on_sampled)

            def store(group: Group) -> None:
                nonlocal done, next_seq, may_warn
                for row in group.rows:
                    row.group_seq = next_seq
                context.store_group(group.task, group.rows, group.held)
                next_seq, done = next_seq + 1, done + 1
                progress.update(done, f"{(done - before) / progress.elapsed_s:.1f} tasks/s")
                context.env.check_rows(group.rows)
                failures.observe(group.rows)
                if may_warn and failures.are_too_many:
                    log.warning("So far, %s", failures.describe())
                    may_warn = False

            def next_gap(_: int) -> _Gap | None:
                return next(waiting, None)

            context.loop.run(make_groups(make, next_gap, store, workshop.capacity))
        context.writer.seal()
        return True

    @property
    def _name(self) -> str:
        return eval_id(self.held_out, self.side)

    def _gaps(self) -> tuple[list[_Gap], int]:
        """With the next `group_seq`."""
        with connect(self.context.folder) as database:
            rows = database.execute(_STORED, [self._name]).fetchall()
        stored = {index: (tries, settled or []) for index, tries, _, settled in rows}
        gaps = []
        for index in range(len(self.held_out.tasks)):
            tries, settled = stored.get(index, (0, []))
            if missing := sorted(set(range(self.held_out.samples)).difference(settled)):
                gaps.append(_Gap(index, missing, tries))
        return gaps, max((last_seq + 1 for _, _, last_seq, _ in rows), default=0)

    def _order(self, gap: _Gap) -> Order:
        index, prefix = gap.task_index, f"{self.context.run_id}-{self._name}"
        key = TaskKey(self.context.recipe.seed, "eval", index, self.held_out.tasks[index].level)
        return Order(group_id(prefix, index, gap.earlier_tries), key)

    def _maker(self, engine: Engine, gap: _Gap) -> GroupRunner:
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
            context: RolloutContext,
            key: TaskKey,
            task: Task,
            replies: list[Reply],
            judge_client: GroupJudgeClient,
        ) -> Awaitable[list[Verdict]]:
            assert own_scoring is not None
            numbers = [number_of[rollout_id] for rollout_id in judge_client.rollout_ids]
            return own_scoring(
                context, task, dict(zip(numbers, replies, strict=True)), judge_client
            )

        stream = OPPONENT if self.side == OPPONENT else "sampling"
        if len(gap.sample_indices) < held_out.samples:
            stream += f"-{gap.earlier_tries}"  # the first seeds would repeat the stored answers
        return _PlainGroupMaker(
            self.context,
            engine,
            held_out.sampling.model_copy(update={"group_size": len(gap.sample_indices)}),
            self.round,
            lambda key: held_out.tasks[key.index],
            recast,
            scoring if own_scoring else None,
            stream,
        )
