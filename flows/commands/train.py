"""The commands that make and measure policies: `train`, `merge` and `evaluate`."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING

from rollmill.flows import summaries
from rollmill.flows.commands.importer import FileOptions
from rollmill.flows.commands.shared import (
    ALGOS,
    BatchOptions,
    BudgetOptions,
    EngineOptions,
    PolicyOptions,
    RayOptions,
    RecipeOptions,
    RunFolderCommand,
    ScoringOptions,
)
from rollmill.flows.display import CommandOutput, shell_path
from rollmill.flows.options import Command, argument, option

if TYPE_CHECKING:
    from rollmill.pipeline.run.context import RunContext
    from rollmill.pipeline.store.folder import RunFolder
    from rollmill.pipeline.store.run_settings import Invocation


class TrainCommand(PolicyOptions, FileOptions, RunFolderCommand):
    """Train a policy on stored rollouts, or on SFT or preference data."""

    command = "train"
    examples = (
        "runs/letters --algo grpo",
        "runs/teacher --algo sft --model HuggingFaceTB/SmolLM2-135M-Instruct",
        "alpaca.json --algo sft --model HuggingFaceTB/SmolLM2-135M-Instruct",
        "hf://datasets/OWNER/NAME --algo dpo --set 'train.devices=[0, 1]'",
        "runs/letters --set train.weights=all --ray auto",
    )

    runs: list[str] = argument(
        "RUN|FILE...", "a run folder; a file, folder or quoted glob; or hf://datasets/OWNER/NAME"
    )
    algo: str | None = option(
        "how to train (default: as the first run's recipe says, or as suits the first file)",
        choices=ALGOS,
        sets="train.algo",
    )
    ray: str | None = option(
        "train on the nodes of a Ray cluster: HOST:PORT, auto or off", "ADDRESS", sets="ray.address"
    )

    def prepared(self, invocation: Invocation, folder: RunFolder) -> Invocation:
        from rollmill.pipeline.run.training_files import with_parents

        return with_parents(invocation, self.runs, self.import_options(str(self.runs[0])), folder)

    def work(self, context: RunContext) -> CommandOutput:
        from rollmill.pipeline.run.health import stored_warnings
        from rollmill.pipeline.run.train import train_on_parents
        from rollmill.pipeline.store.sources import warn_of_parents

        warn_of_parents(context.invocation.parents)
        result = train_on_parents(context)
        warnings = stored_warnings(context)
        blocks = [*summaries.trained_blocks(result), *summaries.warning_blocks(warnings)]
        figures = asdict(result) | {"path": str(result.path), "warnings": warnings}
        return CommandOutput([*blocks, *summaries.next_steps(context)], figures)


class MergeCommand(Command):
    """Write a policy as a plain model."""

    command = "merge"
    examples = ("runs/trained --out models/mine",)

    policy: str = argument("POLICY", "a policy folder; a run, for its newest; or RUN:best")
    out: str | None = option("a new folder (default: under runs/)", "DIR")
    model: str | None = option("the base model, if it is not where the policy says", "MODEL")
    dtype: str = option(
        "16 bits round part of a small update away",
        choices=("float32", "bfloat16", "float16"),
        default="float32",
    )

    def execute(self) -> CommandOutput:
        from rollmill.pipeline.models.requirements import require_torch
        from rollmill.pipeline.run.opening import folder_for
        from rollmill.pipeline.store.run_settings import Invocation

        require_torch("Merging")
        from rollmill.pipeline.training.merge import merge

        folder = folder_for(self.out, Invocation("merge")).path
        merged = merge(self.policy, folder, model=self.model, dtype=self.dtype)
        text = f"Wrote {shell_path(merged)} as a plain {self.dtype} model to {shell_path(folder)}"
        return CommandOutput([text], out=folder)


class EvaluateCommand(
    RecipeOptions,
    EngineOptions,
    ScoringOptions,
    BudgetOptions,
    BatchOptions,
    RayOptions,
    RunFolderCommand,
):
    """Measure a model or a policy on held-out tasks."""

    command = "evaluate"
    examples = (
        "quickstart --policy runs/first/policies/0002",
        "letter-counting --set evaluation.file=tasks.csv --json",
    )
    has_json = True

    against: str | None = option(
        "compare, task by task, with this policy or `base`", "POLICY", sets="evaluation.against"
    )
    samples: int | None = option(
        "answers to each task, for pass@k (default: 1)", "K", sets="evaluation.samples"
    )

    def work(self, context: RunContext) -> CommandOutput:
        from rollmill.flows.evaluation_summaries import evaluated_blocks, evaluated_figures
        from rollmill.pipeline.run.evaluate import evaluate

        held_out = context.held_out
        assert held_out is not None
        result = evaluate(context, held_out, 0)
        where = {"model": context.recipe.policy.model, "out": str(context.folder.path)}
        figures = evaluated_figures(result) | where | {"trained_on": held_out.trained_on}
        blocks = evaluated_blocks(result, held_out.trained_on)
        return CommandOutput([*blocks, *summaries.next_steps(context)], figures)
