# ruff: noqa
# fmt: off
from rollmill.pipeline.recipe.schema import CurriculumSettings as CurriculumSettings  # forwarded
from rollmill.pipeline.recipe.schema import FilterSettings as FilterSettings  # forwarded
from rollmill.pipeline.recipe.schema import Recipe as Recipe  # forwarded
from rollmill.pipeline.recipe.schema import ScreenSettings as ScreenSettings  # forwarded
__all__ = ['CurriculumSettings', 'FilterSettings', 'Recipe', 'ScreenSettings']
