"""The evaluate stage: the newest policy on held-out tasks. It never moves the ladder."""

from dataclasses import dataclass
from functools import partial

import polars as pl

from rollmill.pipeline.envs.task import TaskKey
from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.progress import Progress
from rollmill.pipeline.stages.evaluation_set import EvaluationSet
from rollmill.pipeline.stages.groups import Group, GroupMaker, Order
from rollmill.pipeline.stages.position import evaluation_position, group_id
from rollmill.pipeline.stages.scheduling import make_groups
from rollmill.pipeline.stages.statistics import mean_with_margin, reply_statistics, wilson_interval
from rollmill.pipeline.stages.workspace import Workspace
from rollmill.pipeline.store.frames import scan
from rollmill.schemas.records import EvalRollout


@dataclass(frozen=True)
class Accuracy:
    accuracy: float
    interval: tuple[float, float]
    tasks: int
    constant_baseline: float | None
    """The accuracy of always giving `constant_answer`, the commonest right answer."""
    constant_answer: str | None


@dataclass(frozen=True)
class Evaluated:
    version: int
    policy_id: str
    overall: Accuracy
    by_level: dict[int, Accuracy]
    errors: int
    """Tasks without a verdict, which are in none of the figures."""
    statistics: dict[str, float]


def evaluate(workspace: Workspace, held_out: EvaluationSet, round_number: int) -> Evaluated:
    policy = workspace.policy()
    eval_id = f"{held_out.name}-v{policy.version}"
    sampled = _sample_missing(workspace, held_out, eval_id, round_number)
    result = stored_evaluation(workspace, held_out, policy.version)
    if result is None:
        failure = _rows(workspace, held_out, policy.version).select("error").tail(1).collect()
        raise RollmillError(f"No evaluation task got a verdict. The last error: {failure.item()}")
    if sampled:
        values = {
            "accuracy": result.overall.accuracy,
            "constant_baseline": result.overall.constant_baseline,
            "tasks": result.overall.tasks,
            **result.statistics,
        }
        metrics = workspace.metrics("evaluate", round_number, values, version=policy.version)
        workspace.writer.commit(metrics)
    return result


def stored_evaluation(
    workspace: Workspace, held_out: EvaluationSet, version: int
) -> Evaluated | None:
    rows = _rows(workspace, held_out, version)
    scored = rows.filter(pl.col("status") == "ok")
    table = scored.select("level", "score", "answer", "policy_id").collect()
    if table.is_empty():
        return None
    levels = table.drop_nulls("level").sort("level").partition_by("level")
    return Evaluated(
        version=version,
        policy_id=table["policy_id"][0],
        overall=_accuracy(table),
        by_level={part["level"][0]: _accuracy(part) for part in levels},
        errors=len(held_out.tasks) - len(table),
        statistics=reply_statistics(rows, workspace.env),
    )


def paired_gain(
    workspace: Workspace, held_out: EvaluationSet, before: int, after: int
) -> tuple[float, float | None] | None:
    """The change in accuracy between two versions on the same tasks, and its 95% margin."""
    old, new = (
        _rows(workspace, held_out, version).select("task_index", "score").drop_nulls()
        for version in (before, after)
    )
    both = new.join(old, on="task_index", suffix="_before")
    changes = both.select(pl.col("score") - pl.col("score_before")).collect().to_series()
    return mean_with_margin(changes) if len(changes) else None


def _rows(workspace: Workspace, held_out: EvaluationSet, version: int) -> pl.LazyFrame:
    rows = scan("evals", workspace.folder.parts("evals"))
    return rows.filter(pl.col("eval_id") == f"{held_out.name}-v{version}")


def _accuracy(table: pl.DataFrame) -> Accuracy:
    share = table["score"].sum() / len(table)
    answers = table["answer"].drop_nulls().value_counts().sort("count", "answer")
    answer, count = answers.row(-1) if len(answers) else (None, 0)
    baseline = count / len(table) if count else None
    return Accuracy(
        float(share), wilson_interval(float(share), len(table)), len(table), baseline, answer
    )


def _sample_missing(
    workspace: Workspace, held_out: EvaluationSet, eval_id: str, round_number: int
) -> bool:
    at = evaluation_position(workspace.folder, eval_id)
    prefix, tasks = f"{workspace.run_id}-{eval_id}", held_out.tasks
    orders = []
    for index, failed_tries in at.free:
        if index < len(tasks):
            key = TaskKey(workspace.recipe.seed, "eval", index, tasks[index].level)
            orders.append(Order(group_id(prefix, index, failed_tries), key))
        else:
            break
    if not orders:
        return False

    new_row = partial(EvalRollout, round=round_number, eval_id=eval_id, eval_set=held_out.name)
    maker = GroupMaker(workspace, held_out.sampling, lambda key: tasks[key.index], new_row)
    title = f"Evaluating policy {workspace.policy().version}"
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

        in_flight = workspace.recipe.policy.requests_in_flight
        workspace.loop.run(make_groups(maker, lambda _: next(waiting, None), store, in_flight))
    workspace.writer.seal()
    return True
