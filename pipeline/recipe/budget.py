"""The recipe fields that limit what a run may spend."""

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from rollmill.pipeline.recipe.section import Section


class Price(Section):
    """Dollars for a million tokens."""

    input: NonNegativeFloat
    output: NonNegativeFloat

    def of(self, prompt_tokens: float, completion_tokens: float) -> float:
        return (prompt_tokens * self.input + completion_tokens * self.output) / 1e6


class BudgetSettings(Section):
    """Of the whole run, over all its starts, judges and rewriters included."""

    tokens: PositiveInt | None = None
    """Prompts, once a request, and replies."""
    dollars: PositiveFloat | None = None
    """By each model's `price`, and `dollars_per_hour`."""
    hours: PositiveFloat | None = None
    """While rollmill runs."""
    dollars_per_hour: NonNegativeFloat = 0.0
    """What the machines cost."""
