"""`rollmill chain`."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from rollmill.flows.commands.shared import (
    BatchOptions,
    BudgetOptions,
    EngineOptions,
    OutOptions,
    RecipeCommand,
    ScoringOptions,
    SizeOptions,
)
from rollmill.flows.display import CommandOutput
from rollmill.flows.options import argument, option

if TYPE_CHECKING:
    from rollmill.flows.chain_steps import ChainPlan, StepHooks


class ChainCommand(
    SizeOptions,
    EngineOptions,
    ScoringOptions,
    BudgetOptions,
    BatchOptions,
    OutOptions,
    RecipeCommand,
):
    """Run steps of which each takes an earlier one's rows as its tasks.

    Flags change the settings that the steps share. A budget is for all steps together.
    """

    command = "chain"
    examples = (
        "questions.yaml --out runs/questions",
        "questions.yaml --tasks subjects.csv --budget-dollars 20 --out runs/questions",
    )
    has_json = True

    file: str | dict[str, Any] = argument(
        "FILE", "a YAML file with `steps`; in Python, also its content"
    )
    tasks: str | None = option("the first step's file, dataset or run", "FILE", sets="env.tasks")
    out: str | None = option(
        "the chain's folder; the same one resumes (default: under runs/)", "DIR"
    )

    @classmethod
    def parse(cls, /, *arguments: Any, **keywords: Any) -> Self:
        """A list stands for a chain that has only steps."""
        given = ({"steps": own} if isinstance(own, list | tuple) else own for own in arguments)
        return super().parse(*given, **keywords)

    def execute(self) -> CommandOutput:
        """Runs `run_steps` as a flow, with a Prefect server for as long as it takes."""
        from rollmill.flows.orchestration.launch import run_as_flow

        # Checked here too, so that a typing error does not wait for Prefect to start.
        folder = self._plan(is_quick=True).folder
        try:
            return run_as_flow(self, folder.path)
        except KeyboardInterrupt as stop:
            hint = f"To resume, repeat the command with --out {shlex.quote(str(folder.path))}"
            about_step = [line for line in str(stop).splitlines() if "To resume," not in line]
            raise KeyboardInterrupt("\n".join([*about_step, hint * folder.is_chain()])) from None

    def run_steps(self, hooks: StepHooks) -> CommandOutput:
        from rollmill.flows.chain_steps import run_chain

        return run_chain(self._plan(is_quick=False), hooks)

    def _plan(self, *, is_quick: bool) -> ChainPlan:
        from rollmill.flows.chain_steps import plan_chain
        from rollmill.pipeline.run.chain.folder import ChainFolder
        from rollmill.pipeline.run.opening import folder_for
        from rollmill.pipeline.store.run_settings import Invocation

        name = Path(self.file).stem if isinstance(self.file, str) else ""
        folder = ChainFolder(folder_for(self.out, Invocation(self.command, name)).path)
        return plan_chain(
            self.file, self.recipe_fields(), folder, small=self.small, is_quick=is_quick
        )
