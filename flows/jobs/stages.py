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
from rollmill.pipeline.run import evaluate, generate, score, train
from rollmill.pipeline.run.context import RunContext
from rollmill.pipeline.run.opening import folder_for, open_run
from rollmill.pipeline.run.round_summary import Generated
from rollmill.pipeline.store.folder import RunFolder
from rollmill.pipeline.store.lineage import warn_of_parents


def one_stage(command: str, options: Mapping[str, Any]) -> Outcome:
    invocation = invocation_of(command, options)
    folder = folder_for(options["out"], invocation)
    with saying_how_to_resume(folder), open_run(invocation, folder) as context:
        return replace(JOBS[command](context), out=folder.path)


@contextmanager
def saying_how_to_resume(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        hint = f"To resume, repeat the command with --out {shlex.quote(str(folder.path))}"
        raise KeyboardInterrupt(hint if folder.is_run() else "") from None


def generate_job(context: RunContext) -> Outcome:
    result = generate.generate(context)
    generated, tasks = result.generated, result.coverage
    if not result.is_budget_spent:
        _require_a_verdict(context, generated)
    covered = summaries.coverage_text(tasks)
    if tasks.total and tasks.left and not result.shortfall:
        flags = f"--groups {result.target.first_pass.groups}"
        flags += " --set keep=null" * bool(context.recipe.keep)
        covered += f" The same --out with {flags} does the rest."
    blocks = [covered, *summaries.generated_blocks(generated), *summaries.next_steps(context)]
    return Outcome(blocks, asdict(generated) | {"tasks": asdict(tasks)}, result.shortfall)


def _require_a_verdict(context: RunContext, result: Generated) -> None:
    if result.groups and result.failed_rollouts == result.rollouts:
        run = shown(context.folder.path)
        raise RollmillError(
            f"The answers are stored, but none got a verdict. `rollmill query {run} errors` says "
            f"why, and `rollmill rescore {run}` scores them again."
        )


def train_job(context: RunContext) -> Outcome:
    warn_of_parents(context.invocation.parents)
    result = train.train_on_parents(context)
    figures = asdict(result) | {"path": str(result.path)}
    return Outcome([*summaries.trained_blocks(result), *summaries.next_steps(context)], figures)


def evaluate_job(context: RunContext) -> Outcome:
    held_out = context.held_out
    assert held_out is not None
    result = evaluate.evaluate(context, held_out, 0)
    where = {"model": context.recipe.policy.model, "out": str(context.folder.path)}
    figures = evaluated_figures(result) | where | {"trained_on": held_out.trained_on}
    blocks = evaluated_blocks(result, held_out.trained_on)
    return Outcome([*blocks, *summaries.next_steps(context)], figures)


def score_job(context: RunContext) -> Outcome:
    stage = score.score if context.invocation.command == "score" else score.rescore
    result = stage(context)
    _require_a_verdict(context, result)
    blocks = summaries.generated_blocks(result, "Scored")
    return Outcome([*blocks, *summaries.next_steps(context)], asdict(result))


def calibrate_job(context: RunContext) -> Outcome:
    from rollmill.pipeline.run.calibrate import calibrate

    result = calibrate(context)
    blocks = [*summaries.calibrated_blocks(asdict(result)), *summaries.next_steps(context)]
    return Outcome(blocks, asdict(result))


JOBS = {
    "generate": generate_job,
    "train": train_job,
    "evaluate": evaluate_job,
    "score": score_job,
    "rescore": score_job,
    "calibrate": calibrate_job,
}
