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
from rollmill.pipeline.run.opening import folder_for, open_run
from rollmill.pipeline.run.rounds import RoundHooks, RoundResult, run_rounds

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
        result = run_rounds(context, _PrefectHooks(context))
        short, coverage = result.short_rounds, result.coverage
        if result.generated is None:
            blocks = milestone_blocks(result.milestones)
            stages = [{"stage": m.stage, **evaluated_figures(m.result)} for m in result.milestones]
            figures: dict[str, Any] = {"evaluations": stages}
        else:
            blocks, figures = summaries.generated_blocks(result.generated), asdict(result.generated)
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


class _PrefectHooks(RoundHooks):
    """Shows each stage as a task, and each round as an artifact."""

    def __init__(self, context: RunContext) -> None:
        self._context = context

    def run_stage(self, name: str, stage: Callable[[int], _T], number: int) -> _T:
        return _stage(name, lambda: stage(number))

    def on_round_end(self, result: RoundResult) -> None:
        blocks: list[Block] = []
        if result.generated:
            blocks += summaries.generated_blocks(result.generated)
        else:
            blocks.append(
                f"Stored {result.demonstrated:,} worked answers that the environment wrote."
            )
        if result.trained:
            blocks += summaries.trained_blocks(result.trained)
        elif self._context.recipe.train.enabled:
            blocks.append("Nothing to learn from.")
        if result.evaluated:
            blocks += evaluated_blocks(result.evaluated)
        _publish(self._context, f"round-{result.number}", blocks)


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
