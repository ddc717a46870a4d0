"""The options that several commands have, and the bases of those that work in a run folder."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rollmill.flows.display import CommandOutput
from rollmill.flows.options import Command, Options, argument, option
from rollmill.pipeline.recipe.engine_traits import ENGINE_TRAITS

if TYPE_CHECKING:
    from rollmill.pipeline.run.context import RunContext
    from rollmill.pipeline.store.folder import RunFolder
    from rollmill.pipeline.store.run_settings import Invocation
    from rollmill.pipeline.store.sources import RunSource

ALGOS = ("grpo", "dpo", "sft", "distill")  # the recipe's, whose model takes too long to import


class RunsArgument(Options):
    runs: list[str] = argument("RUN...", "a run folder, or hf://datasets/OWNER/NAME")


class SizeOptions(Options):
    small: bool = option("the recipe's laptop size, on the embedded engine", default=False)


class RecipeOptions(SizeOptions):
    recipe: str = argument("RECIPE", "a YAML file, or a built-in name")
    tasks: str | None = option("a file, folder, glob or Hub dataset", "FILE", sets="env.tasks")
    template: str | None = option(
        "the prompt, with {name} for a column; or a .txt or .md file", "TEXT", sets="env.template"
    )
    system: str | None = option("the system prompt, or such a file", "TEXT", sets="env.system")
    schema: str | None = option(
        "the JSON that a reply must be: FILE.json or FILE.py:CLASS", "FILE", sets="env.schema"
    )


class AmountOptions(Options):
    groups: int | None = option("groups to sample (each round)", "N", sets="groups")
    keep: int | None = option("go on until N groups are kept, within --groups", "N", sets="keep")
    group_size: int | None = option("answers to each task", "G", sets="sampling.group_size")
    screen: bool | None = option(
        "stop a group after a few answers if it is unlikely to be kept", sets="screen.enabled"
    )


class PolicyOptions(Options):
    model: str | None = option(
        "a Hub name or a folder; for openai, the endpoint's name", "MODEL", sets="policy.model"
    )
    policy: str | None = option(
        "a policy to start from; a run, for its newest; or RUN:best", "DIR", sets="policy.adapter"
    )


class EngineOptions(PolicyOptions):
    engine: str | None = option(
        "what samples the policy", choices=list(ENGINE_TRAITS), sets="policy.engine"
    )
    base_url: list[str] | None = option("a running server", "URL", sets="policy.base_url")
    level: int | None = option("pin the curriculum to this level", "L", sets="curriculum.level")


class ScoringOptions(Options):
    reward: list[str] | None = option(
        "FILE.py:NAME, package.module:NAME, exact_match, normalized_match or math",
        "REWARD",
        sets="env.rewards",
    )
    judge_url: list[str] | None = option(
        "a chat endpoint for the judge", "URL", sets="judge.base_url"
    )
    judge_model: str | None = option("the judge's model", "MODEL", sets="judge.model")
    run_code_without_sandbox: bool | None = option(
        "let the model's programs reach your files and network", sets="env.unsafe_no_sandbox"
    )


class BudgetOptions(Options):
    budget_tokens: int | None = option(
        "stop when the run has spent N tokens", "N", sets="budget.tokens"
    )
    budget_dollars: float | None = option(
        "stop when the run has spent N dollars", "N", sets="budget.dollars"
    )
    budget_hours: float | None = option(
        "stop when the run has spent N hours", "N", sets="budget.hours"
    )


class BatchOptions(Options):
    batch: bool | None = option(
        "use the provider's batch API: half the price, and up to a day a wave", sets="batch"
    )


class RayOptions(Options):
    ray: str | None = option(
        "sample and score on a Ray cluster: HOST:PORT, auto or off", "ADDRESS", sets="ray.address"
    )


class OutOptions(Options):
    out: str | None = option("the run folder; the same one resumes (default: under runs/)", "DIR")


class RecipeCommand(Command):
    """A command whose flags change a recipe."""

    seed: int | None = option("for all that is drawn at random", "N", sets="seed")
    set: dict[str, Any] | None = option(
        "any recipe field by its dotted name, such as filter.max_pass_rate", "a.b=VALUE"
    )

    def recipe_fields(self) -> dict[str, Any]:
        return (self.set or {}) | super().recipe_fields()

    def parents(self) -> tuple[RunSource, ...]:
        """The stored runs that it reads."""
        return ()

    def invocation(self) -> Invocation:
        from rollmill.pipeline.store.run_settings import Invocation

        return Invocation(
            self.command,
            recipe=getattr(self, "recipe", None) or "",
            small=bool(getattr(self, "small", False)),
            fields=self.recipe_fields(),
            parents=self.parents(),
        )


class RunFolderCommand(OutOptions, RecipeCommand):
    """A command that opens or resumes a run folder, and does its `work` in it."""

    mirror: str | None = option(
        "keep a copy here, such as s3://BUCKET/NAME; resume from it if --out is gone",
        "URL",
        sets="mirror",
    )

    def prepared(self, invocation: Invocation, folder: RunFolder) -> Invocation:
        """With any inputs that must be made in the folder before the run is opened."""
        return invocation

    def work(self, context: RunContext) -> CommandOutput:
        raise NotImplementedError

    def execute(self) -> CommandOutput:
        from rollmill.pipeline.run.opening import folder_for, open_run
        from rollmill.pipeline.store.status import record_shortfall

        invocation = self.invocation()
        folder = folder_for(self.out, invocation)
        with resume_hint(folder), open_run(self.prepared(invocation, folder), folder) as context:
            output = self.work(context)
            record_shortfall(folder, output.shortfall)
        return replace(output, out=folder.path)


@contextmanager
def resume_hint(folder: RunFolder) -> Iterator[None]:
    """Adds to a Ctrl-C how to go on."""
    try:
        yield
    except KeyboardInterrupt:
        hint = f"To resume, repeat the command with --out {shlex.quote(str(folder.path))}"
        raise KeyboardInterrupt(hint if folder.is_run() else "") from None
