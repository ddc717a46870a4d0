"""`rollmill generate`, and `estimate`, which samples the first groups of such a run."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from rollmill.flows import summaries
from rollmill.flows.commands.shared import (
    AmountOptions,
    BatchOptions,
    BudgetOptions,
    EngineOptions,
    RayOptions,
    RecipeOptions,
    RunFolderCommand,
    ScoringOptions,
)
from rollmill.flows.display import Block, CommandOutput, TextTable, shell_path, suggestions
from rollmill.flows.options import option
from rollmill.pipeline.errors import InputError, RollmillError

if TYPE_CHECKING:
    from rollmill.pipeline.run.context import RunContext
    from rollmill.pipeline.run.round_summary import Generated
    from rollmill.pipeline.store.run_settings import Invocation


class GenerateCommand(
    RecipeOptions,
    AmountOptions,
    EngineOptions,
    ScoringOptions,
    BudgetOptions,
    BatchOptions,
    RayOptions,
    RunFolderCommand,
):
    """Sample, score, filter and store groups of answers."""

    command = "generate"
    examples = (
        "letter-counting --small --groups 50",
        "letter-counting --base-url http://localhost:8000/v1 --keep 1000",
        "letter-counting --engine openai --model gpt-4.1-mini --level 5 --groups 20",
    )

    def work(self, context: RunContext) -> CommandOutput:
        from rollmill.pipeline.run.generate import generate

        result = generate(context)
        generated, tasks = result.generated, result.coverage
        if not result.is_budget_spent:
            require_a_verdict(context, generated)
        covered = summaries.coverage_text(tasks)
        if tasks.total and tasks.left and not result.shortfall:
            flags = f"--groups {result.target.groups_in_one_pass}"
            flags += " --set keep=null" * bool(context.recipe.keep)
            covered += f" The same --out with {flags} does the rest."
        blocks = [
            covered,
            *summaries.generated_blocks(context, generated),
            *summaries.next_steps(context),
        ]
        figures = {"tasks": asdict(tasks), "budget_spent": result.is_budget_spent}
        return CommandOutput(blocks, asdict(generated) | figures, result.shortfall)


def require_a_verdict(context: RunContext, result: Generated) -> None:
    is_scored = context.env.score_kind != "none"
    if is_scored and result.groups and result.failed_rollouts == result.rollouts:
        from rollmill.pipeline.store.sources import scan_table

        errors = scan_table("rollouts", context.folder.parts("rollouts")).select("error")
        first = errors.drop_nulls().head(1).collect()["error"]
        cause = "".join(f"\nThe first error: {error}" for error in first)
        run = shell_path(context.folder.path)
        which = "them" if context.env.is_single_turn else "the episodes that reached their end"
        raise RollmillError(
            f"The answers are stored, but none got a verdict. `rollmill query {run} errors` says "
            f"why, and `rollmill rescore {run}` scores {which} again.{cause}"
        )


class EstimateCommand(
    RecipeOptions,
    AmountOptions,
    EngineOptions,
    ScoringOptions,
    BudgetOptions,
    BatchOptions,
    RunFolderCommand,
):
    """Sample a few groups, and project hours, cost and the share kept."""

    command = "estimate"
    examples = (
        "letter-counting --keep 10000 --set budget.dollars_per_hour=2.5",
        "math --engine openai --model NAME --set 'policy.price={input: 0.4, output: 1.6}'",
    )
    has_json = True

    sample: int = option("groups to sample now", "N", default=32)
    rounds: int | None = option("project N rounds (default: 1)", "N", sets="rounds")

    def __post_init__(self) -> None:
        if self.sample < 2:
            raise InputError("--sample must be 2 or more.")

    def invocation(self) -> Invocation:
        """The sample is an ordinary `generate` run, so that it can go on as the real one."""
        return replace(super().invocation(), command="generate")

    def work(self, context: RunContext) -> CommandOutput:
        from rollmill.pipeline.run.coverage import target_of
        from rollmill.pipeline.run.estimate import project
        from rollmill.pipeline.run.generate import catch_up, sample_round
        from rollmill.pipeline.store.status import record_shortfall

        catch_up(context, may_grow=False)
        target, rounds = target_of(context), self.rounds or 1
        senders = context.waves.senders.values() if context.waves else ()
        batched = {sender.role for sender in senders if sender.sends}
        for sender in senders:  # nobody waits a day for an estimate
            sender.sends = False
        sample_round(context, target, most=self.sample)
        record_shortfall(context.folder, "It is the sample of an estimate.")
        found = project(context, target, rounds, batched)

        styles: dict[str, Callable[[float], str]] = {
            "share_kept": summaries.percent,
            **dict.fromkeys(("groups", "kept_groups", "tokens"), "{:,.0f}".format),
            "hours": lambda hours: f"{hours:,.0f}" if hours >= 100 else f"{hours:.2g}",
            "dollars": summaries.money,
        }
        ranges = {name: span for name in styles if (span := getattr(found, name))}
        labels = {name: name.replace("_", " ") for name in styles}
        if by_row := context.recipe.filter.keep == "passed":
            labels |= {"groups": "tasks", "kept_groups": "kept tasks"}
        rows = [[labels[name], *map(styles[name], span)] for name, span in ranges.items()]
        aim = (
            f"{target.keep or target.groups:,} {labels['kept_groups' if target.keep else 'groups']}"
        )
        aim += f", {rounds} times" * (rounds > 1)
        notes = "Training and evaluation are not counted, nor that the ladder and the policy move."
        notes = "It takes the other tasks to be like these." if by_row else notes
        if batched:
            notes += "\nThe cost is at the batch price. Each wave of batches may take a day."
        if found.dollars is None:
            notes += "\nFor a cost, set policy.price or budget.dollars_per_hour."
        recipe, run = shlex.quote(self.recipe), shell_path(context.folder.path)
        blocks: list[Block] = [
            *filter(None, [context.gpu_plan]),
            f"From {found.sampled_groups} {labels['groups']}, for {aim}:",
            TextTable(["", "likely", "low", "high"], rows),
            f"{notes}\nThe sample is stored, and this goes on from it:",
            suggestions([f"generate {recipe} --out {run}"]),
        ]
        figures = {name: span._asdict() for name, span in ranges.items()}
        return CommandOutput(
            blocks, {"sampled_groups": found.sampled_groups, "dollars": None, **figures}
        )
