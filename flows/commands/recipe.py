"""`rollmill recipe`."""

from dataclasses import replace

from rollmill.flows.commands.shared import (
    AmountOptions,
    BatchOptions,
    BudgetOptions,
    EngineOptions,
    RayOptions,
    RecipeCommand,
    RecipeOptions,
    ScoringOptions,
)
from rollmill.flows.display import CommandOutput
from rollmill.flows.options import argument, option


class PrintRecipeCommand(
    RecipeOptions,
    AmountOptions,
    EngineOptions,
    ScoringOptions,
    BudgetOptions,
    BatchOptions,
    RayOptions,
    RecipeCommand,
):
    """Print a recipe with every setting resolved, or a run's, as YAML that can be run."""

    command = "recipe"
    examples = ("math --small --set sampling.temperature=0.7", "math --used-by run", "runs/first")
    has_json = True

    recipe: str = argument("RECIPE|RUN", "a YAML file, a built-in name, or a run")
    used_by: str = option(
        "the command, on which a few defaults depend",
        choices=("generate", "run", "evaluate"),
        default="generate",
    )

    def execute(self) -> CommandOutput:
        from rollmill.pipeline.datasets.resolved_recipe import resolved_recipe

        resolved = resolved_recipe(replace(self.invocation(), command=self.used_by))
        return CommandOutput([resolved.as_yaml().removesuffix("\n")], resolved.tree)
