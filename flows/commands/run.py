"""`rollmill run`."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from rollmill.flows import summaries
from rollmill.flows.commands.shared import (
    ALGOS,
    AmountOptions,
    BudgetOptions,
    EngineOptions,
    RayOptions,
    RecipeOptions,
    RunFolderCommand,
    ScoringOptions,
    resume_hint,
)
from rollmill.flows.display import CommandOutput, shell_path
from rollmill.flows.options import option

if TYPE_CHECKING:
    from rollmill.pipeline.run.context import RunContext


class RunCommand(
    RecipeOptions,
    AmountOptions,
    EngineOptions,
    ScoringOptions,
    BudgetOptions,
    RayOptions,
    RunFolderCommand,
):
    """Generate, train and evaluate, round after round."""

    command = "run"
    examples = (
        "smallest-number",
        "letter-counting --rounds 100 --out runs/letters",
        "philosophy --algo dpo",
        "math --algo distill --set teacher.model=Qwen/Qwen3-32B",
    )

    rounds: int | None = option("rounds, besides a warm start", "N", sets="rounds")
    algo: str | None = option(
        "how to train (default: as the recipe says)", choices=ALGOS, sets="train.algo"
    )
    max_staleness: int | None = option(
        "sample up to N rounds ahead of the trainer; 0: one after the other",
        "N",
        sets="max_staleness",
    )
    no_train: bool | None = option("only sample and score", sets="train.enabled", negated=True)

    def execute(self) -> CommandOutput:
        """Runs `work` as a flow, with a Prefect server for as long as it takes."""
        from rollmill.flows.orchestration.launch import run_as_flow
        from rollmill.pipeline.run.opening import folder_for
        from rollmill.pipeline.store.lock import refuse_foreign
        from rollmill.pipeline.store.run_settings import resolve

        invocation = self.invocation()
        folder = folder_for(self.out, invocation)
        # Checked here too, so that a typing error does not wait for Prefect to start.
        refuse_foreign(folder)
        resolve(invocation, folder.description() if folder.is_run() else None)
        with resume_hint(folder):
            return run_as_flow(self, folder.path)

    def work(self, context: RunContext) -> CommandOutput:
        from rollmill.flows.evaluation_summaries import (
            best_policy_text,
            evaluated_figures,
            milestone_blocks,
        )
        from rollmill.flows.orchestration.ui import PrefectRoundHooks
        from rollmill.pipeline.run.health import stored_warnings
        from rollmill.pipeline.run.rounds import run_rounds

        result = run_rounds(context, PrefectRoundHooks(context))
        if result.generated is None:
            blocks = milestone_blocks(result.milestones)
            stages = [{"stage": m.stage, **evaluated_figures(m.result)} for m in result.milestones]
            figures: dict[str, Any] = {"evaluations": stages, "best_policy": None}
            if best := result.best:
                newest, folder = context.policies.newest().version, context.folder
                blocks.append(best_policy_text(best, newest, shell_path(folder.path)))
                figures["best_policy"] = asdict(best) | {"path": str(folder.policy(best.version))}
        else:
            blocks = summaries.generated_blocks(context, result.generated)
            figures = asdict(result.generated)
        if result.reverse_kl:
            blocks.append(summaries.reverse_kl_table(result.reverse_kl))
            figures["reverse_kl"] = result.reverse_kl
        figures["warnings"] = stored_warnings(context)
        blocks.append(summaries.coverage_text(result.coverage))
        blocks += [*summaries.warning_blocks(figures["warnings"]), *summaries.next_steps(context)]
        short = ", ".join(map(str, result.short_rounds))
        shortfall = f"Fewer groups were kept than asked for, in round {short}." if short else None
        return CommandOutput(blocks, figures | {"tasks": asdict(result.coverage)}, shortfall)
