"""The evaluate stage: the newest policy on held-out tasks. It never moves the ladder."""

import dataclasses
from functools import partial

import polars as pl

from rollmill.pipeline.envs.task import Reply, Task, TaskKey, Verdict
from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.progress import Progress
from rollmill.pipeline.stages.evaluation_results import (
    OPPONENT,
    Evaluated,
    eval_id,
    evaluation_rows,
    stored_evaluation,
)
from rollmill.pipeline.stages.evaluation_set import EvaluationSet
from rollmill.pipeline.stages.groups import Group, GroupMaker, Order, Scoring
from rollmill.pipeline.stages.panel import GroupPanel
from rollmill.pipeline.stages.position import evaluation_position, group_id
from rollmill.pipeline.stages.scheduling import make_groups
from rollmill.pipeline.stages.workspace import Workspace
from rollmill.pipeline.store.policies import Policy
from rollmill.schemas.records import EvalRollout


def evaluate(workspace: Workspace, held_out: EvaluationSet, round_number: int) -> Evaluated:
    policy, opponent = workspace.policy(), workspace.opponent()
    sampler, scoring = _Sampler(workspace, held_out, round_number), None
    if opponent is not None:
        is_relative = workspace.env.score_kind == "relative"
        sampler.sample(opponent, OPPONENT, _left_for_the_duel if is_relative else None, None)
        scoring = _duel(workspace, held_out) if is_relative else None
    sampled = sampler.sample(policy, policy.version, scoring, opponent)

    result = stored_evaluation(workspace, held_out, policy.version)
    if result is None:
        failure = evaluation_rows(workspace, held_out, policy.version).select("error").tail(1)
        raise RollmillError(
            f"No evaluation task got a verdict. The last error: {failure.collect().item()}"
        )
    if sampled:
        values = {
            "win_rate" if result.kind == "relative" else "accuracy": result.overall.accuracy,
            "constant_baseline": result.overall.constant_baseline,
            "tasks": result.overall.tasks,
            **result.statistics,
        }
        metrics = workspace.metrics("evaluate", round_number, values, version=policy.version)
        workspace.writer.commit(metrics)
    return result


async def _left_for_the_duel(
    key: TaskKey, task: Task, replies: list[Reply], panel: GroupPanel
) -> list[Verdict]:
    return [Verdict(0.0)]


def _duel(workspace: Workspace, held_out: EvaluationSet) -> Scoring:
    """A relative score needs a second answer: the opponent's, to the same task."""
    rows = evaluation_rows(workspace, held_out, OPPONENT).filter(status="ok")
    columns = ("task_index", "rollout_id", "completion", pl.col("finish_reason") == "length")
    theirs = {index: rest for index, *rest in rows.select(*columns).collect().iter_rows()}

    async def scoring(
        key: TaskKey, task: Task, replies: list[Reply], panel: GroupPanel
    ) -> list[Verdict]:
        if key.index not in theirs:
            return [Verdict.failed("request_failed", "the opponent gave no answer to this task")]
        rollout_id, text, cut_off = theirs[key.index]
        panel = dataclasses.replace(panel, rollout_ids=[*panel.rollout_ids, rollout_id])
        return (await workspace.scorer.score(task, [*replies, Reply(text, cut_off)], panel))[:1]

    return scoring


@dataclasses.dataclass(frozen=True)
class _Sampler:
    workspace: Workspace
    held_out: EvaluationSet
    round: int

    def sample(
        self, policy: Policy, side: int | str, scoring: Scoring | None, opponent: Policy | None
    ) -> bool:
        """Returns whether any task was still missing."""
        workspace, tasks, name = self.workspace, self.held_out.tasks, eval_id(self.held_out, side)
        at = evaluation_position(workspace.folder, name)
        orders = []
        for index, failed_tries in at.free:
            if index >= len(tasks):
                break
            key = TaskKey(workspace.recipe.seed, "eval", index, tasks[index].level)
            orders.append(Order(group_id(f"{workspace.run_id}-{name}", index, failed_tries), key))
        if not orders:
            return False

        against = opponent.policy_id if opponent else None
        maker = GroupMaker(
            workspace,
            workspace.ready_engine(policy),
            self.held_out.sampling,
            self.round,
            lambda key: tasks[key.index],
            partial(
                EvalRollout, eval_id=name, eval_set=self.held_out.name, opponent_policy_id=against
            ),
            scoring,
            OPPONENT if side == OPPONENT else "sampling",
        )
        title = "Sampling the opponent" if side == OPPONENT else f"Evaluating policy {side}"
        done = before = len(tasks) - len(orders)
        waiting = iter(orders)
        with Progress(title, len(tasks), "tasks", done=done) as progress:

            def store(group: Group) -> None:
                nonlocal done
                for row in group.rows:
                    row.group_seq = at.next_seq
                workspace.store_group(group.task, group.rows, group.held)
                at.next_seq, done = at.next_seq + 1, done + 1
                progress.update(done, f"{(done - before) / progress.elapsed_s:.1f} tasks/s")

            def next_order(_: int) -> Order | None:
                return next(waiting, None)

            in_flight = workspace.recipe.policy.requests_in_flight
            workspace.loop.run(make_groups(maker.make, next_order, store, in_flight))
        workspace.writer.seal()
        return True
