# ruff: noqa
# fmt: off
from rollmill.pipeline.recipe.schema import BudgetSettings as BudgetSettings  # forwarded
__all__ = ['BudgetSettings']
