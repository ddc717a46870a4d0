"""The commands that do one stage in an open run."""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

from rollmill.flows import summaries
from rollmill.flows.evaluation_summaries import evaluated_blocks, evaluated_figures
from rollmill.flows.jobs.outcome import Outcome
from rollmill.flows.options import invocation_of
from rollmill.flows.typed import shown
from rollmill.pipeline.errors import RollmillError
from rollmill.pipeline.stages import evaluate, generate, rescore, score, train
from rollmill.pipeline.stages.coverage import coverage_of, target_of
from rollmill.pipeline.stages.opening import folder_for, open_workspace
from rollmill.pipeline.stages.round_summary import Generated, summarise_round
from rollmill.pipeline.stages.spending import BudgetSpentError
from rollmill.pipeline.stages.workspace import Workspace
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.lineage import warn_of_parents


def one_stage(command: str, options: Mapping[str, Any]) -> Outcome:
    invocation = invocation_of(command, options)
    folder = folder_for(options["out"], invocation)
    with saying_how_to_resume(folder), open_workspace(invocation, folder) as workspace:
        return replace(JOBS[command](workspace), out=folder.path)


@contextmanager
def saying_how_to_resume(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        hint = f"To resume, repeat the command with --out {shlex.quote(str(folder.path))}"
        raise KeyboardInterrupt(hint if folder.is_run() else "") from None


def generate_job(workspace: Workspace) -> Outcome:
    try:
        result = generate.generate(workspace)
        _require_a_verdict(workspace, result)
        shortfall = _shortfall(workspace, result)
    except BudgetSpentError as stop:
        workspace.writer.seal()
        result, shortfall = summarise_round(workspace, 0), str(stop)
    tasks = coverage_of(workspace)
    target = target_of(workspace)
    if tasks.done < min(tasks.failed, target.keep or target.groups) and not shortfall:
        shortfall = f"{tasks.failed:,} tasks got no verdict, and only {tasks.done:,} did."
    covered = summaries.coverage_text(tasks)
    if tasks.total and tasks.left and not shortfall:
        flags = f"--groups {workspace.first_pass.groups}"
        flags += " --set keep=null" * bool(workspace.recipe.keep)
        covered += f" The same --out with {flags} does the rest."
    blocks = [covered, *summaries.generated_blocks(result)]
    figures = asdict(result) | {"tasks": asdict(tasks)}
    return Outcome([*blocks, *summaries.next_steps(workspace)], figures, shortfall)


def _shortfall(workspace: Workspace, result: Generated) -> str | None:
    if result.short_by:
        return (
            f"Only {result.kept} of the {workspace.recipe.keep} groups asked for were kept within "
            f"{result.groups} sampled. The same --out with a higher --groups goes on."
        )
    if left := generate.tasks_left_by_failures(workspace):
        return f"The requests for {left} tasks failed. The same --out tries them again."
    return None


def _require_a_verdict(workspace: Workspace, result: Generated) -> None:
    if result.groups and result.failed_rollouts == result.rollouts:
        run = shown(workspace.folder.path)
        raise RollmillError(
            f"The answers are stored, but none got a verdict. `rollmill query {run} errors` says "
            f"why, and `rollmill rescore {run}` scores them again."
        )


def train_job(workspace: Workspace) -> Outcome:
    warn_of_parents(workspace.invocation.parents)
    result = train.train_on_parents(workspace)
    figures = asdict(result) | {"path": str(result.path)}
    return Outcome([*summaries.trained_blocks(result), *summaries.next_steps(workspace)], figures)


def evaluate_job(workspace: Workspace) -> Outcome:
    held_out = workspace.evaluation_set
    result = evaluate.evaluate(workspace, held_out, 0)
    where = {"model": workspace.recipe.policy.model, "out": str(workspace.folder.path)}
    figures = evaluated_figures(result) | where | {"trained_on": held_out.trained_on}
    blocks = evaluated_blocks(result, held_out.trained_on)
    return Outcome([*blocks, *summaries.next_steps(workspace)], figures)


def score_job(workspace: Workspace) -> Outcome:
    stage = score.score if workspace.invocation.command == "score" else rescore.rescore
    result = stage(workspace)
    _require_a_verdict(workspace, result)
    blocks = summaries.generated_blocks(result, "Scored")
    return Outcome([*blocks, *summaries.next_steps(workspace)], asdict(result))


def calibrate_job(workspace: Workspace) -> Outcome:
    from rollmill.pipeline.stages.calibrate import calibrate

    result = calibrate(workspace)
    blocks = [*summaries.calibrated_blocks(asdict(result)), *summaries.next_steps(workspace)]
    return Outcome(blocks, asdict(result))


JOBS = {
    "generate": generate_job,
    "train": train_job,
    "evaluate": evaluate_job,
    "score": score_job,
    "rescore": score_job,
    "calibrate": calibrate_job,
}
