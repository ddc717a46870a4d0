"""The commands that score without sampling: `score`, `rescore`, `validate` and `calibrate`."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from rollmill.flows import summaries
from rollmill.flows.commands.generate import require_a_verdict
from rollmill.flows.commands.shared import (
    BatchOptions,
    BudgetOptions,
    RecipeCommand,
    RecipeOptions,
    RunFolderCommand,
    ScoringOptions,
    SizeOptions,
)
from rollmill.flows.display import Block, CommandOutput, TextTable, as_text
from rollmill.flows.options import REQUIRED, argument, option
from rollmill.pipeline.errors import InputError

if TYPE_CHECKING:
    from rollmill.pipeline.run.context import RunContext
    from rollmill.pipeline.run.round_summary import Generated
    from rollmill.pipeline.store.sources import RunSource


class ScoreCommand(RecipeOptions, ScoringOptions, BudgetOptions, BatchOptions, RunFolderCommand):
    """Grade completions that were made elsewhere."""

    command = "score"
    examples = (
        "math --tasks answers.jsonl",
        "philosophy --tasks answers.csv --judge-url http://localhost:8000/v1 --judge-model NAME",
    )

    def work(self, context: RunContext) -> CommandOutput:
        from rollmill.pipeline.run.score import score

        return _scored(context, score(context))


class RescoreCommand(SizeOptions, ScoringOptions, BudgetOptions, BatchOptions, RunFolderCommand):
    """Apply a new scorer or filter to a run's samples, in a new run."""

    command = "rescore"
    examples = (
        "runs/letters --set filter.max_pass_rate=0.95",
        "runs/essays --recipe stricter.yaml",
    )

    run: str = argument("RUN", "a run folder")
    recipe: str | None = option("take env, judge and filter from this recipe", "RECIPE")

    def parents(self) -> tuple[RunSource, ...]:
        from rollmill.pipeline.store.folder import RunFolder

        return (RunFolder.existing(self.run),)

    def work(self, context: RunContext) -> CommandOutput:
        from rollmill.pipeline.run.score import rescore

        return _scored(context, rescore(context))


def _scored(context: RunContext, result: Generated) -> CommandOutput:
    require_a_verdict(context, result)
    blocks = summaries.generated_blocks(context, result, "Scored")
    return CommandOutput([*blocks, *summaries.next_steps(context)], asdict(result))


class ValidateCommand(RecipeOptions, ScoringOptions, RecipeCommand):
    """Check an environment without a model."""

    command = "validate"
    examples = ("mine.yaml", "math --tasks sums.csv")

    def execute(self) -> CommandOutput:
        from rollmill.pipeline.run.validate import validate
        from rollmill.pipeline.store.run_settings import resolve

        checks = validate(resolve(self.invocation(), None)[1])
        rows = [[check.name, check.outcome, check.detail] for check in checks]
        table = TextTable(["check", "outcome", "detail"], rows)
        if failed := [check.name for check in checks if check.outcome == "failed"]:
            message = f"The environment failed these checks: {'; '.join(failed)}."
            raise InputError(message, summary=as_text([table]))
        return CommandOutput([table], {check.name: check.outcome for check in checks})


class CalibrateCommand(
    RecipeOptions, ScoringOptions, BudgetOptions, BatchOptions, RunFolderCommand
):
    """Measure a judge against labelled pairs."""

    command = "calibrate"
    examples = ("philosophy --small --labels pairs.jsonl",)
    has_json = True

    labels: str = option("the labelled pairs", "FILE", default=REQUIRED, sets="labels")

    def work(self, context: RunContext) -> CommandOutput:
        from rollmill.pipeline.run.calibrate import calibrate

        figures = asdict(calibrate(context))
        blocks = [*_calibration_blocks(figures), *summaries.next_steps(context)]
        return CommandOutput(blocks, figures)


def _calibration_blocks(figures: dict[str, Any]) -> list[Block]:
    def cell(name: str, value: Any) -> str:
        if isinstance(value, list | tuple):
            return " to ".join(map(summaries.percent, value))
        if isinstance(value, float):
            return f"{value:.3f}" if name == "kappa" else summaries.percent(value)
        return "" if value is None else str(value)

    rows = [[k.replace("_", " "), cell(k, v)] for k, v in figures.items() if k != "warnings"]
    return [TextTable(["measure", "value"], rows), *(f"Warning: {w}" for w in figures["warnings"])]
