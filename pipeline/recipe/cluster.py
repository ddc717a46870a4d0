# ruff: noqa
# fmt: off
from rollmill.pipeline.recipe.schema import OFF as OFF  # forwarded
from rollmill.pipeline.recipe.schema import RaySettings as RaySettings  # forwarded
__all__ = ['OFF', 'RaySettings']
