"""The Prefect flows. A task is a stage of a round; the run folder, not Prefect, holds the state.

Parameters are the commands' flags, and `set` maps dotted recipe fields to values.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any, Literal, TypeVar

from prefect import task
from prefect.cache_policies import NO_CACHE

from rollmill.flows import prefect_ui, summaries
from rollmill.flows.display import Block
from rollmill.flows.evaluation_summaries import (
    evaluated_blocks,
    evaluated_figures,
    milestone_blocks,
)
from rollmill.flows.jobs.outcome import Outcome
from rollmill.flows.jobs.stages import JOBS
from rollmill.flows.operated import operated_flow
from rollmill.flows.options import invocation_of
from rollmill.flows.prefect_folders import take_over
from rollmill.flows.prefect_keys import failures_without_keys
from rollmill.pipeline.recipe.training import Algo
from rollmill.pipeline.run.context import RunContext
from rollmill.pipeline.run.coverage import coverage_of
from rollmill.pipeline.run.opening import folder_for, open_run
from rollmill.pipeline.run.round_summary import summarise_round
from rollmill.pipeline.run.rounds import Rounds
from rollmill.pipeline.store.frames import scan

_T = TypeVar("_T")

EngineName = Literal["embedded", "vllm", "openai"]


@operated_flow("run")
def run(
    recipe: str = "quickstart",
    out: str | None = None,
    small: bool = False,
    engine: EngineName | None = None,
    base_url: str | list[str] | None = None,
    model: str | None = None,
    policy: str | None = None,
    rounds: int | None = None,
    groups: int | None = None,
    keep: int | None = None,
    group_size: int | None = None,
    level: int | None = None,
    tasks: str | None = None,
    judge_url: str | list[str] | None = None,
    judge_model: str | None = None,
    run_code_without_sandbox: bool | None = None,
    seed: int | None = None,
    set: dict[str, Any] | None = None,
    algo: Algo | None = None,
    max_staleness: int | None = None,
    no_train: bool | None = None,
    budget_tokens: int | None = None,
    budget_dollars: float | None = None,
    budget_hours: float | None = None,
    screen: bool | None = None,
    ray: str | None = None,
    mirror: str | None = None,
) -> Outcome:
    """Generate, train and evaluate, round after round."""
    with _opened("run", locals()) as context:
        plan = Rounds(context)
        if plan.evaluates_at_start():
            _stage("evaluate-start", lambda: plan.evaluate(0))
        for number in plan.unfinished():
            _round(context, plan, number)
        short = _short_rounds(context)
        if plan.trains:
            milestones = plan.milestones()
            blocks = milestone_blocks(milestones)
            stages = [{"stage": m.stage, **evaluated_figures(m.result)} for m in milestones]
            figures: dict[str, Any] = {"evaluations": stages}
        else:
            generated = summarise_round(context, None)
            blocks, figures = summaries.generated_blocks(generated), asdict(generated)
        coverage = coverage_of(context)
        blocks += [summaries.coverage_text(coverage), *summaries.next_steps(context)]
        figures["tasks"] = asdict(coverage)
        _publish(context, "summary", blocks)
    shortfall = f"Fewer groups were kept than asked for, in round {', '.join(map(str, short))}."
    return Outcome(
        blocks, figures, shortfall if short else None, context.folder.path
    ).unless_short()


@operated_flow("generate")
def generate(
    recipe: str = "letter-counting",
    out: str | None = None,
    small: bool = False,
    engine: EngineName | None = None,
    base_url: str | list[str] | None = None,
    model: str | None = None,
    policy: str | None = None,
    groups: int | None = None,
    keep: int | None = None,
    group_size: int | None = None,
    level: int | None = None,
    tasks: str | None = None,
    judge_url: str | list[str] | None = None,
    judge_model: str | None = None,
    run_code_without_sandbox: bool | None = None,
    seed: int | None = None,
    set: dict[str, Any] | None = None,
    budget_tokens: int | None = None,
    budget_dollars: float | None = None,
    budget_hours: float | None = None,
    screen: bool | None = None,
    ray: str | None = None,
    mirror: str | None = None,
) -> Outcome:
    """Sample, score, filter and store groups of answers."""
    return _one_stage("generate", locals())


@operated_flow("train")
def train(
    runs: list[str],
    algo: Algo | None = None,
    out: str | None = None,
    model: str | None = None,
    policy: str | None = None,
    seed: int | None = None,
    set: dict[str, Any] | None = None,
    mirror: str | None = None,
) -> Outcome:
    """Train a policy on the rollouts of stored runs or Hub datasets."""
    return _one_stage("train", locals())


@operated_flow("evaluate")
def evaluate(
    recipe: str = "quickstart",
    out: str | None = None,
    small: bool = False,
    engine: EngineName | None = None,
    base_url: str | list[str] | None = None,
    model: str | None = None,
    policy: str | None = None,
    against: str | None = None,
    level: int | None = None,
    tasks: str | None = None,
    judge_url: str | list[str] | None = None,
    judge_model: str | None = None,
    run_code_without_sandbox: bool | None = None,
    seed: int | None = None,
    set: dict[str, Any] | None = None,
    samples: int | None = None,
    budget_tokens: int | None = None,
    budget_dollars: float | None = None,
    budget_hours: float | None = None,
    ray: str | None = None,
    mirror: str | None = None,
) -> Outcome:
    """Measure a model or a policy on held-out tasks."""
    return _one_stage("evaluate", locals())


def _round(context: RunContext, plan: Rounds, number: int) -> None:
    blocks: list[Block] = []
    if plan.is_warm_start(number):
        count = _stage(f"round-{number}-demonstrate", lambda: plan.demonstrate(number))
        blocks.append(f"Stored {count:,} worked answers that the environment wrote.")
    else:
        generated = _stage(f"round-{number}-generate", lambda: plan.generate(number))
        blocks += summaries.generated_blocks(generated)
        if generated.short_by:
            context.record(context.metrics("round", number, {"short_by": generated.short_by}))
    if plan.trains:
        trained = _stage(f"round-{number}-train", lambda: plan.train(number))
        blocks += summaries.trained_blocks(trained) if trained else ["Nothing to learn from."]
    if plan.evaluates_after(number):
        evaluated = _stage(f"round-{number}-evaluate", lambda: plan.evaluate(number))
        blocks += evaluated_blocks(evaluated)
    _publish(context, f"round-{number}", blocks)
    plan.finish(number)


def _short_rounds(context: RunContext) -> list[int]:
    """Those of earlier starts too, or a retry would turn a short run into a Completed one."""
    metrics = scan("metrics", context.folder.parts("metrics"))
    recorded = metrics.filter(stage="round", name="short_by").collect()["round"].unique().sort()
    return [number for number in recorded if summarise_round(context, number).short_by]


def _one_stage(command: str, parameters: Mapping[str, Any]) -> Outcome:
    with _opened(command, parameters) as context:
        outcome = _stage(command, lambda: JOBS[command](context))
        _publish(context, command, outcome.blocks)
    return replace(outcome, out=context.folder.path).unless_short()


def _stage(name: str, work: Callable[[], _T]) -> _T:
    # Only the flow is retried, which opens the folder and the engines anew.
    @task(name=name, task_run_name=name, cache_policy=NO_CACHE, persist_result=False, retries=0)
    def stage() -> _T:
        with failures_without_keys():
            return work()

    return stage()


def _publish(context: RunContext, name: str, blocks: list[Block]) -> None:
    prefect_ui.show(name, blocks, f"rollmill-{context.run_id}-{name}", context.folder.path)


@contextmanager
def _opened(command: str, parameters: Mapping[str, Any]) -> Iterator[RunContext]:
    invocation = invocation_of(command, parameters)
    folder = folder_for(parameters["out"], invocation)
    with open_run(invocation, folder) as context:
        take_over(folder.path)
        yield context
